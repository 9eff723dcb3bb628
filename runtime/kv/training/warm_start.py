"""A first adapter, found in seconds, from which distillation goes on.

Eviction takes a share of each head's attention away, and with it the mean of the values that got it. Here each head
is fitted, alone, with the rows that best give that back to the teacher's queries. LoRA is then solved, layer by
layer, to make the restore tokens leave those rows. From LoRA's usual start, a CPU needs hours to get as far.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from edge_rag.runtime.graph import Norm, layer_group
from edge_rag.runtime.kv.training.examples import Example, Question
from edge_rag.runtime.kv.training.student import Learned, Pass, Student

Kept = Sequence[np.typing.NDArray[np.int32]]

RESTORE_TOKENS = 8  # and LoRA's rank
FIT_STEPS = 500
_BATCH = 128
_RATE = 0.05
_RIDGE = 1e-3


class Observing(Pass):
    """Runs questions on the full cache, and notes for a sample of queries what each way of evicting would change."""

    def __init__(
        self,
        student: Student,
        example: Example,
        questions: Sequence[Question],
        evictions: Sequence[Kept],
        samples: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__(student, example, (), questions, None)
        self._evictions, self._samples, self._generator = evictions, samples, generator
        # For each layer: [head, sample, the query + its output after eviction + before + the log of the kept weights].
        self.notes: list[Tensor] = []

    def read(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        grouped, own = self.by_head(queries, keys, values)
        rows = torch.cat([self.rows[self.heads].float(), own], 2)
        flat = grouped.flatten(1, 2)
        products = flat @ rows[:, 0].transpose(1, 2)
        products[:, :, -len(keys) :] += self.unseen.repeat(grouped.shape[1], 1)
        outputs: Tensor = products.softmax(2) @ rows[:, 1]

        # Queries are noted as if the context ended at position 0, and the restore tokens came before the question.
        notes, turn = [], self.student.turns(self.layer, RESTORE_TOKENS - self.rows.shape[2], 1, scaled=False)
        for kept in self._evictions:
            bias = np.full((len(rows), 1, rows.shape[2]), -1e30, np.float32)
            bias[:, :, -len(keys) :] = 0
            for head, some in enumerate(kept[self.heads]):
                bias[head, 0, some] = 0
            sample = torch.randperm(flat.shape[1], generator=self._generator)[: self._samples].to(flat.device)
            left = products[:, sample] + self.student.tensor(bias)
            query = self.student.rotated(flat[:, sample], turn)
            notes.append(
                torch.cat([query, left.softmax(2) @ rows[:, 1], outputs[:, sample], left.logsumexp(2, True)], 2)
            )
        self.notes.append(torch.cat(notes, 1))
        return outputs.view_as(grouped).permute(2, 0, 1, 3).reshape(queries.shape)


def fit_rows(
    student: Student, notes: Tensor, generator: torch.Generator, progress: Callable[[int], None]
) -> tuple[Tensor, Tensor]:
    """For each head, the restore tokens' keys, as they are before their norm and rotation, and their values."""
    graph, count, size = student.graph, RESTORE_TOKENS, student.graph.kv.key_size
    layers = range(len(graph.layers))

    def for_heads(of_layers: list[Tensor]) -> Tensor:
        return torch.stack(of_layers).repeat_interleave(graph.kv.heads, 0)

    turns = for_heads([student.turns(layer, 0, count) for layer in layers])
    queries, evicted, full, sums = notes.split_with_sizes([size, size, size, 1], 2)
    first = graph.layers[0]
    if norm := next(
        (op for op in first.ops if isinstance(op, Norm) and op.outputs[0] == first.attention.inputs[1]), None
    ):
        key_norms = for_heads([student.vectors[f"{layer_group(layer)}.{norm.weights[0]}"] for layer in layers])[:, None]

    # The keys start along the mean query, with a third as much attention as the kept rows get.
    mean = queries.mean(1, keepdim=True)
    keys = mean / (mean.square().sum(2, keepdim=True) + 1e-6) * (sums.mean(1, keepdim=True) - np.log(3 * count))
    keys = keys + 0.1 * torch.randn(len(notes), count, size, generator=generator).to(notes.device)
    keys = student.rotated(keys, turns * student.tensor(np.repeat(np.array([1, -1], np.float32), size // 2)))
    keys = keys.requires_grad_()
    unit = 2 * full.std((1, 2), keepdim=True) + 1e-6  # so that one rate suits the values of every head
    values = ((4 * full - 3 * evicted).mean(1, keepdim=True) / unit).repeat(1, count, 1).requires_grad_()
    optimizer = torch.optim.Adam([keys, values], betas=(0.9, 0.98), eps=1e-12)
    for step in range(FIT_STEPS):
        progress(step)
        batch = notes[:, torch.randint(notes.shape[1], (_BATCH,), generator=generator).to(notes.device)]
        queries, evicted, full, sums = batch.split_with_sizes([size, size, size, 1], 2)
        normed = key_norms * torch.rms_norm(keys, [size], eps=norm.epsilon) if norm else keys
        weights = torch.cat([sums, queries @ student.rotated(normed, turns).transpose(1, 2)], 2).softmax(2)
        mended = weights[..., :1] * evicted + weights[..., 1:] @ (values * unit)
        optimizer.zero_grad()
        ((mended - full) / unit).square().sum().backward()  # type: ignore[no-untyped-call]
        optimizer.param_groups[0]["lr"] = _RATE * min(2 * (1 - step / FIT_STEPS), 1)
        optimizer.step()
    return keys.detach(), (values * unit).detach()


@torch.no_grad()
def solve_lora(student: Student, learned: Learned, examples: Sequence[Example], keys: Tensor, values: Tensor) -> None:
    """A comes to tell the restore tokens apart in any context, and B holds what each lacks of its rows."""
    count = len(learned.embeddings)
    passes = [Pass(student, example, (), (), learned) for example in examples]
    states = [learned.embeddings * student.graph.embedding_scale] * len(passes)
    which = torch.eye(count, dtype=torch.float64, device=student.device).repeat(len(passes), 1)
    for layer in range(len(student.graph.layers)):
        inputs = torch.cat([ops.through(layer, x, stop=1) for ops, x in zip(passes, states, strict=True)])
        products = inputs.double() @ inputs.double().T
        products.diagonal().add_(_RIDGE * len(passes) * products.diagonal().mean())
        down = (torch.linalg.solve(products, which).T @ inputs.double()).float()
        told = (inputs @ down.T).view(len(passes), count, count).mean(0) * learned.scale

        prefix = f"{layer_group(layer)}."
        learned.pairs[prefix + "attn_q.weight"][0].copy_(down)
        for matrix, rows in (("attn_k", keys), ("attn_v", values)):
            name = f"{prefix}{matrix}.weight"
            plain = student.products[name](inputs).view(len(passes), count, -1).mean(0)
            wanted = rows[passes[0].heads].transpose(0, 1).flatten(1) - student.vectors.get(f"{prefix}{matrix}.bias", 0)
            learned.pairs[name][0].copy_(down)
            learned.pairs[name][1][student.output_order(name)] = (torch.linalg.pinv(told) @ (wanted - plain)).T
        states = [ops.through(layer, x) for ops, x in zip(passes, states, strict=True)]
