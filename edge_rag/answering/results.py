"""What a chat answers with."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from threading import Event

from edge_rag.results import Hit
from edge_rag.runtime import Generation
from edge_rag.streams import Stream


@dataclass(frozen=True)
class Citation:
    """The sentence `answer.text[start:end]`, and the span of `answer.sources[source].text` that supports it."""

    start: int
    end: int
    supported: bool = False
    source: int | None = None  # None where no passage supports the sentence
    source_start: int = 0
    source_end: int = 0


@dataclass(frozen=True)
class SearchStep:
    """One search of a deep answer, and the passages that it added."""

    query: str
    found: tuple[Hit, ...]


@dataclass(frozen=True)
class Answer(Generation):
    sources: tuple[Hit, ...]  # the passages that the model read from, best first; if declined, the nearest
    declined: bool = False
    citations: tuple[Citation, ...] = ()  # one for each sentence of an answer from passages
    trail: tuple[SearchStep, ...] = ()

    @property
    def answer(self) -> str:
        """`text`, under the name that it has in the command's JSON."""
        return self.text


class AnswerStream(Stream[Answer]):
    """An answer's pieces. Its sources, its trail and whether it is declined are known before the first."""

    def __init__(
        self,
        pieces: Generator[str, None, Answer],
        cancelled: Event,
        sources: tuple[Hit, ...],
        declined: bool = False,
        trail: tuple[SearchStep, ...] = (),
    ) -> None:
        super().__init__(pieces, cancelled)
        self.sources = sources
        self.declined = declined
        self.trail = trail


@dataclass(frozen=True)
class Plan:
    """How a question will be answered. `reply` does its work only as it is read."""

    reply: Generator[str, None, Generation]
    sources: tuple[Hit, ...] = ()
    notices: tuple[str, ...] = ()
    declined: bool = False
    trail: tuple[SearchStep, ...] = ()
    cite: Callable[[Generation], tuple[Citation, ...]] = lambda reply: ()
    remarks: Callable[[Sequence[Citation]], Sequence[str]] = lambda citations: ()  # notices that depend on those


@dataclass(frozen=True)
class Line:
    """A line of a computed answer, with the passage that it rests on and the span of that passage's text."""

    text: str
    source: Hit | None = None
    span: tuple[int, int] | None = None  # None for all of it


@dataclass(frozen=True)
class Computed:
    """An answer that a program worded: the result, and then how it was reached."""

    lines: Sequence[Line]
    sources: tuple[Hit, ...]
    notices: tuple[str, ...] = ()
    is_sure: bool = True  # False if the computation may not be the one that was asked for

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)

    def citations(self) -> tuple[Citation, ...]:
        cited, start = [], 0
        for line in self.lines:
            end = start + len(line.text)
            if line.source and (self.is_sure or start):
                span = line.span or (0, len(line.source.text))
                cited.append(Citation(start, end, True, self.sources.index(line.source), *span))
            elif line.source:
                cited.append(Citation(start, end))
            start = end + 1
        return tuple(cited)
