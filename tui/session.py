"""The app's slow work. One thread owns the library and the model, and tells the app what happens by messages."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any

from textual.message import Message

import edge_rag
from edge_rag import EdgeRagError, LibraryError, Progress


@dataclass
class Working(Message):
    progress: Progress


@dataclass
class Started(Message):
    summary: str


@dataclass
class SourcesFound(Message):
    sources: "Sequence[edge_rag.Hit]"


@dataclass
class Piece(Message):
    text: str


@dataclass
class Answered(Message):
    answer: "edge_rag.Answer"


@dataclass
class Failed(Message):
    reason: str
    question: str | None  # None where starting up failed


class _Closing(BaseException):
    """Unwinds a download or an ingest from inside its progress callback, as Ctrl-C would."""


class Session:
    def __init__(self, library: Path | None, paths: Sequence[Path], model_options: Mapping[str, Any]) -> None:
        self._library_file = library
        self._paths = paths
        self._model_options = model_options
        self._questions: SimpleQueue[str | None] = SimpleQueue()
        self._stopping = Event()
        self._closing = Event()
        self._stream: edge_rag.AnswerStream | None = None

    def ask(self, question: str) -> None:
        self._stopping.clear()
        self._questions.put(question)

    def stop_answer(self) -> None:
        self._stopping.set()
        if stream := self._stream:
            stream.cancel()

    def close(self) -> None:
        self._closing.set()
        self.stop_answer()
        self._questions.put(None)

    def serve(self, post: Callable[[Message], object]) -> None:
        """Start up, then answer questions until `close`. A start that fails is tried again at the next question."""

        def report(progress: Progress) -> None:
            if self._closing.is_set():
                raise _Closing
            post(Working(progress))

        chat, question = None, None
        with ExitStack() as opened:
            while not self._closing.is_set():
                try:
                    chat = chat or self._start(opened, report, post)
                    if question:
                        self._answer(chat, question, post)
                except EdgeRagError as error:
                    post(Failed(str(error), question))
                    if chat is None:
                        opened.close()
                except _Closing:
                    return
                question = self._questions.get()

    def _start(
        self, opened: ExitStack, report: Callable[[Progress], None], post: Callable[[Message], object]
    ) -> "edge_rag.Chat":
        offline = self._model_options.get("offline", False)
        library = opened.enter_context(edge_rag.Library(self._library_file, offline=offline, progress=report))
        paths, self._paths = self._paths, ()
        for failure in library.ingest(*paths, progress=report).failed if paths else ():
            report(Progress("notice", f"Skipped {failure.path}: {failure.reason}"))
        if not (documents := library.status().documents):
            raise LibraryError("The library is empty. Add documents with `edge-rag chat FOLDER` or `edge-rag ingest`.")
        model = opened.enter_context(edge_rag.Model(**self._model_options, progress=report))
        post(Started(f"{documents:,} document{'s' * (documents != 1)} · {model.name}"))
        return edge_rag.Chat(library, model)

    def _answer(self, chat: "edge_rag.Chat", question: str, post: Callable[[Message], object]) -> None:
        self._stream = stream = chat.stream(question)
        if self._stopping.is_set():  # during the search
            stream.cancel()
        post(SourcesFound(stream.sources))
        for piece in stream:
            post(Piece(piece))
        post(Answered(stream.result()))
