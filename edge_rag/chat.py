"""Questions about a library, answered by a model."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Unpack

from edge_rag import prompt
from edge_rag.errors import DownloadError, LibraryError, translated
from edge_rag.model import GenerationOptions, Model, usable_text
from edge_rag.progress import ProgressCallback
from edge_rag.streams import Generation, Stream

if TYPE_CHECKING:
    from edge_rag import Hit, Library

# Reading the prompt is most of the wait, so a passage has to earn its place.
_MOST_PASSAGES = 4
_PASSAGE_BYTES = 2400  # of UTF-8, which follows tokens across scripts better than characters do
_SUBJECT_CHARACTERS = 120
_RELEVANCE_MARGIN = 5.0  # how far the reranker's logit may lie below the best one's


@dataclass(frozen=True)
class Answer(Generation):
    sources: tuple[Hit, ...]  # the passages that the model read, best first
    declined: bool = False

    @property
    def answer(self) -> str:
        """`text`, under the name that it has in the command's JSON."""
        return self.text


class AnswerStream(Stream[Answer]):
    """An answer's pieces. Its sources are known before the first."""

    def __init__(
        self, pieces: Generator[str, None, Answer], cancelled: threading.Event, sources: tuple[Hit, ...]
    ) -> None:
        super().__init__(pieces, cancelled)
        self.sources = sources


class Chat:
    """One conversation. It borrows the library and the model, and closes neither."""

    def __init__(self, library: Library, model: Model) -> None:
        self._library = library
        self._model = model
        self._history: list[prompt.Turn] = []
        self._rerank = True

    @property
    def history(self) -> tuple[tuple[str, str], ...]:
        """Each finished turn's question and answer, oldest first."""
        return tuple(self._history)

    def clear(self) -> None:
        """Forget the conversation."""
        self._history.clear()

    def ask(
        self, question: str, *, progress: ProgressCallback | None = None, **options: Unpack[GenerationOptions]
    ) -> Answer:
        """Find passages, and answer from them."""
        with self._model._lock:
            return self.stream(question, progress=progress, **options).result()

    def stream(
        self, question: str, *, progress: ProgressCallback | None = None, **options: Unpack[GenerationOptions]
    ) -> AnswerStream:
        """As `ask`, a piece at a time. The turn joins the history when the stream ends, unless it was cancelled."""
        started, model = time.perf_counter(), self._model
        question = usable_text(question, "question").strip()
        max_tokens, sampling = model._settle(options)
        with translated():
            if (bare := len(model._encode(prompt.messages(question, (), ())))) >= model.context:
                raise model._too_long("question", bare)
            notices: list[str] = []
            hits = self._retrieve(question, notices)
            # Room is kept for the answer, though never more than a quarter of what the question leaves.
            limit = model.context - max(min(max_tokens, (model.context - bare) // 4), 1)
            fitted = prompt.fit(question, list(map(_with_subject, hits)), self._history, model._encode, limit)
        if len(fitted.tokens) >= model.context:
            raise model._too_long("question", len(fitted.tokens))
        sources = tuple(hits[: fitted.passages])
        search_s = time.perf_counter() - started
        cancelled = threading.Event()

        def pieces() -> Generator[str, None, Answer]:
            reply = yield from model._run(fitted.tokens, max_tokens, sampling, progress, cancelled)
            if reply.stop_reason != "cancelled":
                self._history.append((question, reply.text))
            stats = replace(reply.stats, first_token_s=search_s + reply.stats.first_token_s)
            return Answer(reply.text, stats, reply.stop_reason, (*notices, *fitted.notices, *reply.notices), sources)

        return AnswerStream(pieces(), cancelled, sources)

    def _retrieve(self, question: str, notices: list[str]) -> list[Hit]:
        hits = self._search(question, notices)
        if not hits:
            raise LibraryError(f"{self._library.path} holds no text to answer from. Ingest some documents.")
        if self._history:
            # "And during probation?" means little alone. A change of subject still keeps its own best passage first.
            following = self._search(f"{self._history[-1][0]} {question}", notices)
            hits = [hits[0], *chain.from_iterable(zip(following, hits, strict=False)), *following, *hits]
        return _affordable(hits)

    def _search(self, query: str, notices: list[str]) -> list[Hit]:
        try:
            hits = self._library.search(query, k=_MOST_PASSAGES, rerank=self._rerank)
        except DownloadError as error:
            hits = self._library.search(query, k=_MOST_PASSAGES, rerank=False)
            self._rerank = False
            notices.append(f"Passages were found without the reranker. {error}")
        best = hits[0].relevance if hits else None
        return [
            hit for hit in hits if best is None or hit.relevance is None or hit.relevance >= best - _RELEVANCE_MARGIN
        ]


def _affordable(hits: Sequence[Hit]) -> list[Hit]:
    """The first hit, and as many of the next as the budget allows. A text that several files hold is read once."""
    chosen: dict[str, Hit] = {}
    for hit in hits:
        spent = sum(len(text.encode()) for text in {*chosen, hit.text})
        if not chosen or (len(chosen) < _MOST_PASSAGES and spent <= _PASSAGE_BYTES):
            chosen.setdefault(hit.text, hit)
    return list(chosen.values())


def _with_subject(hit: Hit) -> str:
    """A passage from the middle of a section does not say what it is about; its title and headings do."""
    subject = " > ".join(name for name in dict.fromkeys((hit.title, *hit.headings)) if name not in hit.text)
    return f"{subject[:_SUBJECT_CHARACTERS]}\n{hit.text}" if subject else hit.text
