#include "popcount.h"

#include <bit>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_X86_TARGETS
#include <immintrin.h>
#endif

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define INLINE __forceinline
#else
#define INLINE inline __attribute__((always_inline))
#endif

namespace search {
namespace {

// The default embedder's codes, for which the loops are unrolled.
constexpr size_t kUsualWords = 7;

// GCC and Clang expand their builtin with the instructions of the function that it is inlined into.
// MSVC's std::popcount makes its own check of the CPU.
INLINE uint32_t ones(uint64_t word) {
#if defined(__GNUC__) || defined(__clang__)
    return static_cast<uint32_t>(__builtin_popcountll(word));
#else
    return static_cast<uint32_t>(std::popcount(word));
#endif
}

INLINE uint32_t count_differing(const uint64_t* a, const uint64_t* b, size_t words) {
    uint32_t sum = 0;
    for (size_t w = 0; w < words; ++w) sum += ones(a[w] ^ b[w]);
    return sum;
}

INLINE void count_masked(const uint64_t* signs, const uint64_t* mask, const uint64_t* codes, size_t words, size_t count,
                         uint16_t* out) {
    for (size_t i = 0; i < count; ++i, codes += words) {
        uint32_t sum = 0;
        for (size_t w = 0; w < words; ++w) sum += ones((codes[w] ^ signs[w]) & mask[w]);
        out[i] = static_cast<uint16_t>(sum);
    }
}

#define DEFINE_COUNTERS(name, attributes)                                                                           \
    attributes uint32_t name##_distance(const uint64_t* a, const uint64_t* b, size_t words) {                       \
        return words == kUsualWords ? count_differing(a, b, kUsualWords) : count_differing(a, b, words);            \
    }                                                                                                               \
    attributes void name##_masked(const uint64_t* signs, const uint64_t* mask, const uint64_t* codes, size_t words, \
                                  size_t count, uint16_t* out) {                                                    \
        if (words == kUsualWords) return count_masked(signs, mask, codes, kUsualWords, count, out);                 \
        count_masked(signs, mask, codes, words, count, out);                                                        \
    }

DEFINE_COUNTERS(baseline, )
#ifdef HAS_X86_TARGETS
DEFINE_COUNTERS(popcnt, __attribute__((target("popcnt"))))

#define AVX2 __attribute__((target("avx2")))
// Each byte lane gains at most 8 for every 4 words.
constexpr size_t kMostAvx2Words = 124;
constexpr size_t kPrefetchBytes = 2048;

AVX2 INLINE __m256i load(const uint64_t* words) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words)); }

// Looks up each nibble's count. The sum is left spread over the four 64-bit lanes.
AVX2 INLINE __m256i masked_lanes(const uint64_t* signs, const uint64_t* mask, const uint64_t* code, size_t words) {
    const __m256i counts = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i nibble = _mm256_set1_epi8(15);
    __m256i sum = _mm256_setzero_si256();
    for (size_t w = 0; w < words; w += 4) {
        const __m256i differing = load(code + w) ^ load(signs + w), wanted = load(mask + w);
        const __m256i low = differing & (wanted & nibble);
        const __m256i high = _mm256_srli_epi16(differing, 4) & (_mm256_srli_epi16(wanted, 4) & nibble);
        sum =
            _mm256_add_epi8(sum, _mm256_add_epi8(_mm256_shuffle_epi8(counts, low), _mm256_shuffle_epi8(counts, high)));
    }
    return _mm256_sad_epu8(sum, _mm256_setzero_si256());
}

AVX2 INLINE void count_masked_avx2(const uint64_t* __restrict signs, const uint64_t* __restrict mask,
                                   const uint64_t* codes, size_t words, size_t count, uint16_t* __restrict out) {
    for (size_t i = 0; i < count; i += 4) {
        __m256i packed = _mm256_setzero_si256();  // 16 bits for each of four codes, in every lane
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j, codes += words) {
            __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(codes) + kPrefetchBytes));
            packed |= _mm256_slli_epi64(masked_lanes(signs, mask, codes, words), 16 * j);
        }
        const __m128i halves = _mm_add_epi16(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1));
        _mm_storel_epi64(reinterpret_cast<__m128i*>(out + i),
                         _mm_add_epi16(halves, _mm_unpackhi_epi64(halves, halves)));
    }
}

AVX2 void avx2_masked(const uint64_t* signs, const uint64_t* mask, const uint64_t* codes, size_t words, size_t count,
                      uint16_t* out) {
    if (words > kMostAvx2Words) return popcnt_masked(signs, mask, codes, words, count, out);
    if (words == kUsualWords) return count_masked_avx2(signs, mask, codes, kUsualWords, count, out);
    count_masked_avx2(signs, mask, codes, words, count, out);
}
#endif

}  // namespace

BitCounters bit_counters([[maybe_unused]] bool portable) {
#ifdef HAS_X86_TARGETS
    if (!portable && __builtin_cpu_supports("popcnt"))
        return {popcnt_distance, __builtin_cpu_supports("avx2") ? avx2_masked : popcnt_masked};
#endif
    return {baseline_distance, baseline_masked};
}

}  // namespace search
