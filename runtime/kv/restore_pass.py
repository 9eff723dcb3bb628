"""RestoreKV's one pass: the adapter's tokens read the whole cache, with LoRA on, and leave their rows after it."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu._engine import Action
from edge_rag.runtime.kv.adapter import Adapter
from edge_rag.runtime.native import architecture
from edge_rag.runtime.native.cpu_backend import CpuBackend
from edge_rag.runtime.native.recorder import Recorder

Rows = NDArray[np.float32]


class _Adapted(Recorder):
    """Runs each operation of one layer at once, so that LoRA can be added between them. Eight tokens need no record."""

    def __init__(self, backend: CpuBackend, adapter: Adapter, layer: int, position: int) -> None:
        self._turns = architecture.rotations(backend.config, position + backend.cache.shift, len(adapter.embeddings))
        super().__init__(backend.config, backend.outputs, self._turns)
        self._backend = backend
        self._adapter = adapter
        self._layer = layer
        self._prefix = architecture.layer_prefix(layer)
        self._lengths = backend.cache.lengths(position)[layer]

    def linear(self, x: Rows, *weights: str) -> list[Rows]:
        outputs = super().linear(x, *weights)
        for weight, output in zip(weights, outputs, strict=True):
            if (change := self._adapter.change(self._prefix + weight, x)) is not None:
                output += change
        return outputs

    def gated_linear(self, x: Rows, gate: str, up: str) -> Rows:
        gates, ups = self.linear(x, gate, up)
        gated: Rows = gates * (1 + np.tanh(gates / 2)) / 2 * ups
        return gated

    def _record(self, action: Action, buffers: list[Rows], *weights: str, constant: float = 0.0) -> list[Rows]:
        super()._record(action, buffers, *weights, constant=constant)
        backend, count = self._backend, len(self._turns)
        step = self.step(backend.weights, self._prefix, backend.cache.layers[self._layer])
        backend.machine.run((step,), count, self._lengths, count)
        self.restart()
        return buffers

    def _output(self, rows: int, width: int, index: int = 0) -> Rows:
        return np.empty((rows, width), np.float32)


def append_restore_rows(backend: CpuBackend, adapter: Adapter, position: int) -> None:
    """Write a row for each restore token after those of the first `position` tokens, in every head."""
    backend.cache.reserve(position, len(adapter.embeddings))
    states = adapter.embeddings.copy()
    with closing(backend.weights.sweep()) as layers:
        for layer in layers:
            states = architecture.layer(_Adapted(backend, adapter, layer, position), backend.config, states)
