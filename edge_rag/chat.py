"""Questions about a library, answered by a model."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from threading import Event
from typing import TYPE_CHECKING, Literal, Unpack

from edge_rag import prompt, stored_kv
from edge_rag.answering.attribution import attribute
from edge_rag.answering.finder import Finder
from edge_rag.answering.planning import Request, plan_answer
from edge_rag.answering.results import Answer as Answer
from edge_rag.answering.results import AnswerStream as AnswerStream
from edge_rag.answering.results import Plan
from edge_rag.errors import ContextError, EdgeRagError, translated
from edge_rag.index import is_leann_index
from edge_rag.library_arguments import PathLike, several
from edge_rag.model import GenerationOptions, Model, usable_text
from edge_rag.pinning import Pin, Pinned
from edge_rag.progress import ProgressCallback
from edge_rag.recall import Basis, exceeds
from edge_rag.runtime.kv.wording import Wording
from edge_rag.streams import in_thread

if TYPE_CHECKING:
    from edge_rag import Library


class AskOptions(GenerationOptions, total=False):
    deep: bool
    insist: bool
    cancel: Event | None
    progress: ProgressCallback | None


class Chat:
    """One conversation. It borrows the library and the model, and closes neither.

    `history` resumes an earlier conversation. `paths` are the files, folders or glob patterns to answer from.
    """

    def __init__(
        self, library: Library, model: Model, *, history: Iterable[tuple[str, str]] = (), paths: Iterable[PathLike] = ()
    ) -> None:
        self._library = library
        self._model = model
        self._finder = Finder(library, tuple(several(paths)))
        self._history: list[prompt.Turn] = [(_mended(question), _mended(answer)) for question, answer in history]
        self._last_source: str | None = None
        # Stored KV goes with the files that it was made from. Those of a resumed history may be any in the library.
        self._basis = Basis((stored_kv.any_of(library.path),) if self._history else ())
        self._pinned: Pinned | None = None

    @property
    def history(self) -> tuple[tuple[str, str], ...]:
        """Each finished turn's question and answer, oldest first."""
        return tuple(self._history)

    @property
    def paths(self) -> tuple[str, ...]:
        """The files, folders or glob patterns to answer from. With none, the whole library."""
        return self._finder.paths

    @paths.setter
    def paths(self, paths: Iterable[PathLike]) -> None:
        self._finder.paths = tuple(several(paths))

    def clear(self) -> None:
        """Forget the conversation, with any turn that is still under way."""
        self._history, self._last_source, self._basis = [], None, Basis()

    @property
    def pinned(self) -> Pin | None:
        """The document that questions are about, if there is one."""
        return self._pinned.pin if self._pinned else None

    def pin(
        self,
        path: PathLike,
        *,
        keep: float | None = None,
        scorer: Literal["kvzip+", "kvzip", "keys", "recent"] | None = None,
        progress: ProgressCallback | None = None,
    ) -> Pin:
        """Have the model read a whole file, unless that is stored already, and answer from it alone from now on.

        `keep` is the share of its KV cache to keep: by default, as it was stored, or else all that the memory allows.
        """
        with translated():
            pinned = Pinned(self._library, self._model, path, keep, scorer)
            pinned.refresh(progress or self._model._progress)
        self._pinned = pinned
        return pinned.pin

    def unpin(self) -> None:
        """Answer from the library again. What is stored stays."""
        self._pinned = None

    def ask(self, question: str, **options: Unpack[AskOptions]) -> Answer:
        """Find passages, and answer from them. The options are those of `stream`."""
        return self.stream(question, **options).result()

    def stream(
        self,
        question: str,
        *,
        deep: bool = False,
        insist: bool = False,
        cancel: Event | None = None,
        progress: ProgressCallback | None = None,
        **options: Unpack[GenerationOptions],
    ) -> AnswerStream:
        """As `ask`, a piece at a time. The turn joins the history at the end, unless it was cancelled or declined.

        `deep` searches in several steps. `insist` asks the model even if the library seems to hold no answer.
        Setting `cancel` stops the work, after any single search that is under way.
        """
        started, model, history = time.perf_counter(), self._model, self._history
        question = usable_text(question, "question").strip()
        progress = progress or model._progress
        settled = model._settle(options)
        request = Request(question, tuple(history), deep, insist, *settled, progress, cancel or Event(), self._basis)
        with translated():
            plan = self._plan(request)
        notices, search_s = (*self._finder.take_notices(), *plan.notices), time.perf_counter() - started

        def pieces() -> Generator[str, None, Answer]:
            reply = yield from plan.reply
            cites = bool(plan.sources) and not plan.declined
            paths = {hit.path for hit in plan.sources}
            if reply.stop_reason != "cancelled" and not plan.declined and history is self._history:
                self._basis = self._basis.citing(paths)  # first, since another thread may be about to use the history
                history.append((question, reply.text))
                self._last_source = plan.sources[0].path if cites else self._last_source
            if reply.stats.prompt_tokens:
                self._forget_removed({*paths, *request.basis.sources, *self._basis.sources})
            stats = replace(reply.stats, first_token_s=search_s + reply.stats.first_token_s)
            return Answer(
                **vars(replace(reply, stats=stats, notices=(*notices, *reply.notices))),
                sources=plan.sources,
                declined=plan.declined,
                citations=attribute(reply.text, question, plan.sources) if cites else (),
                trail=plan.trail,
            )

        return AnswerStream(pieces(), request.cancelled, plan.sources, plan.declined, plan.trail)

    async def aask(self, question: str, **options: Unpack[AskOptions]) -> Answer:
        """As `ask`, without blocking the event loop. Cancelling the task stops the work."""
        return await (await self.astream(question, **options)).aresult()

    async def astream(self, question: str, **options: Unpack[AskOptions]) -> AnswerStream:
        """As `stream`, without blocking the event loop. Read the result with `async for`."""
        options["cancel"] = cancel = options.get("cancel") or Event()
        return await in_thread(lambda: self.stream(question, **options), cancel)

    def prefill(self, *, cancel: Event | None = None, progress: ProgressCallback | None = None) -> None:
        """Do now what any next question will need: load the search models, and read the conversation so far.

        It is skipped while the model is busy, and gives way as soon as anything else needs the model.
        """
        cancel = cancel or Event()
        with translated():
            if self._pinned and self._pinned.document:
                return self._pinned.prefill(self.history, self._basis, progress, cancel)
            if not cancel.is_set():
                self._finder.load_models()
            tokens = prompt.known_start(self.history, self._model._encode, self._model.context)
            return self._model._prefill(tokens, self._basis, progress, cancel)

    def _forget_removed(self, sources: set[str]) -> None:
        """Their removal could not delete what has been stored since. A conversation that quotes them stores no more."""
        library = self._library
        if not sources or is_leann_index(library.path):  # which has no removals, and is slow to list
            return
        with suppress(EdgeRagError):  # it may have been closed while the answer was read
            if gone := sources.difference(library.files(), [stored_kv.any_of(library.path)]):
                stored_kv.forget(library.path, gone)
                if not gone.isdisjoint(self._basis.sources):
                    self._basis = replace(self._basis, worth_storing=False)

    def _plan(self, request: Request) -> Plan:
        loaded = self._model._loaded
        if exceeds(Wording(loaded.tokenizer, self._model._template), request.question, loaded.longest_context):
            raise ContextError(
                f"The question is too long: this model allows {loaded.longest_context:,} tokens. "
                "Shorten it, or ingest the text and ask about that."
            )
        if self._pinned:
            self._basis = self._basis.citing([self._pinned.pin.path])  # any reply may quote it
            return self._pinned.plan(request, self._finder)
        return plan_answer(request, self._finder, self._model, self._last_source)


def _mended(text: str) -> str:
    return usable_text(text, "history") if text.strip() else text
