"""The output head: from a token's final state to its logits."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.native.memory import allocate_rows

HEAD_BATCH = 32  # tokens whose logits are computed at once


class Head(Protocol):
    def logits(self, states: NDArray[np.float32], output: NDArray[np.float32]) -> None:
        """Up to HEAD_BATCH states, after the final norm. A row's result does not depend on the other rows."""

    def close(self) -> None: ...


class DenseHead:
    def __init__(self, config: ModelConfig, weight: _engine.Weight, machine: _engine.Machine) -> None:
        self._machine = machine
        self._input = allocate_rows(HEAD_BATCH, config.width)
        self._output = allocate_rows(HEAD_BATCH, config.vocabulary)
        product = _engine.operation(_engine.Action.LINEAR, [self._input, self._output], [0])
        self._steps = (_engine.step([product], [weight]),)

    def logits(self, states: NDArray[np.float32], output: NDArray[np.float32]) -> None:
        self._input[: len(states)] = states
        self._machine.run(self._steps, len(states), np.empty(0, np.int32), len(states))
        output[:] = self._output[: len(states)]

    def close(self) -> None:
        pass
