// The machine's operation for layers that keep a recurrent state. step.h describes that.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"

namespace edge {
namespace {

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void Machine::delta_rule(const Step& step, const Operation& operation, int count, int position) {
    const Recurrence& own = *step.recurrence();
    const Buffer &mixed = operation.buffers[0], &output = operation.buffers[3];
    const int repeated = own.pending_at(position), tokens = repeated + count, lead = own.taps - 1;
    const int width = mixed.width, heads = own.value_heads, keys_at = own.key_heads * own.key_size;
    const size_t stride = own.row_floats();
    if (position == 0) std::fill(own.data, own.journal() + lead * stride, 0.0f);

    // Tokens are counted from the first that the state has not taken in. `part` is an input of the operation.
    const int part_at[] = {0, width, width + heads};
    const auto input = [&](int token, int part) -> const float* {
        if (token >= repeated) return operation.buffers[part].row(token - repeated);
        return own.journal() + (token + lead) * stride + part_at[part];
    };

    gathered_.resize(std::max(gathered_.size(), tokens * stride));
    const float *weights = step.vector(operation, 0).data, *rates = step.vector(operation, 1).data,
                *biases = step.vector(operation, 2).data;
    pool_->run(tokens, [&](int token, int) {
        float* row = &gathered_[token * stride];
        const float* rows[kMostTaps];
        for (int tap = 0; tap < own.taps; ++tap) rows[tap] = input(token - lead + tap, 0);
        kernels_.convolve(rows, weights, own.taps, width, row);
        for (int i = 0; i < 2 * keys_at; i += own.key_size)
            kernels_.to_length(row + i, own.key_size, i < keys_at ? 1 / std::sqrt(float(own.key_size)) : 1);
        for (int head = 0; head < heads; ++head) {
            const float logarithm = rates[head] * softplus(input(token, 2)[head] + biases[head]);
            row[part_at[1] + head] = 1 / (1 + std::exp(-input(token, 1)[head]));
            row[part_at[2] + head] = logarithm < -40 ? 0 : std::exp(logarithm);  // or slow subnormals would arise
        }
    });

    const int settled = std::max(repeated, tokens - Recurrence::kMostPending);
    pool_->run(heads, [&](int head, int thread) {
        const int key_head = own.tiled ? head % own.key_heads : head / (heads / own.key_heads);
        const float *row = gathered_.data(), *queries = row + key_head * own.key_size;
        kernels_.delta_rule({own.state() + size_t(head) * own.key_size * own.value_size, own.key_size, own.value_size,
                             queries, queries + keys_at, row + 2 * keys_at + head * own.value_size,
                             row + part_at[1] + head, row + part_at[2] + head, stride,
                             output.data + head * own.value_size, size_t(output.width), tokens, repeated, settled},
                            scratch_[thread].bytes);
    });

    for (int token = settled - lead; token < tokens; ++token) {
        for (int part = 0; part < 3; ++part) {
            std::memmove(own.journal() + (token - settled + lead) * stride + part_at[part], input(token, part),
                         operation.buffers[part].width * sizeof(float));
        }
    }
    const int32_t taken_in = position - repeated + settled;
    std::memcpy(own.data, &taken_in, sizeof taken_in);
}

}  // namespace edge
