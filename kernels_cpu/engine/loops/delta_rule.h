// The gated delta rule (Gated DeltaNet), and the short convolution before it.
//
// For each token, a head's state S [key][value] decays, is corrected so that the key recalls the value, and is read:
//     S = decay S;   S += key (strength (value - S'key))';   output = S'query
// The columns of S never meet. So a strip of them stays in the first-level cache while all of a batch's tokens pass,
// and each sweep over it also recalls the next token's key. Every sum has one order, however tokens are batched.
#pragma once

#include "rowwise.h"

namespace edge {
namespace {

constexpr int kStripVectors = 2, kStripColumns = kStripVectors * kLanes;
static_assert(kStateColumns % kStripColumns == 0 && kLargestHead * kStripColumns * sizeof(float) <= kScratchBytes);

void convolve(const float* const* rows, const float* weights, int taps, int count, float* output) {
    for (int i = 0; i < count; i += kLanes) {
        Floats sum = splat(0);
        for (int tap = 0; tap < taps; ++tap)
            sum = multiply_add(load(rows[tap] + i), load(weights + size_t(tap) * count + i), sum);
        store(output + i, times_sigmoid(sum, sum));
    }
}

void to_length(float* values, int count, float length) {
    Floats squares = splat(0);
    for (int i = 0; i < count; i += kLanes) squares = multiply_add(load(values + i), load(values + i), squares);
    const Floats factor = splat(length / sqrtf(lane_sum(squares) + 1e-6f));
    for (int i = 0; i < count; i += kLanes) store(values + i, multiply(load(values + i), factor));
}

// The columns from `column`, whose strip of the state is at `strip`.
EDGE_FLAT void follow_strip(const DeltaHead& head, int column, float* strip, float* scratch) {
    const int size = head.key_size;
    const float* from = strip;
    Floats recalled[kStripVectors];
    EDGE_UNROLL for (Floats& sum : recalled) sum = splat(0);
    for (int i = 0; i < size; ++i) {
        prefetch_stream(from + i * kStripColumns, 0);
        prefetch_stream(from + i * kStripColumns, 64);
        EDGE_UNROLL for (int v = 0; v < kStripVectors; ++v)
            recalled[v] = multiply_add(load(from + i * kStripColumns + v * kLanes), splat(head.keys[i]), recalled[v]);
    }
    for (int token = 0; token < head.tokens; ++token) {
        const size_t row = token * head.stride;
        const float *query = head.queries + row, *key = head.keys + row;
        const float* next_key = token + 1 < head.tokens ? key + head.stride : key;
        const Floats decay = splat(head.decays[row]), strength = splat(head.strengths[row]);
        Floats changes[kStripVectors], results[kStripVectors];
        EDGE_UNROLL for (int v = 0; v < kStripVectors; ++v) {
            const Floats value = load(head.values + row + column + v * kLanes);
            changes[v] = multiply(subtract(value, multiply(recalled[v], decay)), strength);
            recalled[v] = results[v] = splat(0);
        }
        float* to = token < head.settled ? strip : scratch;
        for (int i = 0; i < size; ++i) {
            const Floats own = splat(key[i]), asked = splat(query[i]), next = splat(next_key[i]);
            EDGE_UNROLL for (int v = 0; v < kStripVectors; ++v) {
                const int at = i * kStripColumns + v * kLanes;
                const Floats state = multiply_add(own, changes[v], multiply(load(from + at), decay));
                store(to + at, state);
                results[v] = multiply_add(state, asked, results[v]);
                recalled[v] = multiply_add(state, next, recalled[v]);
            }
        }
        from = to;
        if (token < head.repeated) continue;
        float* output = head.output + (token - head.repeated) * head.output_stride + column;
        EDGE_UNROLL for (int v = 0; v < kStripVectors; ++v) store(output + v * kLanes, results[v]);
    }
}

void delta_rule(const DeltaHead& head, uint8_t* scratch) {
    for (int column = 0; column < head.value_size; column += kStripColumns)
        follow_strip(head, column, head.state + size_t(column) * head.key_size, reinterpret_cast<float*>(scratch));
}

}  // namespace
}  // namespace edge
