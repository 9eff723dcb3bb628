"""Which output head a model runs with, and why. The choice is made as it loads, and holds for its life."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.head import gathering
from edge_rag.runtime.head.arc_head import ArcWeights
from edge_rag.runtime.head.check import LEAST_AGREEMENT, MOST_DIVERGENCE
from edge_rag.runtime.head.factors import resident_bytes
from edge_rag.runtime.head.store import DamagedHead, HeadFile, Record
from edge_rag.runtime.memory import release_freed
from edge_rag.runtime.options import Options
from edge_rag.runtime.progress import notify
from edge_rag.runtime.sizes import format_size
from edge_rag.runtime.weights.layout import plan_layout
from edge_rag.runtime.weights.pack_file import packed_path

if TYPE_CHECKING:
    from edge_rag.runtime.head.fitter import Fitter


@dataclass(frozen=True)
class Choice:
    kind: str  # "arc", "arc-pure" or "dense"
    reason: str
    head: ArcWeights | None = None
    gathered: gathering.Gathered | None = None  # to be shown the states that the model computes


class Heads:
    """The heads that one checkpoint has, or could have. Without `kv_store`, nothing is kept of the user's prompts."""

    def __init__(self, name: str, checkpoint: Checkpoint, options: Options, threads: int, folder: Path) -> None:
        self._name, self._checkpoint, self._options, self._threads = name, checkpoint, options, threads
        self._wanted = options.head
        graph = checkpoint.graph
        self.arc_bytes = resident_bytes(graph.vocabulary, graph.width)
        self.dense_bytes = plan_layout(checkpoint, options.quantize)[graph.head_weight].size
        pack = packed_path(checkpoint, folder, "none")
        stem = pack.name.removesuffix("-none.pack")  # every quantization of the layers shares them
        self.file = HeadFile(pack.with_name(f"{stem}.head"), checkpoint)
        self._states_path = pack.with_name(f"{stem}.states")

    def expected_bytes(self) -> int | None:
        """For the planner, which takes None for the dense head. Only the stored head's header is read."""
        choice = self.ruled_out() or self._stored()
        return self.bytes_of(choice) if choice else None if self._wanted == "auto" else self.arc_bytes

    def bytes_of(self, choice: Choice) -> int | None:
        return None if choice.kind == "dense" else self.arc_bytes

    def foreseen(self, room: int) -> Choice:
        """How things stand, with nothing fitted or loaded."""
        if choice := self.ruled_out() or self._stored():
            return choice
        if self._wanted != "auto":
            return Choice(self._wanted, "It will be fitted when the model is loaded.")
        waiting = self._waiting(self.fitter(room))
        return waiting or Choice("dense", "A compressed head will be fitted when the model is next loaded.")

    def settle(self, room: int) -> Choice:
        """Load the compressed head if it is to be used, fitting it first if that is due."""
        if choice := self.ruled_out():
            return choice
        try:
            if choice := self._loaded():
                return choice
            fitter = self.fitter(room)
            if self._wanted == "auto" and (waiting := self._waiting(fitter)):
                return waiting
        except DamagedHead as damage:
            fitter = self.fitter(room)
            if self._wanted == "auto" and (obstacle := fitter.obstacle()):
                notify(self._options.progress, f"{damage} The dense head is used. {obstacle}")
                return Choice("dense", f"{damage} {obstacle}")
            notify(self._options.progress, f"{damage} It is being made again.")
        choice = self._fitted(fitter)
        if choice.kind == "dense":
            notify(self._options.progress, f"{self._name} keeps its dense output head. {choice.reason}")
        return choice

    def ruled_out(self) -> Choice | None:
        if self._wanted == "dense":
            return Choice("dense", "It was asked for.")
        if self._wanted == "auto" and self.arc_bytes >= self.dense_bytes:
            sizes = f"{format_size(self.arc_bytes)} against {format_size(self.dense_bytes)}"
            return Choice("dense", f"A compressed head would be no smaller: {sizes}.")
        return None

    def judged(self, record: Record) -> Choice:
        fitted = f"fitted to {record.tokens:,} tokens of {record.text}"
        found = (
            f"a KL of {record.check.divergence:.4f} and the same best token {record.check.agreement:.1%} of the time"
        )
        if self._wanted != "auto" or record.check.passed:
            kind = "arc" if self._wanted == "auto" else self._wanted
            return Choice(kind, f"It was {fitted}. With rescoring, held-out text gave {found}.")
        return Choice(
            "dense",
            f"The compressed head, {fitted}, failed its check: held-out text gave {found}, where at most "
            f"{MOST_DIVERGENCE} and at least {LEAST_AGREEMENT:.0%} are needed.",
        )

    def fitter(self, room: int) -> Fitter:
        from edge_rag.runtime.head.fitter import Fitter

        return Fitter(self._name, self._checkpoint, self.file, self._options, self._threads, room)

    def forget_gathered(self) -> None:
        with contextlib.suppress(OSError):
            self._states_path.unlink()

    def _stored(self) -> Choice | None:
        with contextlib.suppress(DamagedHead):
            if record := self.file.record():
                return self.judged(record)
        return None

    def _loaded(self) -> Choice | None:
        if (choice := self._stored()) and choice.kind == "dense":
            return choice
        if not (stored := self.file.load()):
            return None
        choice = self.judged(stored[0])
        return Choice(choice.kind, choice.reason, ArcWeights(stored[1], self._checkpoint, choice.kind == "arc"))

    def _waiting(self, fitter: Fitter) -> Choice | None:
        """None if an unasked fit is due now."""
        if obstacle := fitter.obstacle():
            return Choice("dense", obstacle)
        gathered = gathering.Gathered(self._states_path, self._checkpoint)
        if not gathered.wants_more:
            return None
        if not self._options.kv_store:
            return Choice(
                "dense", "Nothing is kept of prompts to fit a compressed head to. Use `edge-rag models prepare`."
            )
        reason = (
            f"A compressed head is fitted once {gathering.ENOUGH:,} tokens have been gathered from prompts; so far "
            f"{gathered.count:,}. `edge-rag models prepare` fits one now."
        )
        return Choice("dense", reason, gathered=gathered)

    def _fitted(self, fitter: Fitter) -> Choice:
        states = gathering.Gathered(self._states_path, self._checkpoint).states()
        try:
            if len(states) == gathering.ENOUGH and fitter.has_room(len(states)):
                fitter.from_gathered(states)
            else:
                del states
                fitter.short()
        except OSError as error:
            if self._wanted != "auto" or isinstance(error, BrokenPipeError):
                raise
            return Choice("dense", f"{self.file.path} could not be written ({error.strerror}). Check its disk.")
        self.forget_gathered()
        release_freed()
        return self._loaded() or Choice("dense", f"{self.file.path} was deleted as soon as it was made.")
