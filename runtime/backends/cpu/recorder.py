"""Records the architecture's operations, for the CPU kernels to replay."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Action
from edge_rag.runtime import architecture
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.weights.memory import allocate_rows
from edge_rag.runtime.weights.pager import Pager

Rows = NDArray[np.float32]


class Recorder:
    """Nothing is computed here: each operation returns the buffer in which its result will appear.

    Weights are slots, so one record serves every layer, whatever the types of its tensors. A dense and a sparse
    layer have a record each, and these share their buffers as far as they agree.
    """

    def __init__(self, config: ModelConfig, outputs: Mapping[str, int], rotations: Rows) -> None:
        self._config = config
        self._outputs = outputs  # of each matrix, by name
        self._rotations = rotations
        self._operations: list[_engine.Operation] = []
        self._slots: list[str] = []
        self._buffers: dict[tuple[int, ...], Rows] = {}
        self.routed: tuple[Rows, ...] = ()  # where a step leaves its experts' inputs and router's logits

    def restart(self) -> None:
        self._operations, self._slots = [], []

    def step(self, weights: Pager, prefix: str, cache: _engine.KvCache | None = None) -> _engine.Step:
        """The record, with the weights whose names start with `prefix` in its slots."""
        return _engine.step(self._operations, [weights[prefix + name] for name in self._slots], cache)

    def norm(self, x: Rows, weight: str) -> Rows:
        return self._record(Action.NORM, [x, self._output(*x.shape)], weight, constant=self._config.norm_epsilon)[-1]

    def latent_norm(self, x: Rows, weight: str) -> Rows:
        return self._record(Action.NORM, [x, self._output(*x.shape)], weight, constant=architecture.LATENT_EPSILON)[-1]

    def linear(self, x: Rows, *weights: str) -> list[Rows]:
        outputs = [self._output(len(x), self._outputs[weight], index) for index, weight in enumerate(weights)]
        return self._record(Action.LINEAR, [x, *outputs], *weights)[1:]

    def head_linear(self, x: Rows, weight: str) -> Rows:
        return self._record(Action.HEAD_LINEAR, [x, self._output(len(x), self._outputs[weight])], weight)[-1]

    def gated_linear(self, x: Rows, gate: str, up: str) -> Rows:
        return self._record(Action.GATED_LINEAR, [x, self._output(len(x), self._outputs[gate])], gate, up)[-1]

    def bias(self, x: Rows, weight: str) -> Rows:
        return self._record(Action.BIAS, [x], weight)[0]

    def rope(self, x: Rows) -> Rows:
        action = Action.ROPE if self._config.rope_pairs_neighbours else Action.ROPE_HALVES
        return self._record(action, [x, self._rotations])[0]

    def attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        return self._record(Action.ATTEND, [queries, keys, values, self._output(*queries.shape)])[-1]

    def attend_latent(self, queries: Rows, keys: Rows, latent_queries: Rows, latents: Rows) -> Rows:
        assert self._config.latent
        buffers = [queries, keys, latents, latent_queries, self._output(*latent_queries.shape)]
        return self._record(Action.ATTEND_LATENT, buffers, constant=self._config.latent.score_scale)[-1]

    def add(self, x: Rows, other: Rows) -> Rows:
        return self._record(Action.ADD, [x, other])[0]

    def add_experts(self, x: Rows, inputs: Rows, router_logits: Rows) -> Rows:
        """The step ends here, since its experts may have yet to be read. Whoever replays it adds them."""
        self.routed = inputs, router_logits
        return x

    def _output(self, rows: int, width: int, index: int = 0) -> Rows:
        key = (len(self._operations), index, rows, width)
        if key not in self._buffers:
            self._buffers[key] = allocate_rows(rows, width)
        return self._buffers[key]

    def _record(self, action: Action, buffers: list[Rows], *weights: str, constant: float = 0.0) -> list[Rows]:
        slots = range(len(self._slots), len(self._slots) + len(weights))
        self._slots += weights
        self._operations.append(_engine.operation(action, buffers, list(slots), constant))
        return buffers
