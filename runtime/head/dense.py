"""The output head on the CPU: from a token's final state to its logits."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.weights.memory import allocate_rows

HEAD_BATCH = 32  # tokens whose logits are computed at once


class Head(Protocol):
    def logits(self, states: NDArray[np.float32], output: NDArray[np.float32]) -> None:
        """Up to HEAD_BATCH states, after the final norm. A row's result does not depend on the other rows."""


class Product:
    """One packed matrix, with buffers for up to HEAD_BATCH inputs."""

    def __init__(self, weight: _engine.Weight, rows: int, columns: int, machine: _engine.Machine) -> None:
        self._machine = machine
        self._input, self._output = allocate_rows(HEAD_BATCH, columns), allocate_rows(HEAD_BATCH, rows)
        product = _engine.operation(_engine.Action.LINEAR, [self._input, self._output], [0])
        self._steps = (_engine.step([product], [weight]),)

    def of(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """The next call overwrites the result."""
        self._input[: len(inputs)] = inputs
        self._machine.run(self._steps, len(inputs), np.empty(0, np.int32), len(inputs))
        return self._output[: len(inputs)]


class DenseHead:
    def __init__(self, weight: _engine.Weight, vocabulary: int, width: int, machine: _engine.Machine) -> None:
        self._product = Product(weight, vocabulary, width, machine)

    def logits(self, states: NDArray[np.float32], output: NDArray[np.float32]) -> None:
        output[:] = self._product.of(states)
