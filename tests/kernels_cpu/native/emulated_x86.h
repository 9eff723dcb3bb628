// The x86 intrinsics in plain C++, so that every level's own source runs on any CPU: SIMDe, and the few
// that its release 0.7.4 lacks, written from Intel's descriptions.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

namespace emulated {
namespace {

// Applies a 256-bit operation to both halves.
template <class Output, class OutputHalf, class InputHalf, class Input, class Operation>
Output by_halves(Input input, Operation operation) {
    InputHalf from[2];
    static_assert(sizeof from == sizeof input && 2 * sizeof(OutputHalf) == sizeof(Output));
    std::memcpy(from, &input, sizeof from);
    const OutputHalf to[2] = {operation(from[0]), operation(from[1])};
    Output output;
    std::memcpy(&output, to, sizeof output);
    return output;
}

template <class Combine>
float reduce(__m512 vector, Combine combine) {
    float lanes[16];
    std::memcpy(lanes, &vector, sizeof lanes);
    return std::accumulate(lanes + 1, lanes + 16, lanes[0], combine);
}

// AMX's registers. Like the hardware, it faults on a tile that is not configured or does not fit.
struct Tile {
    int rows, row_bytes;
    uint8_t bytes[16][64];
};
thread_local Tile tiles[8];

Tile& tile(int index) {
    if (tiles[index].rows < 1 || tiles[index].rows > 16 || tiles[index].row_bytes > 64) std::abort();
    return tiles[index];
}

[[maybe_unused]] void load_config(const void* config) {
    const auto* bytes = static_cast<const uint8_t*>(config);
    if (bytes[0] != 1 || std::any_of(bytes + 1, bytes + 16, [](uint8_t byte) { return byte; })) std::abort();
    for (int i = 0; i < 8; ++i) tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, {}};
}

[[maybe_unused]] void load(Tile& to, const void* from, size_t stride) {
    for (int row = 0; row < to.rows; ++row)
        std::memcpy(to.bytes[row], static_cast<const uint8_t*>(from) + row * stride, to.row_bytes);
}

[[maybe_unused]] void store(const Tile& from, void* to, size_t stride) {
    for (int row = 0; row < from.rows; ++row)
        std::memcpy(static_cast<uint8_t*>(to) + row * stride, from.bytes[row], from.row_bytes);
}

[[maybe_unused]] void signed_by_unsigned(Tile& sums, const Tile& left, const Tile& right) {
    if (sums.rows != left.rows || sums.row_bytes != right.row_bytes || left.row_bytes != 4 * right.rows) std::abort();
    for (int m = 0; m < sums.rows; ++m) {
        for (int n = 0; n < sums.row_bytes; n += 4) {
            int32_t sum;
            std::memcpy(&sum, &sums.bytes[m][n], 4);
            for (int k = 0; k < left.row_bytes; ++k) sum += int8_t(left.bytes[m][k]) * right.bytes[k / 4][n + k % 4];
            std::memcpy(&sums.bytes[m][n], &sum, 4);
        }
    }
}

}  // namespace
}  // namespace emulated

#define BY_HALVES(Output, OutputHalf, InputHalf, input, expression) \
    emulated::by_halves<Output, OutputHalf, InputHalf>(input, [&](InputHalf half) { return expression; })

#define _mm256_dpbusd_avx_epi32 _mm256_dpbusd_epi32
#define _mm512_cvtepi32_ps(a) BY_HALVES(__m512, __m256, __m256i, a, _mm256_cvtepi32_ps(half))
#define _mm512_cvtps_epi32(a) BY_HALVES(__m512i, __m256i, __m256, a, _mm256_cvtps_epi32(half))
#define _mm512_srai_epi32(a, bits) BY_HALVES(__m512i, __m256i, __m256i, a, _mm256_srai_epi32(half, bits))
#define _mm512_cvtepu16_epi32(a) BY_HALVES(__m512i, __m256i, __m128i, a, _mm256_cvtepu16_epi32(half))
#define _mm512_cvtph_ps(a) BY_HALVES(__m512, __m256, __m128i, a, _mm256_cvtph_ps(half))
#define _mm512_cvtps_ph(a, mode) BY_HALVES(__m256i, __m128i, __m256, a, _mm256_cvtps_ph(half, mode))
#define _mm512_cvtepi8_epi32(a) BY_HALVES(__m512i, __m256i, int64_t, a, _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)))
#define _mm512_reduce_add_ps(a) emulated::reduce(a, [](float x, float y) { return x + y; })
#define _mm512_reduce_max_ps(a) emulated::reduce(a, [](float x, float y) { return x > y ? x : y; })

#define _tile_loadconfig emulated::load_config
#define _tile_release() std::memset(emulated::tiles, 0, sizeof emulated::tiles)
#define _tile_zero(index) std::memset(emulated::tile(index).bytes, 0, sizeof emulated::Tile::bytes)
#define _tile_loadd(index, from, stride) emulated::load(emulated::tile(index), from, stride)
#define _tile_stored(index, to, stride) emulated::store(emulated::tile(index), to, stride)
#define _tile_dpbsud(sums, left, right) \
    emulated::signed_by_unsigned(emulated::tile(sums), emulated::tile(left), emulated::tile(right))
