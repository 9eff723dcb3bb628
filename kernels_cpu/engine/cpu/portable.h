// Plain C++ for any little-endian CPU. A vector is a whole panel, in loops that compilers vectorize.
#pragma once

#ifndef EDGE_NO_UNROLLING
#define EDGE_NO_UNROLLING
#endif
#include "common.h"

namespace edge {
namespace {

constexpr int kLanes = 16;
constexpr int kTileVectors = 1;
constexpr int kTileTokens = 4;
constexpr int kDirectTokens = 1;
constexpr int kFloatAccumulators = 2;
constexpr bool kMultipliesSigned = true;

struct Ints {
    uint32_t lane[kLanes];
};
struct Floats {
    float lane[kLanes];
};

#define EDGE_EACH_LANE(Vector, expression)                          \
    Vector result;                                                  \
    for (int i = 0; i < kLanes; ++i) result.lane[i] = (expression); \
    return result

inline float widen_half(Half half) {
    const uint32_t bits = static_cast<uint16_t>(half), magnitude = (bits & 0x7fff) << 13;
    // Multiplying moves the exponent's bias, and normalizes what was subnormal.
    const uint32_t finite = same_bits<uint32_t>(same_bits<float>(magnitude) * 0x1p112f);
    return same_bits<float>((bits & 0x8000) << 16 | finite | (magnitude >= 0x0f800000 ? 0x7f800000 : 0));
}

inline Half narrow_to_half(float value) {
    const uint32_t bits = same_bits<uint32_t>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude >= 0x47800000) return Half(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude < 0x38800000) return Half(sign | (same_bits<uint32_t>(fabsf(value) + 0.5f) - 0x3f000000));
    return Half(sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

inline void prefetch(const void*, size_t) {}

inline Ints load_ints(const void* from) {
    Ints result;
    memcpy(&result, from, sizeof result);
    return result;
}
inline void store_ints(void* to, const Ints& a) { memcpy(to, &a, sizeof a); }
inline Ints splat_ints(int32_t a) { EDGE_EACH_LANE(Ints, a); }
inline Ints bit_and(const Ints& a, const Ints& b) { EDGE_EACH_LANE(Ints, a.lane[i] & b.lane[i]); }
inline Ints bit_xor(const Ints& a, const Ints& b) { EDGE_EACH_LANE(Ints, a.lane[i] ^ b.lane[i]); }
inline Ints shift_left(const Ints& a, int bits) { EDGE_EACH_LANE(Ints, a.lane[i] << bits); }
inline Ints shift_right(const Ints& a, int bits) { EDGE_EACH_LANE(Ints, a.lane[i] >> bits); }
inline Ints shift_right_signed(const Ints& a, int bits) { EDGE_EACH_LANE(Ints, int32_t(a.lane[i]) >> bits); }
inline Ints look_up(const int8_t* table, const Ints& a) {
    uint8_t bytes[sizeof a];
    store_ints(bytes, a);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load_ints(bytes);
}

inline Floats to_floats(const Ints& a) { EDGE_EACH_LANE(Floats, float(int32_t(a.lane[i]))); }
inline Floats as_floats(const Ints& a) { return same_bits<Floats>(a); }
// Adding 1.5 * 2^23 leaves the nearest integer in the low bits, for magnitudes below 2^22.
inline Ints round_to_ints(const Floats& a) {
    EDGE_EACH_LANE(Ints, same_bits<uint32_t>(a.lane[i] + 0x1.8p23f) - 0x4b400000);
}
inline Floats load(const float* from) { return as_floats(load_ints(from)); }
inline Floats load(const Half* from) { EDGE_EACH_LANE(Floats, widen_half(from[i])); }
inline Floats load(const BFloat* from) { EDGE_EACH_LANE(Floats, same_bits<float>(uint32_t(from[i]) << 16)); }
inline Floats load(const int8_t* from) { EDGE_EACH_LANE(Floats, from[i]); }
inline void store(float* to, const Floats& a) { memcpy(to, &a, sizeof a); }
inline void store(Half* to, const Floats& a) {
    for (int i = 0; i < kLanes; ++i) to[i] = narrow_to_half(a.lane[i]);
}
inline void store(int8_t* to, const Ints& a) {
    for (int i = 0; i < kLanes; ++i) to[i] = int8_t(a.lane[i]);
}

inline Floats splat(float a) { EDGE_EACH_LANE(Floats, a); }
inline Floats add(const Floats& a, const Floats& b) { EDGE_EACH_LANE(Floats, a.lane[i] + b.lane[i]); }
inline Floats subtract(const Floats& a, const Floats& b) { EDGE_EACH_LANE(Floats, a.lane[i] - b.lane[i]); }
inline Floats multiply(const Floats& a, const Floats& b) { EDGE_EACH_LANE(Floats, a.lane[i] * b.lane[i]); }
inline Floats divide(const Floats& a, const Floats& b) { EDGE_EACH_LANE(Floats, a.lane[i] / b.lane[i]); }
inline Floats multiply_add(const Floats& a, const Floats& b, const Floats& c) { return add(multiply(a, b), c); }
inline Floats if_less(const Floats& a, const Floats& b, Floats then, Floats otherwise) {
    EDGE_EACH_LANE(Floats, a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i]);
}
inline Floats maximum(const Floats& a, const Floats& b) { return if_less(b, a, a, b); }
inline Floats minimum(const Floats& a, const Floats& b) { return if_less(a, b, a, b); }
inline Floats swap_neighbours(const Floats& a) { EDGE_EACH_LANE(Floats, a.lane[i ^ 1]); }
inline float lane_sum(const Floats& a) {
    float sum = 0;
    for (float value : a.lane) sum += value;
    return sum;
}
inline float lane_maximum(const Floats& a) {
    float largest = a.lane[0];
    for (float value : a.lane) largest = value > largest ? value : largest;
    return largest;
}

template <int Largest, int Groups, int T, class Source>
inline void dot(Ints (&sums)[T][1], const Source& source, const ActivationBlock* blocks, int first_group) {
    // Each row's codes are gathered into a run of 16-bit numbers, the form that compilers multiply best.
    int8_t bytes[kLanes][4 * Groups];
    for (int step = 0; step < Groups; ++step) {
        const Ints words = source(first_group + step, 0);
        for (int row = 0; row < kLanes; ++row) memcpy(bytes[row] + 4 * step, &words.lane[row], 4);
    }
    int16_t codes[kLanes][4 * Groups], activations[4 * Groups];
    for (int row = 0; row < kLanes; ++row) {
        for (int i = 0; i < 4 * Groups; ++i) codes[row][i] = bytes[row][i];
    }
    for (int t = 0; t < T; ++t) {
        for (int i = 0; i < 4 * Groups; ++i) activations[i] = blocks[t].codes[4 * first_group + i];
        for (int row = 0; row < kLanes; ++row) {
            int32_t sum = 0;
            for (int i = 0; i < 4 * Groups; ++i) sum += codes[row][i] * activations[i];
            sums[t][0].lane[row] = sum;
        }
    }
}

}  // namespace
}  // namespace edge
