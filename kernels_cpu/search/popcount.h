// The two loops that count bits, chosen at run time: x86-64 promises neither POPCNT nor AVX2.
#pragma once

#include <cstddef>
#include <cstdint>

namespace search {

constexpr size_t kPaddingWords = 3;

struct BitCounters {
    // The Hamming distance between two codes.
    uint32_t (*distance)(const uint64_t* a, const uint64_t* b, size_t words);
    // For each of `count` consecutive codes (a multiple of 4), how many of the bits under `mask` differ from `signs`.
    // All three are followed by `kPaddingWords` more, which are zero in `mask`.
    void (*masked_distances)(const uint64_t* signs, const uint64_t* mask, const uint64_t* codes, size_t words,
                             size_t count, uint16_t* out);
};

BitCounters bit_counters(bool portable);

}  // namespace search
