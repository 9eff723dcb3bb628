"""Records the architecture's operations, for the CPU kernels to replay."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Action
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.native.memory import allocate_rows
from edge_rag.runtime.native.pager import Pager

Rows = NDArray[np.float32]


class Recorder:
    """Nothing is computed here: each operation returns the buffer in which its result will appear.

    Weights are slots, so one record serves every layer, whatever the types of its tensors.
    """

    def __init__(self, config: ModelConfig, outputs: Mapping[str, int], rotations: Rows) -> None:
        self._config = config
        self._outputs = outputs  # of each matrix, by name
        self._rotations = rotations
        self._operations: list[_engine.Operation] = []
        self._slots: list[str] = []

    def step(self, weights: Pager, prefix: str, cache: _engine.KvCache | None = None) -> _engine.Step:
        """The record, with the weights whose names start with `prefix` in its slots."""
        return _engine.step(self._operations, [weights[prefix + name] for name in self._slots], cache)

    def norm(self, x: Rows, weight: str) -> Rows:
        return self._record(Action.NORM, [x, allocate_rows(*x.shape)], weight)[-1]

    def linear(self, x: Rows, *weights: str) -> list[Rows]:
        outputs = [allocate_rows(len(x), self._outputs[weight]) for weight in weights]
        return self._record(Action.LINEAR, [x, *outputs], *weights)[1:]

    def gated_linear(self, x: Rows, gate: str, up: str) -> Rows:
        return self._record(Action.GATED_LINEAR, [x, allocate_rows(len(x), self._outputs[gate])], gate, up)[-1]

    def bias(self, x: Rows, weight: str) -> Rows:
        return self._record(Action.BIAS, [x], weight)[0]

    def rope(self, x: Rows) -> Rows:
        action = Action.ROPE if self._config.rope_pairs_neighbours else Action.ROPE_HALVES
        return self._record(action, [x, self._rotations])[0]

    def attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        return self._record(Action.ATTEND, [queries, keys, values, allocate_rows(*queries.shape)])[-1]

    def add(self, x: Rows, other: Rows) -> Rows:
        return self._record(Action.ADD, [x, other])[0]

    def _record(self, action: Action, buffers: list[Rows], *weights: str) -> list[Rows]:
        slots = range(len(self._slots), len(self._slots) + len(weights))
        self._slots += weights
        self._operations.append(_engine.operation(action, buffers, list(slots), self._config.norm_epsilon))
        return buffers
