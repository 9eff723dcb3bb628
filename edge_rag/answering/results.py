"""What a chat answers with."""

from collections.abc import Generator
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
