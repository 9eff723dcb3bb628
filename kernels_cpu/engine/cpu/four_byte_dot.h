// `dot` for a CPU whose `add_products` sums four byte products into each 32-bit lane.
#pragma once

namespace edge {
namespace {

template <int Largest, int Groups, int T, int V, class Source>
EDGE_INLINE void dot(Ints (&sums)[T][V], const Source& source, const ActivationBlock* blocks, int first_group) {
    EDGE_UNROLL for (int step = 0; step < Groups; ++step) {
        Ints codes[V];
        EDGE_UNROLL for (int v = 0; v < V; ++v) codes[v] = source(first_group + step, v);
        EDGE_UNROLL for (int t = 0; t < T; ++t) {
            const Ints activations = splat_ints(group_of(blocks[t], first_group + step));
            EDGE_UNROLL for (int v = 0; v < V; ++v) {
                sums[t][v] = add_products(step ? sums[t][v] : splat_ints(0), codes[v], activations);
            }
        }
    }
}

}  // namespace
}  // namespace edge
