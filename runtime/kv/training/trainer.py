"""Self-distillation: the answers of a cache with evicted rows are drawn towards those of the full one."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch

from edge_rag.runtime.files import atomic_write
from edge_rag.runtime.graph import layer_group
from edge_rag.runtime.kv import adapter
from edge_rag.runtime.kv.scoring import best_rows
from edge_rag.runtime.kv.training import warm_start
from edge_rag.runtime.kv.training.examples import SCORERS, Example
from edge_rag.runtime.kv.training.student import Learned, Student
from edge_rag.runtime.kv.training.warm_start import RESTORE_TOKENS

ALPHA = 8
ADAPTED = ("attn_q.weight", "attn_k.weight", "attn_v.weight")
# The root mean square of the first embeddings. Being large, they keep the tokens apart through all the layers.
EMBEDDING_SIZE = 100.0
QUESTIONS_IN_STEP = 3
LEAST_KEPT, MOST_KEPT = 0.04, 0.25
RATES = {"embeddings": 1e-2, "A": 3e-6, "B": 2e-3}
CHECKPOINT_STEPS = 25
CHECKED_SHARES = (0.05, 0.1, 0.2, 0.4)
_NOTES_FOR_HEAD = 6144
_EVICTIONS = 4  # of each context, for the warm start
_SOLVED_CONTEXTS = 12


class Trainer:
    """A step depends only on the seed and its number, so a resumed run ends where an unbroken one would."""

    def __init__(self, student: Student, seed: int) -> None:
        self._student, self._seed = student, seed
        self.done = 0
        self.losses: list[float] = []
        graph, layout = student.graph, student.backend.weights.layout

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, device=student.device, requires_grad=True)

        names = [f"{layer_group(layer)}.{each}" for layer in range(len(graph.layers)) for each in ADAPTED]
        rank = RESTORE_TOKENS
        pairs = {name: (zeros(rank, layout[name].shape[1]), zeros(layout[name].shape[0], rank)) for name in names}
        embeddings = EMBEDDING_SIZE * np.random.default_rng(seed).standard_normal((rank, graph.width), np.float32)
        self.learned = Learned(student.tensor(embeddings).requires_grad_(), pairs, ALPHA / rank)
        groups = [[self.learned.embeddings], *map(list, zip(*pairs.values(), strict=True))]
        self._parameters = [each for group in groups for each in group]
        self._optimizer = torch.optim.Adam([{"params": group} for group in groups], betas=(0.9, 0.98), fused=True)

    def start(self, examples: Sequence[Path], checkpoint: Path, progress: Callable[[int, int], None]) -> None:
        """From the checkpoint if there is one, or else with a warm start."""
        if checkpoint.exists():
            return self._load(checkpoint)
        rng, generator = np.random.default_rng(self._seed), torch.Generator().manual_seed(self._seed)
        notes, total = [], 2 * warm_start.FIT_STEPS
        for number, path in enumerate(examples):
            progress(number * warm_start.FIT_STEPS // len(examples), total)
            example = Example.read(path)
            questions = [example.questions[index] for index in rng.permutation(len(example.questions))[:6]]
            evictions = [_random_eviction(example, rng) for _ in range(_EVICTIONS)]
            samples = -(-_NOTES_FOR_HEAD // (_EVICTIONS * len(examples)))
            observing = warm_start.Observing(self._student, example, questions, evictions, samples, generator)
            with torch.no_grad():
                observing.run()
            notes.append(torch.cat(observing.notes))
        rows = warm_start.fit_rows(
            self._student, torch.cat(notes, 1), generator, lambda step: progress(total // 2 + step, total)
        )
        warm_start.solve_lora(self._student, self.learned, list(map(Example.read, examples[:_SOLVED_CONTEXTS])), *rows)
        self._save(checkpoint)
        return progress(total, total)

    def train(
        self, examples: Sequence[Path], steps: int, checkpoint: Path, progress: Callable[[int, int], None]
    ) -> None:
        while self.done < steps:
            progress(self.done, steps)
            self._step(examples, steps)
            if self.done % CHECKPOINT_STEPS == 0 or self.done == steps:
                self._save(checkpoint)
        progress(steps, steps)

    @torch.no_grad()
    def check(self, examples: Sequence[Path], progress: Callable[[int, int], None]) -> dict[float, tuple[float, float]]:
        """For each of CHECKED_SHARES, the divergence without the adapter and with it."""
        found = np.zeros((len(CHECKED_SHARES), 2))
        for number, path in enumerate(examples):
            progress(number, len(examples))
            example = Example.read(path)
            questions = example.questions[:: -(-len(example.questions) // 6)]
            for row, share in enumerate(CHECKED_SHARES):
                for column, learned in enumerate((None, self.learned)):
                    kept = _kept(example, number % len(SCORERS), share, RESTORE_TOKENS * column)
                    found[row, column] += self._student.divergence(example, kept, questions, learned).item()
        progress(len(examples), len(examples))
        return dict(zip(CHECKED_SHARES, map(tuple, (found / len(examples)).tolist()), strict=True))

    def export(self, folder: Path, notes: Mapping[str, object]) -> None:
        def plain(tensor: torch.Tensor) -> np.typing.NDArray[np.float32]:
            return tensor.detach().cpu().numpy()

        pairs = {name: (plain(down), plain(up)) for name, (down, up) in self.learned.pairs.items()}
        adapter.save(folder, plain(self.learned.embeddings), pairs, ALPHA, notes)

    def _step(self, examples: Sequence[Path], steps: int) -> None:
        # Each example comes once in a round, and each of its questions once before any comes again.
        round_, place = divmod(self.done, len(examples))
        number = np.random.default_rng([self._seed, 0, round_]).permutation(len(examples))[place]
        example = Example.read(examples[number])
        epoch, turn = divmod(round_, -(-len(example.questions) // QUESTIONS_IN_STEP))
        order = np.random.default_rng([self._seed, 1, number, epoch]).permutation(len(example.questions))
        questions = [example.questions[index] for index in order[turn * QUESTIONS_IN_STEP :][:QUESTIONS_IN_STEP]]
        kept = _random_eviction(example, np.random.default_rng([self._seed, 2, self.done]))

        loss = self._student.divergence(example, kept, questions, self.learned)
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        if math.isfinite(torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)):
            warmth = min((self.done + 1) / (0.05 * steps), (steps - self.done) / (0.7 * steps), 1)
            for group, rate in zip(self._optimizer.param_groups, RATES.values(), strict=True):
                group["lr"] = rate * warmth
            self._optimizer.step()
        self.losses.append(loss.item())
        self.done += 1

    def _save(self, path: Path) -> None:
        state = {"losses": self.losses, "parameters": self._parameters, "optimizer": self._optimizer.state_dict()}
        with atomic_write(path) as file:
            torch.save(state, file)

    @torch.no_grad()
    def _load(self, path: Path) -> None:
        state = torch.load(path, self._student.device, weights_only=True)
        for parameter, saved in zip(self._parameters, state["parameters"], strict=True):
            parameter.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])
        self.losses, self.done = state["losses"], len(state["losses"])


def _random_eviction(example: Example, rng: np.random.Generator) -> warm_start.Kept:
    share = LEAST_KEPT * (MOST_KEPT / LEAST_KEPT) ** rng.random()
    return _kept(example, int(rng.integers(len(SCORERS))), share, RESTORE_TOKENS)


def _kept(example: Example, scorer: int, share: float, restoring: int) -> list[np.typing.NDArray[np.int32]]:
    heads, tokens = example.scores[scorer].shape
    return best_rows(list(example.scores[scorer]), heads * (round(share * tokens) - restoring))


def most_kept(found: Mapping[float, tuple[float, float]]) -> float:
    """From `Trainer.check`'s figures: the largest share at which the adapter clearly helps, unless it harms below."""
    harmless = takewhile(lambda share: found[share][1] < 1.1 * found[share][0], sorted(found))
    return max((share for share in harmless if found[share][1] < 0.9 * found[share][0]), default=0.0)
