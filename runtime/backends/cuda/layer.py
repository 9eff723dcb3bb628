"""A layer's operations, as launches of the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.cuda.experts import CardExperts
from edge_rag.runtime.backends.cuda.feeding import Bytes
from edge_rag.runtime.backends.cuda.fusion import Append
from edge_rag.runtime.backends.cuda.kernels import attention, products, rowwise, scoring
from edge_rag.runtime.backends.cuda.kernels.cache import LayerCache, rotate_and_append
from edge_rag.runtime.backends.cuda.scratch import Scratch
from edge_rag.runtime.backends.cuda.weights import Group, Weights
from edge_rag.runtime.graph import (
    AddExperts,
    Attend,
    Embedded,
    Floats,
    Gate,
    GatedLinear,
    HeadLinear,
    Host,
    Norm,
    Op,
    Rope,
    Scale,
    execute,
    layer_group,
)
from edge_rag.runtime.machine import multiply
from edge_rag.runtime.weights.pager import weight_in


@dataclass(frozen=True)
class Shared:
    """What the layers of one pass have in common."""

    tokens: range
    scratch: Scratch
    rotations: Mapping[Rope, Tensor]
    caches: Sequence[LayerCache]  # for each layer
    experts: CardExperts | None
    experts_on_cpu: bool = False  # those that are not on the card
    embedded: Tensor | None = None  # what `Embedded` reads


class CardLayer:
    """It has a method for each of the operations that `fused` gives, and is a `Site`."""

    def __init__(self, shared: Shared, index: int, weights: Group) -> None:
        self.index, self.tokens = index, shared.tokens
        self._shared, self._scratch, self._weights = shared, shared.scratch, weights
        self._workspace = shared.scratch.workspace
        self._absent_experts: Callable[[], None] | None = None
        shared.scratch.rewind()

    def launch(self, ops: Sequence[Op], x: Tensor) -> Callable[[], None] | None:
        """Experts that are not on the card need the host, so they cannot be part of a CUDA graph.

        It then returns what adds them, and ends the layer.
        """
        end = next((place + 1 for place, op in enumerate(ops) if isinstance(op, AddExperts)), len(ops))
        values: dict[int, Tensor] = {}
        execute(ops[:end], self, x, values)
        add_absent, go_back = self._absent_experts, self._scratch.bookmark()

        def finish() -> None:
            if add_absent:
                add_absent()
            go_back()  # a replay has handed out no arrays
            execute(ops[end:], self, x, dict(values))

        if add_absent:
            return finish
        finish()
        return None

    def norm(self, op: Norm, x: Tensor) -> Tensor:
        output = x if op.outputs == op.inputs else self._outputs(op, x)[0]
        rowwise.norm(x, self._weights.vector(op.weights[0]), output, op.epsilon)
        return output

    def linear(self, op: Op, x: Tensor) -> list[Tensor]:
        products.linear(
            x, list(map(self._weights.matrix, op.weights)), outputs := self._outputs(op, x), self._workspace
        )
        return outputs

    def add_linear(self, op: Op, x: Tensor, inputs: Tensor) -> Tensor:
        products.linear(inputs, [self._weights.matrix(op.weights[0])], [x], self._workspace, add=True)
        return x

    def gated_linear(self, op: GatedLinear, x: Tensor) -> Tensor:
        gate, up = map(self._weights.matrix, op.weights)
        products.gated_linear(x, gate, up, output := self._outputs(op, x)[0], self._workspace, op.activation)
        return output

    def gate(self, op: Gate, x: Tensor, gates: Tensor) -> Tensor:
        """The result takes the gates' place."""
        rowwise.merge(x, None, gates, op.activation)
        return gates

    def embedded(self, op: Embedded) -> Tensor:
        whole = self._shared.embedded
        assert whole is not None
        (output,) = self._outputs(op, whole)
        rowwise.merge(whole[:, op.first : op.first + output.shape[1]], None, output, "set")
        return output

    def head_linear(self, op: HeadLinear, x: Tensor) -> Tensor:
        output = self._outputs(op, x)[0]
        products.head_linear(x, self._weights.matrix(op.weights[0]), output, op.heads, self._workspace)
        return output

    def bias(self, op: Op, x: Tensor) -> Tensor:
        torch.add(x, self._weights.vector(op.weights[0]), out=x)
        return x

    def add(self, op: Op, x: Tensor, other: Tensor) -> Tensor:
        rowwise.add(x, other)
        return x

    def scale(self, op: Scale, x: Tensor) -> Tensor:
        torch.mul(x, op.factor, out=x)
        return x

    def append(self, op: Append, queries: Tensor, keys: Tensor | None = None, values: Tensor | None = None) -> Tensor:
        vectors: list[Any] = [tuple(map(self._weights.vector, names)) or None for names in (op.biases, op.norms)]
        turns, neighbours = (self._shared.rotations[op.rope], op.rope.neighbours) if op.rope else (None, True)
        rotate_and_append(queries, keys, values, turns, neighbours, self._cache, vectors[0], vectors[1], op.epsilon)
        return queries

    def attend(self, op: Attend, queries: Tensor, *others: Tensor) -> Tensor:
        self._queries, self._scale, latent = queries, op.scale, others[2] if others[2:] else None
        attention.attend(
            queries, self._cache, output := self._outputs(op, queries)[0], op.scale, self._workspace, latent
        )
        return output

    attend_mla = attend_shared = attend

    def add_experts(self, op: Op, x: Tensor, inputs: Tensor, router_logits: Tensor) -> Tensor:
        shared, bias = self._shared, self._weights.vector(op.weights[0]) if op.weights else None
        assert shared.experts
        self._absent_experts = shared.experts.add(self.index, x, inputs, router_logits, bias, shared.experts_on_cpu)
        return x

    def host(self, op: Host, *inputs: Tensor) -> list[Tensor]:
        return list(map(self._scratch.upload, op.function(self, *map(self._scratch.download, inputs))))

    def matrix(self, weight: str, rows: range) -> Floats:
        matrix = self._weights.matrix(weight)
        with self._scratch.borrowed():
            products.unpack(matrix, rows.start, values := self._scratch.array(len(rows), matrix.columns))
            return self._scratch.download(values)

    def score(self, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats) -> None:
        with self._scratch.borrowed():
            on_card, shares = self._scratch.upload(scores), self._scratch.upload(weights)
            rows = sinks, window_back, own_back
            scoring.score(self._queries, self._cache, self._scale, shares, *rows, on_card, self._workspace)
            scores[:] = self._scratch.download(on_card)

    @property
    def _cache(self) -> LayerCache:
        return self._shared.caches[self.index]

    def _outputs(self, op: Op, x: Tensor) -> list[Tensor]:
        return [self._scratch.array(len(x), value.width) for value in op.outputs]


class OffloadedLayer(CardLayer):
    """One whose matrices stay in the host's `memory`, where the CPU multiplies by them.

    Everything else still runs on the card, so the KV cache has one home, whoever serves the next pass.
    """

    def __init__(self, shared: Shared, index: int, weights: Weights, memory: Bytes, machine: _engine.Machine) -> None:
        self._name, self._memory, self._machine = layer_group(index), memory, machine
        self._layout, self._extent = weights.layout, weights.extents[self._name]
        # Only its vectors are asked of this group.
        super().__init__(shared, index, weights.group(self._name, lambda span: shared.scratch.upload(memory[span])))

    def linear(self, op: Op, x: Tensor) -> list[Tensor]:
        return self._on_cpu(_engine.Action.LINEAR, op, x)

    def add_linear(self, op: Op, x: Tensor, inputs: Tensor) -> Tensor:
        return self.add(op, x, *self.linear(op, inputs))

    def gated_linear(self, op: GatedLinear, x: Tensor) -> Tensor:
        return self._on_cpu(_engine.Action.GATED_LINEAR, op, x, _engine.Activation[op.activation.upper()])[0]

    def head_linear(self, op: HeadLinear, x: Tensor) -> Tensor:
        return self._on_cpu(_engine.Action.HEAD_LINEAR, op, x)[0]

    def _on_cpu(self, action: _engine.Action, op: Op, x: Tensor, setting: int = 0) -> list[Tensor]:
        matrices = [weight_in(self._memory, self._extent, self._layout[f"{self._name}.{each}"]) for each in op.weights]
        outputs = [np.empty((len(x), value.width), np.float32) for value in op.outputs]
        multiply(self._machine, action, matrices, self._scratch.download(x), *outputs, setting=setting)
        return list(map(self._scratch.upload, outputs))
