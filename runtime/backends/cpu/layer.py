"""One layer on the CPU kernels, an operation at a time. A few tokens need no record."""

import numpy as np

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Action
from edge_rag.runtime import architecture
from edge_rag.runtime.backends.cpu.experts import Experts
from edge_rag.runtime.backends.cpu.kv_cache import CpuKvCache
from edge_rag.runtime.backends.cpu.recorder import Recorder, Rows
from edge_rag.runtime.weights.pager import Pager


class CpuLayer(Recorder):
    """See `Layer`."""

    def __init__(
        self,
        index: int,
        position: int,
        rotations: Rows,
        outputs: dict[str, int],
        weights: Pager,
        cache: CpuKvCache,
        machine: _engine.Machine,
        experts: Experts | None,
    ) -> None:
        super().__init__(cache.config, outputs, rotations)
        self._index, self._prefix = index, architecture.layer_prefix(index)
        self._weights, self._machine, self._experts = weights, machine, experts
        self._cache, self._lengths = cache.layers[index], cache.lengths(position)[index]

    def upload(self, rows: Rows) -> Rows:
        return rows.copy()

    def download(self, x: Rows) -> Rows:
        return x

    def matrix(self, weight: str, rows: range) -> Rows:
        values = np.empty((len(rows), self._weights.layout[self._prefix + weight].shape[1]), np.float32)
        self._machine.read_rows(self._weights[self._prefix + weight], rows, values)
        return values

    def score(self, queries: Rows, weights: Rows, sinks: int, window_back: int, own_back: int, scores: Rows) -> None:
        self._machine.score(self._cache, self._lengths, queries, weights, sinks, window_back, own_back, scores)

    def add_experts(self, x: Rows, inputs: Rows, router_logits: Rows) -> Rows:
        assert self._experts
        self._experts.add(self._index, x, inputs, router_logits, lambda: None)
        return x

    def _record(self, action: Action, buffers: list[Rows], *weights: str, constant: float = 0.0) -> list[Rows]:
        super()._record(action, buffers, *weights, constant=constant)
        count = len(self._rotations)
        self._machine.run((self.step(self._weights, self._prefix, self._cache),), count, self._lengths, count)
        self.restart()
        return buffers

    def _output(self, rows: int, width: int, index: int = 0) -> Rows:
        return np.empty((rows, width), np.float32)
