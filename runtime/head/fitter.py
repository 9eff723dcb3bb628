"""Fits a model's compressed head, checks it and stores it, within the memory that the model may use.

It runs before the model is loaded, and lets go of the layers before the fit, so each stage has all of that memory.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends import cpu
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.head import calibration, check, fit, gathering
from edge_rag.runtime.head.arc_head import ArcHead, exact_rows
from edge_rag.runtime.head.calibration import SHORT_TOKENS, THOROUGH_TOKENS, Passage
from edge_rag.runtime.head.factors import resident_bytes
from edge_rag.runtime.head.store import HeadFile, Record
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.memory import release_freed
from edge_rag.runtime.options import Options
from edge_rag.runtime.progress import counter
from edge_rag.runtime.sizes import format_size
from edge_rag.runtime.text import load_tokenizer

MOST_THREADS = 8  # beyond these, NumPy's small calls wait for the interpreter's lock
PATIENCE_S = 60  # the longest fit that starts unasked
# As measured on one AVX2 core, for each weight: what is not a product, and then each multiply-add.
_WEIGHT_S, _MULTIPLY_S = 85e-9, 50e-12
_PASSAGE_TOKENS = 512
_CHECK_TOKENS = 512  # at most

States = NDArray[np.float32]


@dataclass(frozen=True)
class Fitter:
    name: str
    checkpoint: Checkpoint
    file: HeadFile
    options: Options
    threads: int
    room: int  # bytes that the language model may use

    def obstacle(self) -> str | None:
        """Why no fit should start unasked, if there is a reason."""
        vocabulary, width = self._shape
        if not (threads := self._threads_for(gathering.ENOUGH)):
            return f"Fitting a compressed head needs {self._shortfall(gathering.ENOUGH)} more memory than is allowed."
        if vocabulary * width * (_WEIGHT_S + width / 2 * _MULTIPLY_S) / threads > PATIENCE_S:
            return "Fitting a compressed head would hold up an answer. `edge-rag models prepare` does it."
        folder = next(folder for folder in self.file.path.parents if folder.exists())
        if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < 2 * resident_bytes(*self._shape):
            return f"There is no room in {folder} for a compressed head, or it cannot be written to."
        return None

    def has_room(self, states: int) -> bool:
        return self._threads_for(states) > 0

    def from_gathered(self, states: States) -> Record:
        return self._finish(states[: -gathering.HELD_OUT], states[-gathering.HELD_OUT :], "earlier prompts")

    def short(self) -> Record:
        return self._from_text(SHORT_TOKENS)

    def thorough(self, texts: Iterable[str] | None = None) -> Record:
        """On as much as the memory allows of the built-in text, and before it of `texts`."""
        counts = range(THOROUGH_TOKENS, SHORT_TOKENS, -SHORT_TOKENS)
        return self._from_text(next((n for n in counts if self.has_room(n + _CHECK_TOKENS)), SHORT_TOKENS), texts)

    def _from_text(self, tokens: int, texts: Iterable[str] | None = None) -> Record:
        if not self.has_room(tokens + _CHECK_TOKENS):
            raise self._too_tight(self._shortfall(tokens + _CHECK_TOKENS))
        tokenizer = load_tokenizer(self.checkpoint)
        passages, held_out = calibration.built_in(tokenizer)
        if texts is not None:
            # A quarter stays built-in text, so that the head still suits answers and other subjects.
            own = (calibration.plain(tokenizer, text)[:_PASSAGE_TOKENS] for text in texts)
            passages = [*calibration.first_tokens(own, tokens * 3 // 4), *passages]
        passages = list(calibration.first_tokens(passages, tokens))
        held_out = list(calibration.first_tokens(held_out, _CHECK_TOKENS))
        del tokenizer
        states, count = self._states([*passages, *held_out]), sum(map(len, passages))
        release_freed()
        return self._finish(states[:count], states[count:], "built-in text" if texts is None else "your text")

    def _states(self, passages: list[Passage]) -> States:
        total = sum(map(len, passages))
        planner = cpu.planner(self.checkpoint, quantize=self.options.quantize, threads=self.threads, head_bytes=0)
        context, room = min(_PASSAGE_TOKENS, planner.longest_context), self.room - 5 * total * self._shape[1]
        if not (plan := planner.within(room, context) or planner.within(room)):
            raise self._too_tight(format_size(planner.smallest().total_bytes - room))
        engine = cpu.load_engine(
            self.checkpoint,
            self.file.path.parent,
            context=plan.context,
            plan=plan,
            threads=self.threads,
            quantize=self.options.quantize,
            pack=self.options.pack,
            states_only=True,
            progress=self._counter(f"Preparing {self.name} (once)", "bytes"),
        )
        with closing(engine):
            return calibration.final_states(engine, passages, self._counter("Calibrating the output head", "tokens"))

    def _finish(self, states: States, held_out: States, text: str) -> Record:
        threads = self._threads_for(len(states) + len(held_out))
        machine = start_machine(self.threads)
        with closing(exact_rows(self.checkpoint, machine)) as rows:
            factors = fit.fit(
                rows, states, machine, threads, self._counter("Compressing the output head (once)", "rows")
            )
            release_freed()
            record = Record(len(states), text, check.check(ArcHead(factors, machine, rows), rows, held_out))
        self.file.save(record, factors)
        return record

    @property
    def _shape(self) -> tuple[int, int]:
        return self.checkpoint.graph.vocabulary, self.checkpoint.graph.width

    def _bytes(self, states: int, threads: int) -> int:
        checking = check.working_bytes(*self._shape, states)
        return resident_bytes(*self._shape) + max(fit.working_bytes(*self._shape, states, threads), checking)

    def _threads_for(self, states: int) -> int:
        """0 if not even one has room."""
        counts = range(min(self.threads, MOST_THREADS), 0, -1)
        return next((threads for threads in counts if self._bytes(states, threads) <= self.room), 0)

    def _shortfall(self, states: int) -> str:
        return format_size(self._bytes(states, 1) - self.room)

    def _too_tight(self, shortfall: str) -> ModelFault:
        return ModelFault(
            f"Fitting the output head of {self.name} needs {shortfall} more memory than is allowed. "
            "Run `edge-rag models prepare` once with a larger --memory, or use --head dense."
        )

    def _counter(self, message: str, unit: str) -> Callable[[int, int], None]:
        return counter(self.options.progress, "prepare", message, unit)
