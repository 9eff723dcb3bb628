// KVzip's measure of a cached row: the largest attention that any query gives it.
#pragma once

#include "attention.h"

namespace edge {
namespace {

// Writes each query's products with the whole tiles that hold `rows`, and returns how many it wrote for each. A
// product outside the rows is -infinity. Query q sees `q * growth` rows more.
template <class Element>
int key_products(const KvHead& head, Rows rows, int growth, const float* queries, int inputs, size_t stride,
                 float* products) {
    const int start = rows.first - rows.first % kKeyTile, end = rows.end + (inputs - 1) * growth;
    const int length = int(round_up(end - start, kKeyTile));
    for (int row = start; row < end; row += kKeyTile) {
        const KvTile<Element> tile(head, row);
        float* outputs = products + (row - start);
        multiply_floats<Element>(
            {tile.keys, head.layout.key_strip, head.size, queries, stride, outputs, stride, nullptr},
            (lesser(kKeyTile, end - row) + kPanelRows - 1) / kPanelRows, inputs);
        if constexpr (KvTile<Element>::kScaled) {
            for (int q = 0; q < inputs; ++q) scale_tile(outputs + q * stride, tile.key_scales);
        }
    }
    for (int q = 0; q < inputs; ++q) {
        for (int i = 0; i < rows.first - start; ++i) products[q * stride + i] = -INFINITY;
        for (int i = rows.end + q * growth - start; i < length; ++i) products[q * stride + i] = -INFINITY;
    }
    return length;
}

// Replaces products by their exponentials, relative to the largest, and returns the sum.
EDGE_INLINE float exponentiate(float* products, int count) {
    Floats top = splat(-INFINITY), sum = splat(0);
    for (int i = 0; i < count; i += kLanes) top = maximum(top, load(products + i));
    top = splat(lane_maximum(top));
    for (int i = 0; i < count; i += kLanes) {
        const Floats weights = exponential(subtract(load(products + i), top));
        store(products + i, weights);
        sum = add(sum, weights);
    }
    return lane_sum(sum);
}

template <class Element>
void score_rows(const KvHead& head, const Scoring& task, float* scratch) {
    static_assert(kFloatInputs <= Scoring::kMostInputs);
    const size_t stride = task.floats(head.size);  // a scaled query, then its products
    const int rows = task.window.end - task.window.first;
    const Floats scale = splat(1 / sqrtf(float(head.size)));
    float* products = scratch + head.size;
    for (int first = 0; first < task.count; first += kFloatInputs) {
        const int inputs = lesser(kFloatInputs, task.count - first);
        for (int q = 0; q < inputs; ++q) {
            const float* query = task.queries + (first + q) * task.query_stride;
            for (int i = 0; i < head.size; i += kLanes)
                store(scratch + q * stride + i, multiply(load(query + i), scale));
        }
        int length = key_products<Element>(head, task.window, 0, scratch, inputs, stride, products);
        length += key_products<Element>(head, task.sinks, 0, scratch, inputs, stride, products + length);
        length += key_products<Element>(head, {task.own.first, task.own.end + first}, 1, scratch, inputs, stride,
                                        products + length);
        for (int q = 0; q < inputs; ++q) {
            const float factor = task.weights[first + q] / exponentiate(products + q * stride, length);
            const float* weights = products + q * stride + task.window.first % kKeyTile;
            int i = 0;
            for (; i + kLanes <= rows; i += kLanes)
                store(task.scores + i, maximum(load(task.scores + i), multiply(load(weights + i), splat(factor))));
            for (; i < rows; ++i) task.scores[i] = fmaxf(task.scores[i], weights[i] * factor);
        }
    }
}

void score(const KvHead& head, const Scoring& task, float* scratch) {
    (head.type == KvType::F16 ? score_rows<Half> : score_rows<int8_t>)(head, task, scratch);
}

}  // namespace
}  // namespace edge
