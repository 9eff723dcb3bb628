// The two loops that count bits, chosen at run time: x86-64 does not promise a POPCNT instruction.
#pragma once

#include <cstddef>
#include <cstdint>

namespace search {

struct BitCounters {
    // The Hamming distance between two codes.
    uint32_t (*distance)(const uint64_t* a, const uint64_t* b, size_t words);
    // For each of `count` consecutive codes, how many of the bits under `mask` differ from `signs`.
    void (*masked_distances)(const uint64_t* signs, const uint64_t* mask, const uint64_t* codes, size_t words,
                             size_t count, int32_t* out);
};

BitCounters bit_counters(bool portable);

}  // namespace search
