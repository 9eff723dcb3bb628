"""A layer's operations in MLX. They build MLX's own graph, which runs when a result is asked for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from edge_rag.runtime.backends.mlx.attention import attention, largest_shares
from edge_rag.runtime.backends.mlx.kv_cache import Block
from edge_rag.runtime.backends.mlx.matrices import Weight, download, gated
from edge_rag.runtime.graph import (
    Attend,
    Embedded,
    Floats,
    Gate,
    GatedLinear,
    HeadLinear,
    Host,
    Norm,
    Op,
    Rope,
    Scale,
    Value,
)


@dataclass
class MlxRows:
    """The operations that keep no state. The residual stream is float32, as it outgrows float16 in many models."""

    weights: Mapping[str, Weight]
    prefix: str
    kind: mx.Dtype  # of products' inputs
    summands: Collection[Value]  # which stay float32, as the residual stream does

    def norm(self, op: Norm, x: mx.array) -> mx.array:
        """It is worked out in float32, which the weight has."""
        (scale,) = self._weight(op.weights[0]).arrays
        normed = mx.fast.rms_norm(x.reshape(len(x), -1, len(scale)), scale, op.epsilon).reshape(x.shape)
        return normed if op.outputs[0] in self.summands else normed.astype(self.kind)

    def linear(self, op: Op, x: mx.array) -> list[mx.array]:
        return [self._weight(weight).times(x) for weight in op.weights]

    def gated_linear(self, op: GatedLinear, x: mx.array) -> mx.array:
        gates, ups = self.linear(op, x)
        return gated(gates, ups, op.activation)

    def gate(self, op: Gate, x: mx.array, gates: mx.array) -> mx.array:
        return gated(gates, x, op.activation)

    def head_linear(self, op: HeadLinear, x: mx.array) -> mx.array:
        return _by_token(self._weight(op.weights[0]).split(op.heads).times(_by_head(x, op.heads)))

    def bias(self, op: Op, x: mx.array) -> mx.array:
        return (x + self._weight(op.weights[0]).arrays[0]).astype(x.dtype)

    def add(self, op: Op, x: mx.array, other: mx.array) -> mx.array:
        return x + other

    def scale(self, op: Scale, x: mx.array) -> mx.array:
        return x.astype(mx.float32) * op.factor

    def _weight(self, name: str) -> Weight:
        return self.weights[self.prefix + name]


@dataclass
class MlxLayer(MlxRows):
    """It has a method for each operation, and is a `Site`."""

    periods: Mapping[Rope, mx.array]  # positions for each radian, of each rotated pair
    index: int
    tokens: range
    position: int  # of the first token
    blocks: Sequence[Block]
    lengths: Sequence[int]  # of the heads, before these tokens
    embeddings: mx.array | None  # what `Embedded` reads

    def embedded(self, op: Embedded) -> mx.array:
        assert self.embeddings is not None
        return self.embeddings[:, op.first : op.first + op.outputs[0].width]

    def attend(self, op: Attend, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        keys, values = self._rotated(op, keys, op.state.heads), _by_head(values, op.state.heads)
        for block in self.blocks:
            own = slice(block.heads.start, block.heads.stop)
            block.append(self.lengths[own.start], keys[own], values[own])
        return self.attend_shared(op, queries)

    def attend_shared(self, op: Attend, queries: mx.array) -> mx.array:
        count, group, results = len(queries), op.heads // op.state.heads, []
        self._queries, self._scale = self._rotated(op, queries, op.heads), op.scale
        for block in self.blocks:
            first, stop, length = block.heads.start, block.heads.stop, self.lengths[block.heads.start]
            keys, values = block.rows(length + count, max(length - op.window + 1, 0) if op.window else 0)
            results.append(attention(self._queries[first * group : stop * group], keys, values, op.scale, op.window))
        return _by_token(mx.concatenate(results))

    def attend_mla(self, op: Attend, queries: mx.array, keys: mx.array, latents: mx.array, more: mx.array) -> mx.array:
        (block,), (length,) = self.blocks, self.lengths
        block.append(length, self._rotated(op, keys, 1), latents[None])
        cached = block.rows(length + len(latents))
        queries = mx.concatenate([self._rotated(op, queries, op.heads), _by_head(more, op.heads)], axis=-1)
        return _by_token(attention(queries, mx.concatenate(cached, axis=-1), cached[1], op.scale))

    def add_experts(self, op: Op, x: mx.array, *routed: mx.array) -> mx.array:
        """They are left until the layer has seen every batch, so that each is read and run once."""
        return x

    def host(self, op: Host, *inputs: mx.array) -> list[mx.array]:
        return list(map(mx.array, op.function(self, *map(download, inputs))))

    def matrix(self, weight: str, rows: range) -> Floats:
        return download(self._weight(weight).rows(rows).floats())

    def score(self, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats) -> None:
        count, group = len(self.tokens), len(self._queries) // len(self.lengths)
        for block in self.blocks:
            length = self.lengths[block.heads.start]
            first = length - window_back
            rows = (
                range(first, first + scores.shape[1]),
                range(min(sinks, first)),
                range(length - own_back, length + count),
            )
            for head, keys in zip(block.heads, mx.unstack(block.rows(length + count)[0]), strict=True):
                own = slice(head * group, (head + 1) * group)
                shares = largest_shares(self._queries[own], mx.array(weights), keys, self._scale, rows)
                np.maximum(scores[own], download(shares), out=scores[own])

    def _rotated(self, op: Attend, x: mx.array, heads: int) -> mx.array:
        """As [head][token][dimension], which attention wants."""
        x, rope = _by_head(x, heads).astype(self.kind), op.rope
        if not rope:
            return x
        turning = {"traditional": rope.neighbours, "base": None, "scale": 1.0, "freqs": self.periods[rope]}
        turned = mx.fast.rope(x[None], rope.size, offset=self.position, **turning).squeeze(0)
        if rope.magnitude == 1:
            return turned
        return turned * mx.where(mx.arange(x.shape[-1]) < rope.size, rope.magnitude, 1).astype(self.kind)


def _by_head(x: mx.array, heads: int) -> mx.array:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def _by_token(x: mx.array) -> mx.array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)
