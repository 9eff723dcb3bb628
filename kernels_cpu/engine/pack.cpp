#include "pack.h"

#include <cstring>

namespace edge {
namespace {

// One row's superblock, with a byte for each code.
struct Superblock {
    uint8_t halves[4], words[16], codes[256];
};

// GGUF spreads narrow fields over runs of bytes: the first `run` values take the lowest bits of `run`
// bytes, the next `run` the bits above, and so on. This ORs such fields into the codes at bit `to`.
template <int Bits, int Run, int Values>
void gather(const uint8_t* __restrict from, int to, uint8_t* __restrict codes) {
    for (int first = 0; first < Values; first += Run) {
        const uint8_t* bytes = from + first / Run / (8 / Bits) * Run;
        const int shift = first / Run % (8 / Bits) * Bits;
        for (int i = 0; i < Run; ++i) codes[first + i] |= uint8_t((bytes[i] >> shift & ((1 << Bits) - 1)) << to);
    }
}

void read_superblock(Type type, const uint8_t* from, Superblock& to) {
    const Format& format = format_of(type);
    const int half_bytes = 2 * format.halves;
    std::memset(to.words, 0, sizeof to.words);
    for (int i = 0; i < format.values; i += kBlockValues) std::memset(to.codes + i, 0, kBlockValues);
    const bool halves_last = type == Type::Q2_K || type == Type::Q3_K || type == Type::Q6_K;
    std::memcpy(to.halves, halves_last ? from + format.source_bytes - half_bytes : from, half_bytes);
    if (!halves_last) from += half_bytes;

    switch (type) {
        case Type::Q4_0:
        case Type::Q4_1:
        case Type::IQ4_NL:
            return gather<4, 16, 32>(from, 0, to.codes);
        case Type::Q5_0:
        case Type::Q5_1:
            gather<1, 1, 32>(from, 4, to.codes);
            return gather<4, 16, 32>(from + 4, 0, to.codes);
        case Type::Q8_0:
            return gather<8, 32, 32>(from, 0, to.codes);
        case Type::Q2_K:
            std::memcpy(to.words, from, 16);
            return gather<2, 32, 256>(from + 16, 0, to.codes);
        case Type::Q3_K:
            gather<1, 32, 256>(from, 2, to.codes);
            gather<2, 32, 256>(from + 32, 0, to.codes);
            gather<4, 8, 16>(from + 96, 0, to.words);
            gather<2, 4, 16>(from + 104, 4, to.words);
            break;
        case Type::Q4_K:
            std::memcpy(to.words, from, 12);
            return gather<4, 32, 256>(from + 12, 0, to.codes);
        case Type::Q5_K:
            std::memcpy(to.words, from, 12);
            gather<1, 32, 256>(from + 12, 4, to.codes);
            return gather<4, 32, 256>(from + 44, 0, to.codes);
        case Type::Q6_K:
            std::memcpy(to.words, from + 192, 16);
            gather<4, 64, 256>(from, 0, to.codes);
            return gather<2, 32, 256>(from + 128, 4, to.codes);
        case Type::IQ4_XS:
            gather<2, 1, 8>(from, 4, to.words);
            gather<4, 1, 8>(from + 2, 0, to.words);
            gather<4, 16, 256>(from + 6, 0, to.codes);
            break;
        default:
            return;
    }
    // Six-bit scales with 32 added become signed bytes.
    for (uint8_t& scale : to.words) scale -= 32;
}

// One plane of a block: bits [from, from + Bits) of its codes.
template <int Bits>
void put_plane(const uint8_t* codes, int from, uint8_t* lines) {
    uint32_t groups[8];
    std::memcpy(groups, codes, sizeof groups);
    for (int line = 0; line < Bits; ++line) {
        uint32_t word = 0;
        for (int i = 0; i < 8 / Bits; ++i)
            word |= (groups[line * (8 / Bits) + i] >> from & 0x01010101u * ((1 << Bits) - 1)) << Bits * i;
        std::memcpy(lines + line * kLineBytes, &word, sizeof word);
    }
}

void put_plane(int bits, const uint8_t* codes, int from, uint8_t* lines) {
    if (bits == 1) put_plane<1>(codes, from, lines);
    if (bits == 2) put_plane<2>(codes, from, lines);
    if (bits == 4) put_plane<4>(codes, from, lines);
    if (bits == 8) put_plane<8>(codes, from, lines);
}

void put_superblock(const Format& format, const Superblock& from, int lane, uint8_t* to) {
    for (int i = 0; i < format.halves; ++i, to += 2 * kPanelRows) std::memcpy(to + 2 * lane, from.halves + 2 * i, 2);
    for (int i = 0; i < format.words; ++i, to += kLineBytes) std::memcpy(to + 4 * lane, from.words + 4 * i, 4);
    for (int i = 0; i < format.values; i += kBlockValues, to += format.block_bytes) {
        put_plane(format.low_bits, from.codes + i, 0, to + 4 * lane);
        put_plane(format.high_bits, from.codes + i, format.low_bits, to + format.low_bits * kLineBytes + 4 * lane);
    }
}

template <size_t Bytes>
void put_floats(const uint8_t* row, size_t columns, int lane, uint8_t* panel) {
    for (size_t i = 0; i < columns; ++i) std::memcpy(panel + (i * kPanelRows + lane) * Bytes, row + i * Bytes, Bytes);
}

}  // namespace

void pack_panel(Type type, const uint8_t* rows, int count, int columns, uint8_t* panel) {
    const Format& format = format_of(type);
    const size_t superblocks = columns / format.values;
    if (count < kPanelRows) std::memset(panel, 0, panel_bytes(type, columns));
    for (int lane = 0; lane < count; ++lane) {
        const uint8_t* row = rows + lane * superblocks * format.source_bytes;
        if (is_float(type)) {
            (type == Type::F32 ? put_floats<4> : put_floats<2>)(row, columns, lane, panel);
            continue;
        }
        Superblock superblock;
        for (size_t i = 0; i < superblocks; ++i) {
            read_superblock(type, row + i * format.source_bytes, superblock);
            put_superblock(format, superblock, lane, panel + i * format.superblock_bytes);
        }
    }
}

}  // namespace edge
