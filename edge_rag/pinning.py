"""A document that a chat's model holds whole, in place of retrieved passages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Event
from typing import TYPE_CHECKING

from edge_rag import prompt, stored_kv
from edge_rag.answering import intent
from edge_rag.answering.finder import Finder
from edge_rag.answering.planning import Request, plan_answer
from edge_rag.answering.results import Plan
from edge_rag.errors import ContextError, InputError, require, require_choice
from edge_rag.ingest.names import absolute, key_of, path_of
from edge_rag.progress import ProgressCallback
from edge_rag.recall import Basis, Recall
from edge_rag.runtime.engine import common_prefix
from edge_rag.runtime.kv.compression import SCORERS
from edge_rag.runtime.kv.session import Document
from edge_rag.runtime.kv.wording import Wording

if TYPE_CHECKING:
    from edge_rag import Library, Model


@dataclass(frozen=True)
class Pin:
    """How a pinned document is held."""

    path: str
    held: bool  # False if it is too long, so that questions are answered from passages of it; the counts are then 0
    tokens: int = 0
    kept: float = 0.0  # the share of its KV cache
    bytes: int = 0  # of memory
    scorer: str | None = None  # None if nothing was evicted
    adapter: str | None = None  # the folder of the RestoreKV adapter, if one was applied
    restored: bool = False  # whether it was in memory or on disk already
    notices: tuple[str, ...] = ()


class Pinned:
    def __init__(
        self, library: Library, model: Model, path: os.PathLike[str] | str, keep: float | None, scorer: str | None
    ) -> None:
        require(keep is None or 0 < keep <= 1, f"keep must be a share above 0 and up to 1, not {keep}.")
        if scorer is not None:
            require_choice("scorer", scorer, SCORERS)
        self._library, self._model, self._keep, self._scorer = library, model, keep, scorer
        self._wording = Wording(model._loaded.tokenizer, model._template, model._request.think)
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
        text = self._text if version == self._version else self._library.text(path).strip()
        if changed := text != self._text:
            with self._model._runner.cache() as recall:
                document = recall.plan(self._wording, text, path, self._keep, self._scorer)
                self.pin = self._hold(recall, document, progress)
            self.document, self._text = document, text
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
            plan = plan_answer(request, replace(finder, paths=(path,)), self._model, path)
            return replace(plan, notices=(*notices, *plan.notices))

        if request.deep:
            notices.append("The whole of the pinned file was read, so there was no deep search.")
        # Older turns give way, so that the document, the question and an answer always fit.
        context = self.document.longest(self._model._loaded.longest_context)
        if len(bare := self._encode((), request.question)) >= context:
            room = context - len(self.document.tokens)
            raise ContextError(
                f"The question is too long: the pinned document leaves {room:,} tokens for it and the answer. "
                "Shorten it, or lower --kv-keep."
            )
        limit = context - max(min(request.max_tokens, (context - len(bare)) // 2), 1)
        turns = prompt.latest_turns(request.history, lambda some: len(self._encode(some, request.question)) <= limit)
        basis = replace(self._basis(request.basis), reply="lasting" if turns else "provisional")
        request = replace(request, basis=basis)
        reply = request.run(self._model, self._encode(turns, request.question) if turns else bare)
        is_talk = not request.insist and intent.needs_no_documents(request.question, bool(request.history))
        sources = () if is_talk else tuple(self._library.passages(path))
        return Plan(reply, sources, (*notices, *prompt.left_out(request.history, turns)))

    def prefill(
        self, history: Sequence[prompt.Turn], basis: Basis, progress: ProgressCallback | None, cancelled: Event
    ) -> None:
        if not self.document or self._is_outdated():
            return
        one, other = (self._encode(history, question) for question in "A?")
        fits = len(one) < self.document.longest(self._model._loaded.longest_context)
        tokens = one[: common_prefix(one, other)] if fits else self.document.tokens
        self._model._prefill(tokens, self._basis(basis), progress, cancelled)
        self._forget_if_outdated()

    def _held_version(self) -> str | None:
        return self._library.versions(self.pin.path).get(self.pin.path)

    def _is_outdated(self) -> bool:
        return self._held_version() != self._version

    def _forget_if_outdated(self) -> None:
        """A removal or an ingest during the reading found no entry to delete yet."""
        if self.document and self._is_outdated():
            stored_kv.forget(self._library.path, [self.pin.path])

    def _encode(self, history: Sequence[prompt.Turn], question: str) -> list[int]:
        assert self.document
        return self._wording.prompt(self._text, history, question, self.document.tokens)

    def _basis(self, earlier: Basis) -> Basis:
        return replace(earlier.citing([self.pin.path]), document=self.document)

    def _hold(self, recall: Recall, document: Document | None, progress: ProgressCallback | None) -> Pin:
        path, name = self.pin.path, self._model.name
        if document is None:
            notice = f"{path} is too long for {name} to hold whole, so questions are answered from passages of it."
            loaded = self._model._loaded
            if loaded.engine.name == "llama" and loaded.context < loaded.longest_context:  # its cache cannot grow
                notice += " Raise --context to hold more."
            return Pin(path, held=False, notices=(notice,))
        held = recall.hold(document, progress)
        recipe, notices = document.recipe, []
        if (self._keep or not held.restored) and recipe.rows < round((self._keep or 1) * len(document.tokens)):
            notices.append(f"Only {recipe.kept:.0%} of its KV fits. Raise --context, --memory or --kv-limit for more.")
        if recipe.scorer and not recall.adapters:
            notices.append(
                f"{name} has no RestoreKV adapter, so eviction ran alone. `edge-rag train-restore` makes one."
            )
        elif recipe.scorer and not recipe.adapter:
            notices.append("Eviction ran alone: the RestoreKV adapter is not meant for this share or scorer.")
        if held.unstored:
            notices.append(f"It was not stored ({held.unstored}), so the next process must read it again.")
        adapter = str(recipe.adapter.folder) if recipe.adapter else None
        counts = len(document.tokens), recipe.kept, held.bytes
        return Pin(path, True, *counts, recipe.scorer or None, adapter, held.restored, tuple(notices))
