// The operations on one token's row of floats.
#pragma once

#include "vectors.h"

namespace edge {
namespace {

// SiLU(gate) * up.
void gate(float* gates, const float* ups, int count) {
    for (int i = 0; i < count; i += kLanes) {
        const Floats value = load(gates + i);
        store(gates + i, divide(multiply(value, load(ups + i)), add(splat(1), exponential(negate(value)))));
    }
}

// Divides by the root mean square.
void norm(const float* input, const float* weight, int count, float epsilon, float* output) {
    Floats squares = splat(0);
    for (int i = 0; i < count; i += kLanes) squares = multiply_add(load(input + i), load(input + i), squares);
    const Floats inverse = splat(1 / sqrtf(lane_sum(squares) / float(count) + epsilon));
    for (int i = 0; i < count; i += kLanes)
        store(output + i, multiply(multiply(load(input + i), inverse), load(weight + i)));
}

void add_row(float* values, const float* addends, int count) {
    for (int i = 0; i < count; i += kLanes) store(values + i, add(load(values + i), load(addends + i)));
}

template <bool Neighbours>
void rotate_pairs(float* __restrict head, const float* __restrict rotation, int pairs) {
    for (int i = 0; i < pairs; ++i) {
        const int first = Neighbours ? 2 * i : i, second = Neighbours ? 2 * i + 1 : i + pairs;
        const float x = head[first], y = head[second], cosine = rotation[i], sine = rotation[pairs + i];
        head[first] = x * cosine - y * sine;
        head[second] = y * cosine + x * sine;
    }
}

void rope(float* head, const float* rotation, int head_size, bool neighbours) {
    (neighbours ? rotate_pairs<true> : rotate_pairs<false>)(head, rotation, head_size / 2);
}

}  // namespace
}  // namespace edge
