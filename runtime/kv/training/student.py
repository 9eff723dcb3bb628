"""The frozen model in torch, over only the tokens that a gradient passes through.

Those are the restore tokens, which read the full cache, and some questions with their answers, which read the kept
rows and the restore tokens' own. A layer takes them all at once. The weights are the engine's, quantization and all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.cpu.backend import CpuBackend
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.graph import EMBEDDING, Attend, Norm, Op, Rope, Scale, execute, layer_group
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.training.examples import Example, Question
from edge_rag.runtime.machine import multiply
from edge_rag.runtime.tensors import unpacked

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Learned:
    embeddings: Tensor
    pairs: dict[str, tuple[Tensor, Tensor]]  # LoRA's A and B, under the names of the model's matrices
    scale: float


class _KernelProduct(torch.autograd.Function):
    """On a CPU the engine's integer kernels are twice as fast as floats, and need a fraction of the memory."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Product, backward: Product) -> Tensor:
        context.transposed = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed(gradient), None, None


def _on_kernels(machine: _engine.Machine, matrix: _engine.Weight, outputs: int) -> Product:
    def product(x: Tensor) -> Tensor:
        result = np.empty((len(x), outputs), np.float32)
        multiply(machine, _engine.Action.LINEAR, [matrix], x.detach().contiguous().numpy(), result)
        return torch.from_numpy(result)

    return product


class Student:
    def __init__(self, checkpoint: Checkpoint, backend: CpuBackend, device: str, on_kernels: bool) -> None:
        self.backend, self.graph = backend, backend.graph
        self.device = device
        self.vectors: dict[str, Tensor] = {}
        self.products: dict[str, Product] = {}
        for name, tensor in backend.weights.layout.items():
            if len(tensor.shape) == 1:
                self.vectors[name] = self.tensor(checkpoint.tensors[name].floats()[0])
            elif name != EMBEDDING or name == backend.graph.head_weight:
                self.products[name] = self._product(name, tensor.shape[0], tensor.shape[1], on_kernels)

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def divergence(
        self,
        example: Example,
        kept: Sequence[NDArray[np.int32]],
        questions: Sequence[Question],
        learned: Learned | None,
    ) -> Tensor:
        """The mean KL divergence from the teacher's answers, when each head holds only its `kept` rows."""
        likeliest = self.tensor(np.concatenate([question.likeliest for question in questions]))
        teacher = self.tensor(np.concatenate([question.log_probabilities for question in questions]))
        student = self.logits(example, kept, questions, learned).log_softmax(-1).gather(1, likeliest)
        teacher, student = (
            torch.cat([each, (1 - each.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)
            for each in (teacher, student)
        )
        return (teacher.exp() * (teacher - student)).sum(1).mean()

    def logits(
        self,
        example: Example,
        kept: Sequence[NDArray[np.int32]],
        questions: Sequence[Question],
        learned: Learned | None,
    ) -> Tensor:
        """At each position where the teacher's are known."""
        ops = Pass(self, example, kept, questions, learned)
        x, ends = ops.run(), ops.restoring + np.cumsum([len(question.tokens) for question in questions])
        answers = torch.cat([x[end - len(each.likeliest) : end] for end, each in zip(ends, questions, strict=True)])
        ops.prefix = ""
        return self.products[self.graph.head_weight](execute(self.graph.final.ops, ops, answers))

    def turns(self, layer: int, start: int, count: int, scaled: bool = True) -> Tensor:
        """As `Rope.rotations`, and none at all for a layer without RoPE."""
        rope = self.graph.layers[layer].attention.rope or Rope((0.0,) * (self.graph.kv.key_size // 2), 1.0, False)
        return self.tensor((rope if scaled else replace(rope, magnitude=1)).rotations(start, count))

    def rotated(self, heads: Tensor, turns: Tensor) -> Tensor:
        """The last dimension of `turns` is as `Rope.rotations` has it, and the others broadcast."""
        neighbours, (cosines, sines) = any(rope.neighbours for rope in self.graph.ropes), turns.chunk(2, -1)
        first, second = (heads[..., 0::2], heads[..., 1::2]) if neighbours else heads.chunk(2, -1)
        turned = [first * cosines - second * sines, second * cosines + first * sines]
        return torch.stack(turned, -1 if neighbours else -2).flatten(-2)

    def output_order(self, name: str) -> Tensor:
        return self.tensor(adapter.output_order(self.graph, name, self.backend.weights.layout[name].shape[0]))

    def _product(self, name: str, outputs: int, inputs: int, on_kernels: bool) -> Product:
        machine, matrix = self.backend.machine, self.backend.weights[name]
        values = unpacked(machine, matrix, range(outputs), inputs)
        if not on_kernels:
            weight = self.tensor(values)
            return lambda x: functional.linear(x, weight)
        # Rounding the transpose again adds a few per cent of noise to gradients, which a batch's own far exceeds.
        kind = "F32" if outputs % 32 else "Q5_0"
        packed = np.empty(_engine.packed_bytes(kind, inputs, outputs), np.uint8)
        machine.pack("F32", kind, outputs, np.ascontiguousarray(values.T).view(np.uint8), packed)
        forward = _on_kernels(machine, matrix, outputs)
        backward = _on_kernels(machine, _engine.matrix(kind, inputs, outputs, packed), inputs)
        return lambda x: _KernelProduct.apply(x, forward, backward)  # type: ignore[no-untyped-call]


class Pass:
    """A dense graph's operations. The first `restoring` rows are the restore tokens."""

    def __init__(
        self,
        student: Student,
        example: Example,
        kept: Sequence[NDArray[np.int32]],
        questions: Sequence[Question],
        learned: Learned | None,
    ) -> None:
        self.student, self.kv, self.layer, self.prefix = student, student.graph.kv, 0, ""
        self.rows = student.tensor(example.rows)
        self.restoring = len(learned.embeddings) if learned else 0
        self._kept, self._questions, self._learned = kept, questions, learned

        start, counts = example.rows.shape[2], [self.restoring, *(len(question.tokens) for question in questions)]
        self._spans = [(start + self.restoring * (number > 0), count) for number, count in enumerate(counts)]
        owner = np.repeat(range(len(counts)), counts)
        self.unseen = student.tensor(_bias(np.tril((owner[:, None] == owner) | (owner == 0))))

    @property
    def heads(self) -> slice:
        """The layer's, among those of all layers."""
        return slice(self.layer * self.kv.heads, (self.layer + 1) * self.kv.heads)

    def run(self) -> Tensor:
        tokens = np.concatenate([question.tokens for question in self._questions]).tolist()
        x = self.student.tensor(self.student.backend.embed(tokens))
        if self._learned:
            x = torch.cat([self._learned.embeddings * self.student.graph.embedding_scale, x])
        for layer in range(len(self.student.graph.layers)):
            x = self.through(layer, x)
        return x

    def through(self, layer: int, x: Tensor, stop: int | None = None) -> Tensor:
        """The result of a layer's operations, or of the first few."""
        self.layer, self.prefix = layer, f"{layer_group(layer)}."
        return execute(self.student.graph.layers[layer].ops[:stop], self, x)

    def norm(self, op: Norm, x: Tensor) -> Tensor:
        weight = self.student.vectors[self.prefix + op.weights[0]]
        return functional.rms_norm(x.view(len(x), -1, len(weight)), [len(weight)], weight, op.epsilon).view_as(x)

    def linear(self, op: Op, x: Tensor) -> list[Tensor]:
        return [self._adapted(self.prefix + weight, x) for weight in op.weights]

    def gated_linear(self, op: Op, x: Tensor) -> Tensor:
        gates, ups = self.linear(op, x)
        return functional.silu(gates) * ups

    def bias(self, op: Op, x: Tensor) -> Tensor:
        return x + self.student.vectors[self.prefix + op.weights[0]]

    def add(self, op: Op, x: Tensor, other: Tensor) -> Tensor:
        return x + other

    def scale(self, op: Scale, x: Tensor) -> Tensor:
        return x * op.factor

    def attend(self, op: Attend, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        turns = torch.cat([self.student.turns(self.layer, *span) for span in self._spans])[:, None]
        queries, keys = (
            self.student.rotated(x.view(len(x), -1, self.kv.key_size), turns).view_as(x) for x in (queries, keys)
        )
        return self.read(queries * op.scale, keys, values)

    def read(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attention, for queries that are rotated and scaled."""
        rows, split, results = self.rows[self.heads], self.restoring, []
        grouped, own = self.by_head(queries, keys, values)
        restorers, askers = grouped.split_with_sizes([split, len(queries) - split], 2)
        if split:
            results.append(_read(restorers, rows.float(), 0, own[:, :, :split], self.unseen[:split, :split]))
        if self._questions:  # heads are padded to the layer's longest
            counts = np.array([len(some) for some in self._kept[self.heads]])
            real = np.arange(counts.max()) < counts[:, None]
            chosen = np.zeros(real.shape, np.intp)
            chosen[real] = np.concatenate(self._kept[self.heads])
            remaining = rows[self.student.tensor(np.arange(len(rows))[:, None]), :, self.student.tensor(chosen)]
            padding = self.student.tensor(_bias(real))[:, None]
            results.append(_read(askers, remaining.transpose(1, 2).float(), padding, own, self.unseen[split:]))
        return torch.cat(results, 2).permute(2, 0, 1, 3).reshape(queries.shape)

    def by_head(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """[KV head, member of its group, token, dimension], and [KV head, keys or values, token, dimension]."""
        heads, size = self.kv.heads, self.kv.key_size
        grouped = queries.view(len(queries), heads, -1, size).permute(1, 2, 0, 3)
        return grouped, torch.stack([keys, values]).view(2, len(keys), heads, size).permute(2, 0, 1, 3)

    def _adapted(self, name: str, x: Tensor) -> Tensor:
        result = self.student.products[name](x)
        if not self._learned or name not in self._learned.pairs:
            return result
        down, up = self._learned.pairs[name]
        low = functional.pad(self._learned.scale * (x[: self.restoring] @ down.T), (0, 0, 0, len(x) - self.restoring))
        return torch.addmm(result, low, up[self.student.output_order(name)].T)


def _bias(visible: NDArray[np.bool_]) -> NDArray[np.float32]:
    return np.where(visible, 0, -1e30).astype(np.float32)


def _read(queries: Tensor, cached: Tensor, cached_bias: Tensor | int, own: Tensor, own_bias: Tensor) -> Tensor:
    """Attention over cached rows and the pass's own, multiplied apart since only the latter need gradients."""
    heads, group, count, size = queries.shape
    flat = queries.reshape(heads, group * count, size)
    far = flat @ cached[:, 0].transpose(1, 2) + cached_bias
    near = flat @ own[:, 0].transpose(1, 2) + own_bias.repeat(group, 1)
    far, near = torch.cat([far, near], 2).softmax(2).split_with_sizes([far.shape[2], near.shape[2]], 2)
    return torch.baddbmm(far @ cached[:, 1], near, own[:, 1]).view(queries.shape)
