"""The reference back end: plain NumPy in float32, to read and to test the others against."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.native import architecture

Rows = NDArray[np.float32]


class NumpyBackend:
    kernels = "numpy"
    streams = False

    def __init__(self, config: ModelConfig, weights: Mapping[str, Rows]) -> None:
        self._config = config
        self._weights = weights
        self._prefix = ""
        self._position = 0
        self._cache: dict[str, Rows] = {}  # by layer: (keys or values, position, KV head, dimension)

    def forward(self, tokens: Sequence[int], position: int, logits: Rows, watch: Watch | None = None) -> None:
        self._position = position
        x = self._weights[architecture.EMBEDDING][list(tokens)]
        for index in range(self._config.layers):
            if watch:
                watch(index / self._config.layers)
            self._prefix = architecture.layer_prefix(index)
            x = architecture.layer(self, self._config, x)
        self._prefix = ""
        if len(logits):
            logits[:] = architecture.head(self, self._config, x[-len(logits) :])

    def close(self) -> None:
        self._cache.clear()

    def norm(self, x: Rows, weight: str) -> Rows:
        scale = self._weights[self._prefix + weight]
        runs = x.reshape(len(x), -1, len(scale))
        normed: Rows = runs / np.sqrt(np.mean(runs**2, axis=-1, keepdims=True) + self._config.norm_epsilon)
        return (normed * scale).reshape(x.shape)

    def linear(self, x: Rows, *weights: str) -> list[Rows]:
        return [x @ self._weights[self._prefix + weight].T for weight in weights]

    def gated_linear(self, x: Rows, gate: str, up: str) -> Rows:
        gates, ups = self.linear(x, gate, up)
        gated: Rows = gates * (1 + np.tanh(gates / 2)) / 2 * ups
        return gated

    def bias(self, x: Rows, weight: str) -> Rows:
        return x + self._weights[self._prefix + weight]

    def add(self, x: Rows, other: Rows) -> Rows:
        return x + other

    def rope(self, x: Rows) -> Rows:
        cosines, sines = np.split(architecture.rotations(self._config, self._position, len(x))[:, None], 2, axis=-1)
        heads = x.reshape(len(x), -1, self._config.head_size).copy()
        if self._config.rope_pairs_neighbours:
            first, second = heads[..., 0::2], heads[..., 1::2]
        else:
            first, second = np.split(heads, 2, axis=-1)
        first[...], second[...] = first * cosines - second * sines, second * cosines + first * sines
        return heads.reshape(x.shape)

    def attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        count, kv_heads, size = len(queries), self._config.kv_heads, self._config.head_size
        cache = np.stack([keys, values]).reshape(2, count, kv_heads, size)
        if self._position:
            cache = np.concatenate([self._cache[self._prefix][:, : self._position], cache], axis=1)
        self._cache[self._prefix] = cache

        grouped = queries.reshape(count, kv_heads, -1, size).transpose(1, 2, 0, 3)  # KV head, group, token, dimension
        scores = grouped @ cache[0].transpose(1, 2, 0)[:, None] / size**0.5
        scores[..., np.arange(cache.shape[1]) > self._position + np.arange(count)[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended: Rows = weights / weights.sum(axis=-1, keepdims=True) @ cache[1].transpose(1, 0, 2)[:, None]
        return attended.transpose(2, 0, 1, 3).reshape(queries.shape)
