"""What the results should be, from the NumPy back end. Eviction is a mask here, and LoRA is merged into the weights."""

from unittest.mock import patch

import numpy as np

from edge_rag.runtime import architecture
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.kv.scoring import SINKS
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.weights.packing import unpacked
from tests.support import numpy_backend
from tests.support.numpy_backend import reference_engine

# Errors in a token's logits, as a share of their size. On these models, activations that are rounded to 8 bits give
# 0.02 to 0.06.
EIGHT_BITS, SIXTEEN_BITS, THIRTY_TWO_BITS = 0.08, 0.01, 1e-4


def errors(found, expected):
    assert found.shape == expected.shape and found.dtype == np.float32
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_close(found, expected, most):
    each = errors(found, expected)
    assert each.max() <= most, f"The rows differ by {each.round(3)} of their size."


def tokens_and_logits(path, count):
    """Random tokens. One whose choice of experts rounding could tip is drawn again."""
    engine, random, logits = reference_engine(open_checkpoint(path), count), np.random.default_rng(0), []
    route, unsure = numpy_backend.route, []

    def shaken(mixture, router_logits, bias):
        weights = route(mixture, router_logits, bias)
        noise = random.normal(0, 0.06, (40, mixture.experts)).astype(np.float32)
        unsure.append(((route(mixture, router_logits + noise, bias) > 0) != (weights > 0)).any())
        return weights

    with patch.object(numpy_backend, "route", shaken):
        while len(logits) < count:
            unsure.clear()
            engine.truncate(len(logits))
            row = engine.extend([int(random.integers(400))])
            logits += [] if any(unsure) else [row[0]]
    return list(engine.tokens), np.array(logits)


class Evicting(numpy_backend.NumpyBackend):
    """For a dense model."""

    def __init__(self, path):
        checkpoint, machine = open_checkpoint(path), start_machine(1)
        weights = {name: unpacked(tensor, machine) for name, tensor in checkpoint.tensors.items()}
        super().__init__(checkpoint.config, weights)
        self._seen, self._inputs = {}, {}
        self._evicted = np.zeros((self._config.layers, self._config.kv_heads, 0), bool)

    def run(self, tokens, position, logits=0):
        result = np.empty((logits, self._config.vocabulary), np.float32)
        self.forward(tokens, position, result)
        return result

    def restore(self, embeddings, changes, position):
        plain = self._weights
        self._weights = plain | {name: plain[name] + change for name, change in changes.items()}
        self._weights[architecture.EMBEDDING] = embeddings
        self.run(range(len(embeddings)), position)
        self._weights = plain

    def evict(self, kept, count):
        evicted = np.array([~np.isin(np.arange(count), rows) for rows in kept])
        self._evicted = evicted.reshape(*self._evicted.shape[:2], count)

    def scores(self, repeated, position, window, weighted):
        """KVzip's, or `weighted` KVzip+'s, for each KV head."""
        self.run(repeated, position)
        config, found, rows = self._config, [], np.arange(position + len(repeated))
        visible = (rows < SINKS) | np.isin(rows, window) | (rows >= position)
        for layer in range(config.layers):
            products, values = self._seen[layer]
            shares = numpy_backend._softmax(np.where(visible, products, -np.inf))[..., window]
            if weighted:
                output = self._weights[f"blk.{layer}.attn_output.weight"].reshape(config.width, *shares.shape[:2], -1)
                projected = np.linalg.norm(np.einsum("wkgd,krd->kgrw", output, values[:, window]), axis=-1)
                shares = shares * projected[:, :, None] / np.linalg.norm(self._inputs[layer], axis=1)[:, None]
            found += list(shares.max(axis=(1, 2)))
        return np.array(found, np.float32)

    def norm(self, x, weight):
        normed = super().norm(x, weight)
        if weight == architecture.ATTENTION_NORM:
            self._inputs[self._layer] = normed
        return normed

    @property
    def _layer(self):
        return int(self._prefix.split(".")[1])

    def _attend(self, queries, keys, values, scale):
        count, kv_heads, size = len(queries), self._config.kv_heads, self._config.head_size
        keys, values = (part.reshape(-1, kv_heads, size).swapaxes(0, 1) for part in (keys, values))
        products = np.einsum("tkgd,krd->kgtr", queries.reshape(count, kv_heads, -1, size), keys) * scale
        products[..., np.arange(keys.shape[1]) > self._position + np.arange(count)[:, None]] = -np.inf
        for head, evicted in enumerate(self._evicted[self._layer]):
            products[head][..., np.flatnonzero(evicted)] = -np.inf
        self._seen[self._layer] = products, values
        return np.einsum("kgtr,krd->tkgd", numpy_backend._softmax(products), values).reshape(count, -1)
