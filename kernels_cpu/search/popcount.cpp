#include "popcount.h"

#include <bit>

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
                         int32_t* out) {
    for (size_t i = 0; i < count; ++i, codes += words) {
        uint32_t sum = 0;
        for (size_t w = 0; w < words; ++w) sum += ones((codes[w] ^ signs[w]) & mask[w]);
        out[i] = static_cast<int32_t>(sum);
    }
}

#define DEFINE_COUNTERS(name, attributes)                                                                       \
    attributes uint32_t name##_distance(const uint64_t* a, const uint64_t* b, size_t words) {                   \
        return words == kUsualWords ? count_differing(a, b, kUsualWords) : count_differing(a, b, words);        \
    }                                                                                                           \
    attributes void name##_masked(const uint64_t* signs, const uint64_t* mask, const uint64_t* codes,           \
                                  size_t words, size_t count, int32_t* out) {                                   \
        if (words == kUsualWords) return count_masked(signs, mask, codes, kUsualWords, count, out);             \
        count_masked(signs, mask, codes, words, count, out);                                                    \
    }

DEFINE_COUNTERS(baseline, )
#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_POPCNT_TARGET
DEFINE_COUNTERS(popcnt, __attribute__((target("popcnt"))))
#endif

}  // namespace

BitCounters bit_counters([[maybe_unused]] bool portable) {
#ifdef HAS_POPCNT_TARGET
    if (!portable && __builtin_cpu_supports("popcnt")) return {popcnt_distance, popcnt_masked};
#endif
    return {baseline_distance, baseline_masked};
}

}  // namespace search
