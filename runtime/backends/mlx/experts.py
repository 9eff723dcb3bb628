"""Routes tokens and runs their experts.

Experts lie at equal distances in one allocation, as they were read, so each of their matrices is a stack with gaps.
A few tokens take one gathered product over that stack. A prompt takes a product for each expert instead: Metal's
gathered kernel for sorted tokens would first copy the whole stack to close the gaps.
"""

from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from edge_rag.runtime.backends.mlx.costs import FEW_TOKENS
from edge_rag.runtime.backends.mlx.matrices import Buffers, Weight, download, gated, host_view, placed
from edge_rag.runtime.backends.mlx.weights import MlxWeights
from edge_rag.runtime.graph import EXPERT_MATRICES, Graph, Moe, expert_group
from edge_rag.runtime.plan import BATCH
from edge_rag.runtime.weights.disk import PAGE, whole_pages
from edge_rag.runtime.weights.expert_slots import ExpertSlots, expert_sizes
from edge_rag.runtime.weights.readers import Slot

Pause = Callable[[], None]
Run = list[tuple[int, int]]  # experts that are in memory together, each with its place in the stack


def route(moe: Moe, logits: mx.array, vector: mx.array | None) -> tuple[mx.array, mx.array]:
    """For each token, its experts and their weights. See `Moe`."""
    bias, factors = (None, vector) if moe.scaled else (vector, None)
    scores = mx.sigmoid(logits) if moe.sigmoid else mx.softmax(logits, axis=-1)
    ranked = scores if bias is None else scores + bias
    if moe.groups_used < moe.groups:
        groups = ranked.reshape(len(logits), moe.groups, -1)
        group_scores = mx.sort(groups, axis=-1)[..., -1 if bias is None else -2 :].sum(axis=-1)
        allowed = mx.argsort(mx.argsort(-group_scores, axis=-1), axis=-1) < moe.groups_used
        ranked = mx.where(allowed[..., None], groups, -mx.inf).reshape(logits.shape)
    # The bound holds for scores that are not numbers too: a gathered product does not check its indices.
    chosen = mx.minimum(mx.argsort(-ranked, axis=-1)[:, : moe.used], moe.experts - 1)
    shares = mx.take_along_axis(scores, chosen, axis=-1)
    if moe.normalized:
        shares = shares / (shares.sum(axis=-1, keepdims=True) + 1e-20)
    return chosen, shares * (moe.scale if factors is None else moe.scale * factors[chosen])


class Experts:
    """`size` is the bytes that they may take. If all fit, they are read now, and a token is routed without the host."""

    def __init__(self, graph: Graph, weights: MlxWeights, size: int | None) -> None:
        self._moe, self._weights = graph.moe_layers, weights
        self.slots: ExpertSlots | None = None
        sizes = expert_sizes(weights.source.extents)
        if size is None or size >= sum(sizes):
            self._stacks = {layer: self._read_layer(layer) for layer in self._moe}
        else:
            size = min(size, int(mx.device_info().get("max_buffer_length", size)))
            pool = Buffers(max(size // (max(sizes) + PAGE), 1), max(sizes))
            self.slots = ExpertSlots(graph, weights.readers, weights.source.extents, pool.bytes)
            self._stacks = {layer: self._stack(layer, pool) for layer in self._moe}

    def add(
        self, layer: int, x: mx.array, inputs: mx.array, router_logits: mx.array, bias: mx.array | None, pause: Pause
    ) -> mx.array:
        """`AddExperts`, for a layer whose other weights are in place. `pause` may raise to stop it."""
        chosen, shares = route(self._moe[layer], router_logits, bias)
        if len(x) > FEW_TOKENS:
            return self._add_each(layer, x, inputs, chosen, shares, pause)
        return x + (self._gathered(layer, inputs, chosen, pause) * shares[..., None]).sum(axis=1)

    def close(self) -> None:
        """The pager must have stopped the readers."""
        self._stacks, self.slots = {}, None

    def _gathered(self, layer: int, inputs: mx.array, chosen: mx.array, pause: Pause) -> mx.array:
        """The results as [token][its expert][column]."""
        stack, inputs = self._stacks[layer], inputs[:, None, None]
        if not self.slots:
            return self._feed_forward(layer, stack, inputs, chosen).squeeze(2)
        wanted, results = np.array(host_view(chosen)), mx.zeros(())
        for run in self._runs(layer, wanted, pause):
            places = np.full(self._moe[layer].experts, -1, np.int32)
            places[[expert for expert, _ in run]] = [place for _, place in run]
            here = places[wanted] >= 0
            indices = mx.array(np.where(here, places[wanted], run[0][1]).astype(np.uint32))
            found = self._feed_forward(layer, stack, inputs, indices)
            results = mx.where(mx.array(here[..., None]), found.squeeze(2), results)
            mx.eval(results)
        return results

    def _add_each(
        self, layer: int, x: mx.array, inputs: mx.array, chosen: mx.array, shares: mx.array, pause: Pause
    ) -> mx.array:
        wanted, weights, waiting = np.array(host_view(chosen)), download(shares), 0
        for run in self._runs(layer, wanted, pause):
            for expert, place in run:
                matrices, (tokens, ranks) = (
                    [stack.member(place) for stack in self._stacks[layer]],
                    np.nonzero(wanted == expert),
                )
                for start in range(0, len(tokens), BATCH):
                    some = slice(start, start + BATCH)
                    if waiting + len(tokens[some]) > BATCH:  # which bounds the memory of the work in flight
                        mx.eval(x)
                        pause()
                        waiting = 0
                    rows, weight = mx.array(tokens[some].astype(np.uint32)), weights[tokens[some], ranks[some], None]
                    x = x.at[rows].add(self._feed_forward(layer, matrices, inputs[rows]) * mx.array(weight))
                    waiting += len(rows)
            mx.eval(x)
        return x

    def _runs(self, layer: int, wanted: np.typing.NDArray[np.generic], pause: Pause) -> Iterator[Run]:
        """A run's results must be computed before the next is asked for, which may overwrite its slots."""
        experts, uses = (each.tolist() for each in np.unique(wanted, return_counts=True))
        runs = self.slots.visit(layer, experts, uses, len(wanted), pause) if self.slots else [experts]
        remaining = iter(experts)
        for places in runs:
            yield [(next(remaining), place) for place in places]

    def _read_layer(self, layer: int) -> list[Weight]:
        readers, groups = (
            self._weights.readers,
            [expert_group(layer, expert) for expert in range(self._moe[layer].experts)],
        )
        buffers = Buffers(len(groups), whole_pages(len(self._weights.source.extents[groups[0]])))
        slots = [Slot(buffer) for buffer in buffers.bytes]
        for slot, group in zip(slots, groups, strict=True):
            readers.fetch(slot, group)
        for slot in slots:
            readers.wait(slot)
        return self._stack(layer, buffers)

    def _stack(self, layer: int, buffers: Buffers) -> list[Weight]:
        """A layer's experts all have the first one's layout: see `mlx_layout`."""
        source, group = self._weights.source, expert_group(layer, 0)
        tensors = (source.layout[f"{group}.{name}"] for name in EXPERT_MATRICES)
        return [buffers.stack(*placed(tensor, source.extents[group])) for tensor in tensors]

    def _feed_forward(
        self, layer: int, matrices: Sequence[Weight], x: mx.array, chosen: mx.array | None = None
    ) -> mx.array:
        gate, up, down = matrices
        return down.times(gated(gate.times(x, chosen), up.times(x, chosen), self._moe[layer].activation), chosen)
