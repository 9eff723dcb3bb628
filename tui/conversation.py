"""A conversation as plain data, which is what is drawn, saved and exported.

A turn keeps where its passages are, never their text. So removing a document leaves no copy of them behind.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_rag import Answer, Hit

_MOST_UNCITED_SOURCES = 6  # a summary's sources are all the passages of its file
_TITLE_CHARACTERS = 120


def digest_of(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Source:
    """The span `start:end` of the text that the library holds for `path`, while that still has this digest."""

    path: str
    location: str
    start: int
    end: int
    digest: str

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


@dataclass(frozen=True)
class Sentence:
    """The span `start:end` of an answer, and the span of one of its sources that supports it, if any does."""

    start: int
    end: int
    source: int | None = None
    source_start: int = 0
    source_end: int = 0


@dataclass(frozen=True)
class Step:
    """One search of a deep answer, and the files that it found something new in."""

    query: str
    paths: Sequence[str]


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str = ""
    outcome: str = "answered"  # or "declined", "stopped", "erased"; and "pending" or "failed", which are not saved
    sources: Sequence[Source] = ()
    sentences: Sequence[Sentence] = ()
    trail: Sequence[Step] = ()
    notices: Sequence[str] = ()
    # An answer with no sources may reword earlier ones. These are their paths.
    inherited: Sequence[str] = field(default_factory=list)

    @property
    def paths(self) -> set[str]:
        """The documents that it may quote."""
        found = (path for step in self.trail for path in step.paths)
        return {*(source.path for source in self.sources), *found, *self.inherited}

    def erased(self) -> Turn:
        return Turn(self.question, outcome="erased")

    def markdown(self) -> str:
        """The answer with its citations written in, and then its sources."""
        text = self.answer
        for sentence in reversed(self.sentences):
            label = " [unsupported]" if sentence.source is None else f" [{sentence.source + 1}]"
            text = text[: sentence.end] + label + text[sentence.end :]
        remark = {"stopped": "(Stopped.)", "erased": "(Erased with its document.)"}.get(self.outcome)
        trail = "\n".join(f"- Searched for: {step.query}" for step in self.trail)
        sources = "\n".join(
            ", ".join(filter(None, (f"- [{number}] {source.path}", source.location)))
            for number, source in enumerate(self.sources, 1)
        )
        return "\n\n".join(filter(None, (trail, text.strip(), remark, *self.notices, sources)))


@dataclass(eq=False)
class Conversation:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    title: str = ""
    turns: list[Turn] = field(default_factory=list)
    pin: str | None = None
    filters: Sequence[str] = ()
    is_deleted: bool = False  # so that an answer still on its way does not save it again

    def name_after(self, question: str) -> None:
        self.title = self.title or " ".join(question.split())[:_TITLE_CHARACTERS]

    def add(self, turn: Turn, held: Container[str]) -> Turn:
        """Returns the turn as it was added."""
        self.name_after(turn.question)
        if not turn.sources:
            told = {path for earlier in self._known_to_the_model(held) for path in earlier.paths}
            turn = replace(turn, inherited=sorted(told))
        self.turns.append(turn)
        return turn

    def history(self, held: Container[str]) -> list[tuple[str, str]]:
        return [(turn.question, turn.answer) for turn in self._known_to_the_model(held)]

    def _known_to_the_model(self, held: Container[str]) -> list[Turn]:
        """It is not told what came from a document that has gone."""
        return [turn for turn in self.turns if turn.outcome == "answered" and all(path in held for path in turn.paths)]

    def markdown(self) -> str:
        turns = (f"## {' '.join(turn.question.split())}\n\n{turn.markdown()}" for turn in self.turns)
        return "\n\n".join((f"# {self.title}", *turns)) + "\n"


def finished_turn(question: str, answer: Answer) -> Turn:
    kept = list(range(len(answer.sources)))
    if len(kept) > _MOST_UNCITED_SOURCES:
        cited = {citation.source for citation in answer.citations if citation.source is not None}
        # Each file keeps a passage, or its removal would not reach this answer.
        for_each_file = {answer.sources[index].path: index for index in (*reversed(kept), *cited)}
        kept = sorted({*cited, *for_each_file.values()})
    sentences = [
        Sentence(each.start, each.end)
        if each.source is None
        else Sentence(each.start, each.end, kept.index(each.source), each.source_start, each.source_end)
        for each in answer.citations
    ]
    turn = Turn(question, answer.text, "answered", [source_of(answer.sources[index]) for index in kept], sentences)
    outcome = "stopped" if answer.stop_reason == "cancelled" else "declined" if answer.declined else "answered"
    trail = [Step(step.query, list(dict.fromkeys(hit.path for hit in step.found))) for step in answer.trail]
    return replace(turn, outcome=outcome, trail=trail, notices=list(answer.notices))


def source_of(hit: Hit) -> Source:
    return Source(hit.path, hit.location, hit.start, hit.end, digest_of(hit.text))
