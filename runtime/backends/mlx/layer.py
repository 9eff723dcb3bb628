"""The architecture's operations in MLX. They build a graph, which runs when a result is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.base import Floats
from edge_rag.runtime.backends.mlx.attention import attention, largest_shares
from edge_rag.runtime.backends.mlx.experts import Experts
from edge_rag.runtime.backends.mlx.kv_cache import Block
from edge_rag.runtime.backends.mlx.matrices import Weight, download, gated
from edge_rag.runtime.config import ModelConfig


@dataclass(frozen=True)
class Shared:
    """What all of a model's layers use."""

    config: ModelConfig
    kind: mx.Dtype  # of products' inputs
    weights: Mapping[str, Weight]
    periods: mx.array  # positions for each radian, of each rotated pair
    experts: Experts | None

    def normed(self, x: mx.array, weight: str, epsilon: float) -> mx.array:
        """In float32, which the weight has."""
        (scale,) = self.weights[weight].arrays
        return mx.fast.rms_norm(x.reshape(len(x), -1, len(scale)), scale, epsilon).reshape(x.shape)


class MlxLayer:
    """See `Layer`. The residual rows are float32, as they outgrow float16 in many models.

    Rows are [token][column], except that `rope` leaves them as [head][token][dimension], as attention wants them.
    """

    def __init__(
        self, shared: Shared, index: int, blocks: Sequence[Block], lengths: Sequence[int], position: int
    ) -> None:
        """`lengths` are the heads' before these tokens, and `position` is the first token's."""
        self._shared, self._config = shared, shared.config
        self._index, self._prefix = index, architecture.layer_prefix(index)
        self._blocks, self._lengths, self._position = blocks, lengths, position

    def norm(self, x: mx.array, weight: str) -> mx.array:
        return self._shared.normed(x, self._prefix + weight, self._config.norm_epsilon).astype(self._shared.kind)

    def latent_norm(self, x: mx.array, weight: str) -> mx.array:
        return self._shared.normed(x, self._prefix + weight, architecture.LATENT_EPSILON).astype(self._shared.kind)

    def linear(self, x: mx.array, *weights: str) -> list[mx.array]:
        return [self._weight(weight).times(x) for weight in weights]

    def head_linear(self, x: mx.array, weight: str) -> mx.array:
        heads = self._config.heads
        return _by_token(self._weight(weight).split(heads).times(_by_head(x, heads)))

    def gated_linear(self, x: mx.array, gate: str, up: str) -> mx.array:
        return gated(*self.linear(x, gate, up))

    def bias(self, x: mx.array, weight: str) -> mx.array:
        return (x + self._weight(weight).arrays[0]).astype(x.dtype)

    def add(self, x: mx.array, other: mx.array) -> mx.array:
        return x + other

    def rope(self, x: mx.array) -> mx.array:
        config = self._config
        turned = mx.fast.rope(
            _by_head(x, x.shape[1] // config.head_size).astype(self._shared.kind)[None],
            config.head_size,
            traditional=config.rope_pairs_neighbours,
            base=None,
            scale=1.0,
            offset=self._position,
            freqs=self._shared.periods,
        ).squeeze(0)
        return turned if config.rope_magnitude == 1 else turned * config.rope_magnitude

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        config, count = self._config, len(values)
        values, group, results = _by_head(values, config.kv_heads), config.heads // config.kv_heads, []
        for block in self._blocks:
            first, stop, length = block.heads.start, block.heads.stop, self._lengths[block.heads.start]
            block.append(length, keys[first:stop], values[first:stop])
            own, (cached_keys, cached_values) = queries[first * group : stop * group], block.rows(length + count)
            results.append(attention(own, cached_keys, cached_values, config.head_size**-0.5))
        return _by_token(mx.concatenate(results))

    def attend_latent(self, queries: mx.array, keys: mx.array, latent_queries: mx.array, latents: mx.array) -> mx.array:
        assert self._config.latent
        (block,), (length,) = self._blocks, self._lengths
        block.append(length, keys, latents[None])
        cached = block.rows(length + len(latents))
        queries = mx.concatenate([queries, _by_head(latent_queries, self._config.heads)], axis=-1)
        return _by_token(
            attention(queries, mx.concatenate(cached, axis=-1), cached[1], self._config.latent.score_scale)
        )

    def add_experts(self, x: mx.array, inputs: mx.array, router_logits: mx.array) -> mx.array:
        assert self._shared.experts
        return self._shared.experts.add(self._index, x, inputs, router_logits, lambda: None)

    def upload(self, rows: Floats) -> mx.array:
        return mx.array(rows)

    def download(self, x: mx.array) -> Floats:
        return download(_by_token(x) if x.ndim == 3 else x)

    def matrix(self, weight: str, rows: range) -> Floats:
        return download(self._weight(weight).rows(rows).floats())

    def score(
        self, queries: mx.array, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats
    ) -> None:
        count, group = queries.shape[1], self._config.heads // self._config.kv_heads
        for block in self._blocks:
            length = self._lengths[block.heads.start]
            first = length - window_back
            rows = (
                range(first, first + scores.shape[1]),
                range(min(sinks, first)),
                range(length - own_back, length + count),
            )
            all_keys = block.rows(length + count)[0]
            for head, keys in zip(block.heads, mx.unstack(all_keys), strict=True):
                own = slice(head * group, (head + 1) * group)
                shares = largest_shares(queries[own], mx.array(weights[:count]), keys, rows)
                np.maximum(scores[own], download(shares), out=scores[own])

    def _weight(self, name: str) -> Weight:
        return self._shared.weights[self._prefix + name]


def _by_head(x: mx.array, heads: int) -> mx.array:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def _by_token(x: mx.array) -> mx.array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)
