"""What a model need not read again: stored prompts, and pinned documents."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

from edge_rag import __version__, restore_adapters, stored_kv
from edge_rag.errors import InputError
from edge_rag.model_request import ModelRequest
from edge_rag.model_setup import Setup
from edge_rag.progress import ProgressCallback, counter
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.kv import compression
from edge_rag.runtime.kv.adapter import Adapter
from edge_rag.runtime.kv.session import Document, KvSession
from edge_rag.runtime.kv.store import KvStore
from edge_rag.runtime.kv.wording import Wording
from edge_rag.runtime.weights.layout import effective_quantization

_COUNTED_CHARACTERS = 20_000  # at once, so that a huge text is refused without being tokenized


@dataclass(frozen=True)
class Basis:
    """What a prompt was made from: the files to which its stored entry is tied, and the document that it opens with."""

    sources: tuple[str, ...] = ()
    document: Document | None = None
    worth_storing: bool = True
    lasting: int = 0  # how many of its first tokens later prompts will open with
    reply: Literal["dropped", "provisional", "lasting"] = "provisional"  # what is stored of the rest

    def citing(self, sources: Iterable[str]) -> Basis:
        return replace(self, sources=tuple(sorted({*self.sources, *sources})))


NO_BASIS = Basis()


class Cancelled(Exception):
    """Raised by a progress callback, to stop the reading of a document."""


@dataclass(frozen=True)
class Held:
    restored: bool  # False if the model had to read the document
    bytes: int  # of its KV
    unstored: str  # why it could not be stored, if so


class Recall(Protocol):
    """Each engine has its own. Call it with the model's lock held."""

    def restore(
        self, tokens: Sequence[int], basis: Basis, progress: ProgressCallback | None, stop: Callable[[], bool]
    ) -> bool:
        """Put in the KV cache what is known of `tokens`. False if `stop` came true while a document was read again."""

    saves_whole: bool  # whether it can store only all that the KV cache holds

    def save(self, sources: Sequence[str], length: int | None = None, provisional: bool = False) -> None:
        """Store the first `length` tokens that the KV cache holds, tied to these files. It never fails."""

    def plan(self, wording: Wording, text: str, source: str, keep: float | None, scorer: str | None) -> Document | None:
        """How to hold a text, or None if the model's positions or the memory will not allow it."""

    def hold(self, document: Document, progress: ProgressCallback | None) -> Held: ...

    @property
    def adapters(self) -> Sequence[Adapter]: ...


class NativeRecall:
    saves_whole = False

    def __init__(self, engine: NativeEngine, setup: Setup, request: ModelRequest) -> None:
        self._checkpoint = checkpoint = setup.checkpoint
        identity = checkpoint.fingerprint, effective_quantization(checkpoint, request.quantize), __version__
        store = KvStore(stored_kv.folder(), request.store_limit) if request.store_limit else None
        self.session = KvSession(engine, store, checkpoint.name, identity)
        self._context = engine.context
        # Unless a context was asked for, a pinned document may use the memory that the plan leaves spare.
        on_card = setup.placement.plan.spare_kv_bytes
        self._spare_bytes = (setup.placement.spare_bytes if on_card is None else on_card) * (request.context is None)

    def restore(
        self, tokens: Sequence[int], basis: Basis, progress: ProgressCallback | None, stop: Callable[[], bool]
    ) -> bool:
        try:
            self.session.hold(basis.document, reading(progress, stop))
        except Cancelled:
            return False
        self.session.restore(tokens)
        return True

    def save(self, sources: Sequence[str], length: int | None = None, provisional: bool = False) -> None:
        self.session.save(sources, length, provisional)

    def hold(self, document: Document, progress: ProgressCallback | None) -> Held:
        restored = self.session.hold(document, reading(progress))
        return Held(restored, self.session.backend.cache.allocated_bytes, self.session.unstored)

    def plan(self, wording: Wording, text: str, source: str, keep: float | None, scorer: str | None) -> Document | None:
        config = self._checkpoint.config
        longest = config.max_context - compression.conversation_room(config.max_context // 2)
        if exceeds(wording, text, longest) or len(tokens := wording.opening(text)) > longest:
            return None
        budget = self._budget(len(tokens))

        def recipe(share: float, chosen: str | None) -> compression.Recipe | None:
            rows = round(share * len(tokens))
            return compression.plan(len(tokens), rows, budget, chosen or compression.SCORERS[0], self.adapters)

        # With no share given, any stored form of the text will do.
        stored = self.session.stored(tokens) if keep is None else []
        again = ((name, recipe(header.kept, scorer or header.scorer)) for name, header in stored)
        found = next((each for name, each in again if each and self.session.name(tokens, each) == name), None)
        found = found or recipe(keep or self._storable_share(len(tokens)), scorer)
        if found and found.scorer and config.latent:
            if keep is None:
                return None
            raise InputError(f"{self._checkpoint.name} has latent attention, which is never evicted. Drop --kv-keep.")
        return Document(tokens, found, budget, wording.repetition, (source,)) if found else None

    @cached_property
    def adapters(self) -> list[Adapter]:
        return [] if self._checkpoint.config.mixture else restore_adapters.on_disk(self._checkpoint)

    @cached_property
    def _token_bytes(self) -> int:
        cache = self.session.backend.cache
        return cache.count * cache.head_bytes(4096) // 4096

    def _budget(self, tokens: int) -> int:
        """It doubles, so that a little more or less free memory leads to the same blocks, and so the same entry."""
        budget, most = self._context, self._context + self._spare_bytes // self._token_bytes
        while 2 * budget <= most and tokens + compression.conversation_room(budget) + budget // 16 > budget:
            budget *= 2
        return budget

    def _storable_share(self, tokens: int) -> float:
        store = self.session.store
        return min(0.75 * store.limit / (tokens * self._token_bytes), 1) if store and tokens > self._context else 1


def reading(progress: ProgressCallback | None, stop: Callable[[], bool] = lambda: False) -> Callable[[int, int], None]:
    """It raises Cancelled once `stop` is true."""
    report = counter(progress, "pin", "Reading the document", "tokens")

    def watch(done: int, total: int) -> None:
        report(done, total)
        if stop():
            raise Cancelled

    return watch


def exceeds(wording: Wording, text: str, limit: int) -> bool:
    count = 0
    for start in range(0, len(text) if len(text) > 4 * limit else 0, _COUNTED_CHARACTERS):
        count += len(wording.tokenizer.encode(text[start : start + _COUNTED_CHARACTERS])) - 4  # a cut may add some
        if count > limit:
            return True
    return False
