// Helpers written once over the CPU's vectors.
#pragma once

namespace edge {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
// For each of four streams. Asking from further ahead only takes buffers from the hardware's own prefetcher.
constexpr size_t kPrefetchBytes = 512;

template <auto Value>
struct Constant {
    static constexpr auto value = Value;
};

// Calls body(Constant<count>()), for a count from 1 to Most.
template <int Most, class Body>
EDGE_INLINE void with_count(int count, const Body& body) {
    if constexpr (Most > 1) {
        if (count < Most) return with_count<Most - 1>(count, body);
    }
    body(Constant<Most>());
}

// Calls body(Constant<type>()).
template <class Body>
EDGE_INLINE void with_type(Type type, const Body& body) {
    with_count<kTypeCount>(int(type) + 1, [&](auto count) { body(Constant<Type(decltype(count)::value - 1)>()); });
}

EDGE_INLINE Floats negate(Floats a) { return subtract(splat(0), a); }
EDGE_INLINE Floats absolute(Floats a) { return maximum(a, negate(a)); }
EDGE_INLINE Floats clamp(Floats a, float low, float high) { return minimum(maximum(a, splat(low)), splat(high)); }

// e^x within 2e-7 of its value. It is exactly 1 at 0, and exactly 0 below -60: masked keys then weigh
// nothing, and no slow subnormal numbers arise.
EDGE_INLINE Floats exponential(Floats x) {
    const Floats bounded = clamp(x, -61, 88);
    const Floats exponent = to_floats(round_to_ints(multiply(bounded, splat(1.44269504f))));
    // ln 2 in two parts, so that the first product is exact.
    const Floats rest = multiply_add(exponent, splat(2.12194440e-4f), multiply_add(exponent, splat(-0.693359375f), bounded));
    Floats series = splat(1.0f / 720);
    constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    EDGE_UNROLL for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
    const Floats power = as_floats(shift_left(round_to_ints(add(exponent, splat(127))), 23));
    return if_less(x, splat(-60), splat(0), multiply(series, power));
}

// The scale that brings values into -127..127, and its inverse.
struct ByteScale {
    float scale, inverse;
};

EDGE_INLINE ByteScale byte_scale(const float* values, int count) {
    Floats largest = absolute(load(values));
    for (int i = kLanes; i < count; i += kLanes) largest = maximum(largest, absolute(load(values + i)));
    const float magnitude = lane_maximum(largest);
    return {magnitude * (1.0f / 127), magnitude > 1e-30f ? 127 / magnitude : 0};
}

}  // namespace
}  // namespace edge
