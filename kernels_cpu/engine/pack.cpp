#include "pack.h"

#include <cstring>

#include "cpu/common.h"

namespace edge {
namespace {

// A GGUF file that is streamed as it is passes through here for every token. So each type gets its own code, which
// handles a panel's sixteen rows at once, in loops that the compiler turns into vector instructions.
struct alignas(64) Line {
    uint32_t lanes[kPanelRows];  // four bytes of each row
};

// The same superblock of each row.
struct Superblocks {
    const uint8_t* rows[kPanelRows];

    template <int Lines>
    void transpose(int offset, Line* __restrict to) const {
        for (int lane = 0; lane < kPanelRows; ++lane) {
            const uint8_t* from = rows[lane] + offset;
            for (int i = 0; i < Lines; ++i) std::memcpy(&to[i].lanes[lane], from + 4 * i, 4);
        }
    }
};

// GGUF spreads narrow fields over runs of bytes: the first `Run` values take the lowest bits of `Run` bytes, the
// next `Run` the bits above, and so on. This is the field of the value at `index`.
template <int Bits, int Run>
int field(const uint8_t* bytes, int index) {
    return bytes[index / Run / (8 / Bits) * Run + index % Run] >> index / Run % (8 / Bits) * Bits & ((1 << Bits) - 1);
}

// Such fields, from `offset` in the superblocks, into a plane of each block.
template <Type T, int Bits, int Run>
void put_plane(const Superblocks& from, int offset, uint8_t* __restrict plane) {
    constexpr Format format = format_of(T);
    constexpr int kInByte = 8 / Bits;
    constexpr uint32_t kMask = 0x01010101u * ((1 << Bits) - 1);
    Line source[format.values / 4 / kInByte];
    from.transpose<format.values / 4 / kInByte>(offset, source);
    EDGE_UNROLL for (int block = 0; block < format.values / kBlockValues; ++block) {
        EDGE_UNROLL for (int index = 0; index < Bits; ++index) {
            Line line = {};
            for (int i = 0; i < kInByte; ++i) {
                const int first = block * kBlockValues + 4 * (index * kInByte + i);
                const Line& words = source[(first / Run / kInByte * Run + first % Run) / 4];
                const int shift = first / Run % kInByte * Bits;
                for (int lane = 0; lane < kPanelRows; ++lane) {
                    // With runs of one, four values' bits are neighbours, and the product gives each a byte.
                    const uint32_t word = words.lanes[lane];
                    line.lanes[lane] |= ((Run == 1 ? (word >> first & 15) * 0x00204081u : word >> shift) & kMask)
                                        << Bits * i;
                }
            }
            std::memcpy(plane + block * format.block_bytes + index * kLineBytes, &line, sizeof line);
        }
    }
}

template <Type T>
void put_header(const Superblocks& from, uint8_t* __restrict to) {
    constexpr Format format = format_of(T);
    constexpr bool kHalvesLast = T == Type::Q2_K || T == Type::Q3_K || T == Type::Q6_K;
    constexpr int kHalves = kHalvesLast ? format.source_bytes - 2 * format.halves : 0;
    for (int lane = 0; lane < kPanelRows; ++lane) {
        const uint8_t* row = from.rows[lane];
        for (int i = 0; i < format.halves; ++i) std::memcpy(to + 2 * (i * kPanelRows + lane), row + kHalves + 2 * i, 2);

        if constexpr (T == Type::MXFP4) to[lane] = row[0] ^ 0x80;  // less 128, since the codes are doubled

        // Six-bit scales with 32 added become signed bytes.
        uint8_t scales[16] = {};
        if constexpr (T == Type::Q3_K) {
            for (int i = 0; i < 16; ++i)
                scales[i] = uint8_t((field<4, 8>(row + 96, i) | field<2, 4>(row + 104, i) << 4) - 32);
        } else if constexpr (T == Type::IQ4_XS) {
            for (int i = 0; i < 8; ++i)
                scales[i] = uint8_t((field<4, 1>(row + 4, i) | field<2, 1>(row + 2, i) << 4) - 32);
        } else {
            std::memcpy(scales, row + (T == Type::Q2_K ? 0 : T == Type::Q6_K ? 192 : 4), 4 * format.words);
        }
        uint8_t* words = to + 2 * format.halves * kPanelRows + 4 * lane;
        for (int i = 0; i < format.words; ++i) std::memcpy(words + i * kLineBytes, scales + 4 * i, 4);
    }
}

template <Type T>
void put_superblocks(const Superblocks& from, uint8_t* to) {
    constexpr Format format = format_of(T);
    constexpr int kHalves = 2 * format.halves;
    put_header<T>(from, to);
    uint8_t *low = to + format.header_bytes, *high = low + format.low_bits * kLineBytes;
    if constexpr (T == Type::Q4_0 || T == Type::Q4_1 || T == Type::IQ4_NL) {
        put_plane<T, 4, 16>(from, kHalves, low);
    } else if constexpr (T == Type::Q5_0 || T == Type::Q5_1) {
        put_plane<T, 1, 1>(from, kHalves, high);
        put_plane<T, 4, 16>(from, kHalves + 4, low);
    } else if constexpr (T == Type::MXFP4) {
        put_plane<T, 4, 16>(from, 1, low);
    } else if constexpr (T == Type::Q8_0) {
        put_plane<T, 8, 32>(from, kHalves, low);
    } else if constexpr (T == Type::Q2_K) {
        put_plane<T, 2, 32>(from, 16, low);
    } else if constexpr (T == Type::Q3_K) {
        put_plane<T, 1, 32>(from, 0, high);
        put_plane<T, 2, 32>(from, 32, low);
    } else if constexpr (T == Type::Q4_K) {
        put_plane<T, 4, 32>(from, 16, low);
    } else if constexpr (T == Type::Q5_K) {
        put_plane<T, 1, 32>(from, 16, high);
        put_plane<T, 4, 32>(from, 48, low);
    } else if constexpr (T == Type::Q6_K) {
        put_plane<T, 4, 64>(from, 0, low);
        put_plane<T, 2, 32>(from, 128, high);
    } else {
        static_assert(T == Type::IQ4_XS);
        put_plane<T, 4, 16>(from, 8, low);
    }
}

template <Type T>
void put_quantized(const uint8_t* rows, int count, int columns, uint8_t* panel) {
    constexpr Format format = format_of(T);
    static constexpr uint8_t kPadding[format.source_bytes] = {};
    const size_t superblocks = columns / format.values;
    for (size_t i = 0; i < superblocks; ++i) {
        Superblocks from;
        for (int lane = 0; lane < kPanelRows; ++lane) {
            from.rows[lane] = lane < count ? rows + (lane * superblocks + i) * format.source_bytes : kPadding;
        }
#if defined(__GNUC__) || defined(__clang__)
        // The next panel's rows, in order: sixteen short streams defeat the CPU's own prefetching.
        const uintptr_t ahead =
            reinterpret_cast<uintptr_t>(rows) + (superblocks + i) * kPanelRows * format.source_bytes;
        for (int at = 0; at < kPanelRows * format.source_bytes; at += kLineBytes) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
        }
#endif
        put_superblocks<T>(from, panel + i * format.superblock_bytes);
    }
}

template <size_t Bytes>
void put_floats(const uint8_t* rows, int count, size_t columns, uint8_t* panel) {
    if (count < kPanelRows) std::memset(panel, 0, kPanelRows * columns * Bytes);
    for (int lane = 0; lane < count; ++lane) {
        for (size_t i = 0; i < columns; ++i) {
            std::memcpy(panel + (i * kPanelRows + lane) * Bytes, rows + (lane * columns + i) * Bytes, Bytes);
        }
    }
}

template <Type... Types>
void put_one_of(Type type, const uint8_t* rows, int count, int columns, uint8_t* panel) {
    ((type == Types ? put_quantized<Types>(rows, count, columns, panel) : void()), ...);
}

}  // namespace

void pack_panel(Type type, const uint8_t* rows, int count, int columns, uint8_t* panel) {
    using enum Type;
    if (is_float(type)) return (type == F32 ? put_floats<4> : put_floats<2>)(rows, count, columns, panel);
    put_one_of<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4>(type, rows, count,
                                                                                                  columns, panel);
}

}  // namespace edge
