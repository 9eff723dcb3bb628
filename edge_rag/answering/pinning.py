"""A document that a chat's model holds whole, in place of retrieved passages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from threading import Event

from edge_rag import stored_kv
from edge_rag.answering import intent, prompt
from edge_rag.answering.attribution import attribute
from edge_rag.answering.finder import Finder
from edge_rag.answering.planning import plan_answer
from edge_rag.answering.request import Request
from edge_rag.answering.results import Plan
from edge_rag.errors import ContextError, InputError
from edge_rag.ingest.names import absolute, key_of, path_of
from edge_rag.library import Library
from edge_rag.runtime import Document, Message, Pin, ProgressCallback, Prompt, Session


class Pinned:
    def __init__(
        self, library: Library, session: Session, path: os.PathLike[str] | str, keep: float | None, scorer: str | None
    ) -> None:
        session.check_pin(keep, scorer)
        self._library, self._session, self._keep, self._scorer = library, session, keep, scorer
        self._text = ""
        self._version: str | None = None
        self.document: Document | None = None
        self.pin = Pin(key_of(absolute(path)), held=False)

    def ingest(self, progress: ProgressCallback | None) -> None:
        """A file that the library holds is only refreshed, which waits for no other ingestion."""
        path, file = self.pin.path, path_of(self.pin.path)
        if os.path.isdir(file):
            raise InputError(f"{path} is a folder. Pin one file, or answer from a folder with --path.")
        if self._library.versions(path):
            self._library.refresh(path, progress=progress)
        elif os.path.exists(file) and (failed := self._library.ingest(file, progress=progress).failed):
            raise InputError(f"{failed[0].path} {failed[0].reason}.")

    def refresh(self, progress: ProgressCallback | None) -> bool:
        """Read the library's text of the document, unless it is as it was. Returns whether it did."""
        path = self.pin.path
        if (version := self._held_version()) is None:
            problem = "has no text in the library" if os.path.exists(path_of(path)) else "does not exist"
            raise InputError(f"{path} {problem}. {'Unpin it' if self._text else 'Pin another file'}.")
        text = self._text if version == self._version else self._text_to_hold()
        if changed := text != self._text:
            self.pin, self.document = self._session.pin(
                text, path, keep=self._keep, scorer=self._scorer, progress=progress
            )
            self._text = text
        self._version = version
        self._forget_if_outdated()
        return changed

    def plan(self, request: Request, finder: Finder) -> Plan:
        path, notices = self.pin.path, []
        if self.refresh(request.watch):
            notices = [f"{path} has changed, and was read again.", *self.pin.notices]
        if finder.paths and path not in finder.files():
            notices.append("The answer is from the pinned file, and not from the chosen sources. Unpin it for those.")
        if not self.document:
            plan = plan_answer(request, replace(finder, paths=(path,)), path)
            return replace(plan, notices=(*notices, *plan.notices))

        if request.deep:
            notices.append("The whole of the pinned file was read, so there was no deep search.")
        # Older turns give way, so that the document, the question and an answer always fit.
        session, context = self._session, self._session.room(self.document)
        if (bare := session.count(self._prompt((), request.question))) >= context:
            room = context - len(self.document.tokens)
            raise ContextError(
                f"The question is too long: the pinned document leaves {room:,} tokens for it and the answer. "
                "Shorten it, or lower --kv-keep."
            )
        limit = context - max(min(request.max_tokens, (context - bare) // 2), 1)
        turns = prompt.latest_turns(
            request.history, lambda some: session.count(self._prompt(some, request.question)) <= limit
        )
        question, reply = request.question, request.run(self._prompt(turns, request.question))
        is_talk = intent.is_pleasantry(question) or (bool(request.history) and intent.may_be_talk(question))
        sources = () if is_talk and not request.insist else tuple(self._library.passages(path))
        notices += prompt.left_out(request.history, turns)
        return Plan(reply, sources, tuple(notices), cite=lambda said: attribute(said.text, question, sources))

    def prefill(self, history: Sequence[prompt.Turn], progress: ProgressCallback | None, cancelled: Event) -> None:
        if self.document and not self._is_outdated():
            known = Prompt(prompt.turn_messages(history), self.document)
            self._session.prefill(known, progress=progress, cancelled=cancelled)
            self._forget_if_outdated()

    def _text_to_hold(self) -> str:
        """All of it; or of one that is too long to hold, only enough to show that."""
        limit = self._session.longest_context
        end = 8 * limit
        while len(text := self._library.text(self.pin.path, 0, end)) == end:
            if self._session.exceeds(text.strip(), limit):
                break
            end *= 2
        return text.strip()

    def _held_version(self) -> str | None:
        return self._library.versions(self.pin.path).get(self.pin.path)

    def _is_outdated(self) -> bool:
        return self._held_version() != self._version

    def _forget_if_outdated(self) -> None:
        """A removal or an ingest during the reading found no entry to delete yet."""
        if self.document and self._is_outdated():
            stored_kv.forget(self._library.path, [self.pin.path])

    def _prompt(self, history: Sequence[prompt.Turn], question: str) -> Prompt:
        return Prompt([*prompt.turn_messages(history), Message("user", question)], self.document)
