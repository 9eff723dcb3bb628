"""A layer whose matrices stay in the host's memory, where the CPU multiplies by them.

Everything else still runs on the card, so the KV cache has one home, whoever serves the next pass.
"""

import numpy as np
from torch import Tensor

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Action
from edge_rag.runtime.backends.cuda.feeding import Bytes
from edge_rag.runtime.backends.cuda.kernels.cache import LayerCache
from edge_rag.runtime.backends.cuda.layer import CardLayer, Pass
from edge_rag.runtime.backends.cuda.weights import Weights
from edge_rag.runtime.weights.layout import layer_group
from edge_rag.runtime.weights.pager import weight_in


class HostLayer(CardLayer):
    """`memory` starts with the layer's weights."""

    def __init__(
        self, run: Pass, index: int, cache: LayerCache, weights: Weights, memory: Bytes, machine: _engine.Machine
    ) -> None:
        self._name, self._memory, self._machine = layer_group(index), memory, machine
        self._layout, self._extent = weights.layout, weights.extents[self._name]
        # Only its vectors are asked of this.
        vectors = weights.group(self._name, lambda span: run.scratch.upload(memory[span]))
        super().__init__(run, index, cache, vectors)

    def linear(self, x: Tensor, *weights: str) -> list[Tensor]:
        return self._on_cpu(Action.LINEAR, x, weights, len(weights))

    def gated_linear(self, x: Tensor, gate: str, up: str) -> Tensor:
        return self._on_cpu(Action.GATED_LINEAR, x, (gate, up), 1)[0]

    def head_linear(self, x: Tensor, weight: str) -> Tensor:
        return self._on_cpu(Action.HEAD_LINEAR, x, (weight,), 1)[0]

    def _on_cpu(self, action: Action, x: Tensor, weights: tuple[str, ...], results: int) -> list[Tensor]:
        tensors = [self._layout[f"{self._name}.{weight}"] for weight in weights]
        outputs = [np.empty((len(x), tensor.shape[0]), np.float32) for tensor in tensors[:results]]
        product = _engine.operation(action, [self.download(x), *outputs], range(len(weights)))
        step = _engine.step([product], [weight_in(self._memory, self._extent, tensor) for tensor in tensors])
        self._machine.run((step,), len(x), np.empty(0, np.int32), len(x))
        return [self.upload(output) for output in outputs]
