// Float panels times float inputs: the product for unquantized weights, and both halves of attention.
#pragma once

#include "vectors.h"

namespace edge {
namespace {

// The most inputs in a tile. Fewer inputs take more panels at once, to hide the latency of each sum.
constexpr int kFloatInputs = lesser(6, kFloatAccumulators / kPanelVectors);

template <class Element>
struct FloatProduct {
    const Element* panels;  // [panel][depth][16], with panels `panel_stride` elements apart
    size_t panel_stride;
    int depth;
    const float* inputs;  // [input][depth], `input_stride` apart
    size_t input_stride;
    float* outputs;  // [input][panel][16], `output_stride` apart
    size_t output_stride;
    const float* keep;  // for each input, the factor on what the output holds; null to overwrite it
};

template <int P, int T, class Element>
EDGE_FLAT void float_tile(const FloatProduct<Element>& product, int first_panel) {
    constexpr int V = P * kPanelVectors;
    const Element* weights = product.panels + first_panel * product.panel_stride;
    float* outputs = product.outputs + first_panel * kPanelRows;
    Floats totals[T][V];
    EDGE_UNROLL for (int t = 0; t < T; ++t) {
        EDGE_UNROLL for (int v = 0; v < V; ++v) {
            const float* earlier = outputs + t * product.output_stride + v * kLanes;
            totals[t][v] = product.keep ? multiply(load(earlier), splat(product.keep[t])) : splat(0);
        }
    }
    for (int k = 0; k < product.depth; ++k, weights += kPanelRows) {
        Floats column[V];
        EDGE_UNROLL for (int v = 0; v < V; ++v) {
            const Element* address = weights + v / kPanelVectors * product.panel_stride + v % kPanelVectors * kLanes;
            if (v % kPanelVectors == 0) {
                constexpr size_t kAhead = P > 1 ? 0 : kPrefetchBytes;
                // A full tile waits for arithmetic instead.
                T < kFloatInputs ? prefetch_stream(address, kAhead) : prefetch(address, kAhead + kPrefetchBytes);
            }
            column[v] = load(address);
        }
        EDGE_UNROLL for (int t = 0; t < T; ++t) {
            const Floats input = splat(product.inputs[t * product.input_stride + k]);
            EDGE_UNROLL for (int v = 0; v < V; ++v) totals[t][v] = multiply_add(column[v], input, totals[t][v]);
        }
    }
    EDGE_UNROLL for (int t = 0; t < T; ++t) {
        EDGE_UNROLL for (int v = 0; v < V; ++v) store(outputs + t * product.output_stride + v * kLanes, totals[t][v]);
    }
}

// For up to kFloatInputs inputs.
template <class Element>
void multiply_floats(const FloatProduct<Element>& product, int panels, int inputs) {
    with_count<kFloatInputs>(inputs, [&](auto count) {
        constexpr int T = decltype(count)::value;
        constexpr int kFit = kFloatAccumulators / (T * kPanelVectors);
        int panel = 0;
        if constexpr (kFit >= 4) {
            for (; panel + 4 <= panels; panel += 4) float_tile<4, T>(product, panel);
        }
        if constexpr (kFit >= 2) {
            for (; panel + 2 <= panels; panel += 2) float_tile<2, T>(product, panel);
        }
        for (; panel < panels; ++panel) float_tile<1, T>(product, panel);
    });
}

template <class Element>
void multiply_unquantized(const Panels& panels, const Activations& input, float* sums) {
    const size_t columns = panels.columns;
    for (int token = 0; token < input.tokens; token += kFloatInputs) {
        multiply_floats<Element>(
            {reinterpret_cast<const Element*>(panels.first), panels.stride / sizeof(Element), panels.columns,
             input.values + token * columns, columns, sums + token * kTaskRows, kTaskRows, nullptr},
            kTaskPanels, input.tokens - token);
    }
}

}  // namespace
}  // namespace edge
