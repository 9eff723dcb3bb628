"""The reference back end: plain NumPy in float32, to read and to test the others against."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.config import Mixture, ModelConfig
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.weights.packing import unpacked

Rows = NDArray[np.float32]


class NumpyBackend:
    kernels = "numpy"
    streams = False

    def __init__(self, config: ModelConfig, weights: Mapping[str, Rows]) -> None:
        self._config = config
        self._weights = weights
        self._prefix = ""
        self._position = 0
        self._cache: dict[str, Rows] = {}  # by layer: for each position, its keys and then its values

    def forward(self, tokens: Sequence[int], position: int, logits: Rows, watch: Watch | None = None) -> None:
        self._position = position
        x = self._weights[architecture.EMBEDDING][list(tokens)]
        for index in range(self._config.layers):
            if watch:
                watch(index / self._config.layers)
            self._prefix = architecture.layer_prefix(index)
            x = architecture.layer(self, self._config, x, self._config.is_sparse(index))
        self._prefix = ""
        if len(logits):
            logits[:] = architecture.head(self, self._config, x[-len(logits) :])

    def close(self) -> None:
        self._cache.clear()

    def norm(self, x: Rows, weight: str) -> Rows:
        return self._norm(x, weight, self._config.norm_epsilon)

    def latent_norm(self, x: Rows, weight: str) -> Rows:
        return self._norm(x, weight, architecture.LATENT_EPSILON)

    def _norm(self, x: Rows, weight: str, epsilon: float) -> Rows:
        scale = self._weights[self._prefix + weight]
        runs = x.reshape(len(x), -1, len(scale))
        normed: Rows = runs / np.sqrt(np.mean(runs**2, axis=-1, keepdims=True) + epsilon)
        return (normed * scale).reshape(x.shape)

    def linear(self, x: Rows, *weights: str) -> list[Rows]:
        return [x @ self._weights[self._prefix + weight].T for weight in weights]

    def head_linear(self, x: Rows, weight: str) -> Rows:
        matrix, heads = self._weights[self._prefix + weight], self._config.heads
        shares = zip(np.split(x, heads, axis=1), np.split(matrix, heads), strict=True)
        return np.hstack([inputs @ rows.T for inputs, rows in shares])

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
        keys, values = np.split(self._cached(np.hstack([keys, values])), 2, axis=1)
        return self._attend(queries, keys, values, self._config.head_size**-0.5)

    def attend_latent(self, queries: Rows, keys: Rows, latent_queries: Rows, latents: Rows) -> Rows:
        assert self._config.latent
        count, cache = len(queries), self._cached(np.hstack([keys, latents]))
        whole = np.concatenate([part.reshape(count, self._config.heads, -1) for part in (queries, latent_queries)], 2)
        return self._attend(whole, cache, cache[:, keys.shape[1] :], self._config.latent.score_scale)

    def _cached(self, rows: Rows) -> Rows:
        if self._position:
            rows = np.concatenate([self._cache[self._prefix][: self._position], rows])
        self._cache[self._prefix] = rows
        return rows

    def _attend(self, queries: Rows, keys: Rows, values: Rows, scale: float) -> Rows:
        count, length, kv_heads = len(queries), len(keys), self._config.kv_heads
        # KV head, query head in its group, token, dimension.
        grouped = queries.reshape(count, kv_heads, self._config.heads // kv_heads, -1).transpose(1, 2, 0, 3)
        keys, values = (part.reshape(length, kv_heads, 1, -1).transpose(1, 2, 0, 3) for part in (keys, values))
        scores = grouped @ keys.swapaxes(2, 3) * scale
        scores[..., np.arange(length) > self._position + np.arange(count)[:, None]] = -np.inf
        return (_softmax(scores) @ values).transpose(2, 0, 1, 3).reshape(count, -1)

    def add_experts(self, x: Rows, inputs: Rows, router_logits: Rows) -> Rows:
        assert self._config.mixture
        weights = route(self._config.mixture, router_logits, self._weights.get(self._prefix + architecture.ROUTER_BIAS))
        x = x.copy()
        for expert in np.flatnonzero(weights.any(axis=0)):
            tokens = np.flatnonzero(weights[:, expert])
            gate, up, down = (f"exp.{expert}.{name}" for name in architecture.EXPERT_MATRICES)
            x[tokens] += (
                weights[tokens, expert, None] * self.linear(self.gated_linear(inputs[tokens], gate, up), down)[0]
            )
        return x


def route(mixture: Mixture, logits: Rows, bias: Rows | None) -> Rows:
    """For each token, the weight of every expert: zero unless it is chosen. Of equals, the first is chosen."""
    scores = (1 + np.tanh(logits.astype(float) / 2)) / 2 if mixture.sigmoid else _softmax(logits)
    groups = (scores if bias is None else scores + bias).reshape(len(logits), mixture.groups, -1)
    group_scores = np.sort(groups)[..., -1 if bias is None else -2 :].sum(axis=-1)
    allowed = np.where(_best(group_scores, mixture.groups_used)[..., None], groups, -np.inf).reshape(logits.shape)
    weights = scores * _best(allowed, mixture.used)
    if mixture.normalized:
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
    return np.asarray(weights * mixture.scale, np.float32)


def _best(scores: Rows, count: int) -> NDArray[np.bool_]:
    return np.argsort(np.argsort(-scores, kind="stable")) < count


def _softmax(scores: Rows) -> Rows:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Rows = powers / powers.sum(axis=-1, keepdims=True)
    return shares


def reference_engine(checkpoint, context):
    """The same model in NumPy, with all its weights in memory as float32."""
    machine = start_machine()
    weights = {name: unpacked(tensor, machine) for name, tensor in checkpoint.tensors.items()}
    return NativeEngine(checkpoint.config, NumpyBackend(checkpoint.config, weights), context)
