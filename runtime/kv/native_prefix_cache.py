"""The native engine's prefix cache.

A pinned document is one entry, which becomes the cache's base. A prompt's entry holds only the rows that no other
had when it was written, so a conversation writes each token once, and a prompt is restored from a chain of them.

With windows or recurrent states, a snapshot's parts precede the heads, and its earliest position follows their rows.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain as chained
from pathlib import Path

import numpy as np

from edge_rag.runtime.backends.base import Backend
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.engine import common_prefix
from edge_rag.runtime.errors import InputFault
from edge_rag.runtime.kv import compression
from edge_rag.runtime.kv.adapter import Adapter
from edge_rag.runtime.kv.bounded import LEEWAY, Snapshot
from edge_rag.runtime.kv.cache import Bytes
from edge_rag.runtime.kv.compression import Recipe, read_document
from edge_rag.runtime.kv.prefix_cache import FEWEST_TOKENS, READ_FOR_ONE, Document, Label, PrefixCache, Progress, digest
from edge_rag.runtime.kv.store import VERSION, Damaged, Header, KvStore, Reader


@dataclass(frozen=True)
class Link:
    path: Path
    first: int  # the tokens after the base that it is wanted for
    end: int


class NativePrefixCache(PrefixCache):
    """`identity` is whatever else changes the values: the weights, their quantization and the program's version.

    A pinned document may take `spare_bytes` beyond the engine's context. `adapters` are asked for on first use.
    """

    def __init__(
        self,
        engine: NativeEngine,
        store: KvStore | None,
        model: str,
        identity: object,
        spare_bytes: int = 0,
        adapters: Callable[[], Sequence[Adapter]] = tuple,
    ) -> None:
        super().__init__(store, model)
        self.engine, self._spare_bytes, self.adapters = engine, spare_bytes, cache(adapters)
        backend = self.backend
        self._cache = backend.cache
        # An entry's name starts from this, so no back end finds one that it would read or continue differently.
        reader = backend.graph, self._cache.kv_type, backend.device, backend.kernels + backend.identity
        self._identity = digest(VERSION, identity, *reader)
        self._context = engine.context
        self._base_name = ""
        positions = backend.graph.max_context
        self.longest_document = positions - compression.conversation_room(positions // 2)

    @property
    def backend(self) -> Backend:
        return self.engine.backend

    def plan(self, tokens: list[int], keep: float | None, scorer: str | None) -> tuple[Recipe, int] | None:
        budget = self._budget(len(tokens))

        def recipe(share: float, chosen: str | None) -> Recipe | None:
            rows = round(share * len(tokens))
            return compression.plan(len(tokens), rows, budget, chosen or compression.SCORERS[0], self.adapters())

        # With no share given, any stored form of the text will do.
        for entry in self.store.entries(self._family(tokens)) if self.store and keep is None else ():
            found = entry.header and recipe(entry.header.kept, scorer or entry.header.scorer)
            if found and self.name(tokens, found) == entry.path.stem:
                return found, budget
        found = recipe(keep or self._storable_share(len(tokens)), scorer)
        if found and found.scorer and self.backend.graph.mla:
            if keep is None:
                return None
            raise InputFault(f"{self._model} has latent attention (MLA), which is never evicted. Drop --kv-keep.")
        return (found, budget) if found else None

    def remarks(self, recipe: Recipe | None) -> list[str]:
        if not recipe or not recipe.scorer or recipe.adapter:
            return []
        if self.adapters():
            return ["Eviction ran alone: the RestoreKV adapter is not meant for this share or scorer."]
        return [f"{self._model} has no RestoreKV adapter, so eviction ran alone. `edge-rag train-restore` makes one."]

    def held_bytes(self) -> int:
        return self._cache.allocated_bytes

    def name(self, tokens: Sequence[int], recipe: Recipe) -> str:
        return self._family(tokens) + digest(recipe.key)

    def hold(self, document: Document | None, progress: Progress | None = None) -> bool:
        self._cache.budget = document.budget if document else self._context
        if document is None:
            if self._cache.base:
                self.engine.truncate(0)
            return True
        name = self.name(document.tokens, document.recipe)
        path = self.store.path(name) if self.store else None
        if not (found := bool(self._cache.base) and name == self._base_name):
            self._base_name = ""  # whatever an exception leaves in the cache is not the document before
            found = self._load_base(path, document)
        if not found:
            read_document(self.engine, self.backend, document.tokens, document.recipe, document.repetition, progress)
        self._base_name = name
        self._keep_document(name, lambda store: self._save_base(store, name, document))
        return found

    def restore(self, tokens: Sequence[int]) -> None:
        """Where the store continues the cache's part of `tokens`, add that in place of whatever follows."""
        base, have = self._cache.base, common_prefix(self.engine.tokens, tokens)
        if have < base:
            self.hold(None)
            base = have = 0
        for link in self._chain(tokens[base:], self.engine.reach(have) - base):
            self.engine.truncate(base + link.first)
            try:
                snapshot = self._load_link(link)
            except Damaged:
                return
            self.engine.assume(tokens[: base + link.end], snapshot)

    def save(self, label: Label, length: int | None = None) -> None:
        tokens = self.engine.tokens[self._cache.base : length]
        chain = self._chain(tokens, 0, label.provisional)
        if label.provisional and len(tokens) - (chain[-1].end if chain else 0) >= FEWEST_TOKENS:
            chain = self._chain(tokens, 0, False)  # no entry rests on one that may go at any time
        start = chain[-1].end if chain else 0
        self._touch(chain)  # or the room for the new entry might be made by deleting these
        if self.store and len(tokens) - start >= FEWEST_TOKENS:
            header = self._header(label, len(tokens), self._cache.count, start)
            firsts = self._cache.lengths(self._cache.base + start).ravel().tolist()
            with contextlib.suppress(OSError):
                name = self._prompt_family + digest(tokens, start)
                self._write(self.store, name, header, tokens, firsts, [len(tokens) - start] * len(firsts), 0)
            self._touch(chain)

    @cached_property
    def _token_bytes(self) -> int:
        return self._cache.count * self._cache.head_bytes(4096) // 4096

    def _budget(self, tokens: int) -> int:
        """It doubles, so that a little more or less free memory leads to the same blocks, and so the same entry."""
        budget, most = self._context, self._context + self._spare_bytes // self._token_bytes
        while 2 * budget <= most and tokens + compression.conversation_room(budget) + budget // 16 > budget:
            budget *= 2
        return budget

    def _storable_share(self, tokens: int) -> float:
        store = self.store
        return min(0.75 * store.limit / (tokens * self._token_bytes), 1) if store and tokens > self._context else 1

    def _touch(self, chain: Sequence[Link]) -> None:
        """An entry is of no use without those before it, so they must outlast it."""
        for link in reversed(chain):
            assert self.store
            self.store.touch(link.path)

    @property
    def _prompt_family(self) -> str:
        return digest("prompt", self._identity, self._base_name if self._cache.base else "") + "-"

    def _family(self, tokens: Sequence[int]) -> str:
        return digest("document", self._identity, list(tokens)) + "-"

    def _chain(self, tokens: Sequence[int], have: int, provisional: bool = True) -> list[Link]:
        """The entries that continue the first `have` of `tokens` furthest, with or without the provisional ones."""
        if not self.store or len(tokens) - have < FEWEST_TOKENS:
            return []
        entries = self._prompts(self._prompt_family, tokens)
        matches = [(end, header, path) for path, header, _, end in entries if provisional or not header.provisional]
        chain: list[Link] = []
        while useful := [
            (end, header.start - header.tokens, path)
            for end, header, path in matches
            if header.start <= have and (end - have) * READ_FOR_ONE >= header.tokens - header.start
        ]:
            end, _, path = max(useful)
            chain.append(Link(path, have, end))
            have = end
        return chain

    def _load_link(self, link: Link) -> Snapshot | None:
        assert self.store
        cache = self._cache
        cache.reserve(cache.base + link.first, link.end - link.first)
        with self.store.read(link.path) as reader:
            snapshot, start = self._snapshot(reader, cache.base), len(reader.tokens) - reader.rows[0]
            if len(reader.rows) != cache.count or set(reader.rows) != {reader.rows[0]} or not 0 <= start <= link.first:
                raise Damaged
            rows = range(link.first - start, link.end - start)
            firsts = cache.lengths(cache.base + link.first).ravel().tolist()
            for head, stored in enumerate(self._heads(reader)):
                cache.write(head, firsts[head], stored, reader.rows[head], rows)
        return snapshot

    def _load_base(self, path: Path | None, document: Document) -> bool:
        if not (self.store and path and path.exists()):
            return False
        tokens, recipe = document.tokens, document.recipe
        self.engine.truncate(0)
        self._cache.clear()
        try:
            with self.store.read(path) as reader:
                snapshot = self._snapshot(reader, 0)
                sound = len(reader.rows) == self._cache.count and min(reader.rows) > 0
                if not sound or reader.tokens != tokens or sum(reader.rows) > recipe.rows * self._cache.count:
                    raise Damaged
                self._cache.load(self._heads(reader), reader.rows, len(tokens), recipe.shift)
        except Damaged:
            return False
        self.engine.assume(tokens, snapshot)
        return True

    def _save_base(self, store: KvStore, name: str, document: Document) -> Path | None:
        tokens, recipe = document.tokens, document.recipe
        how = {"pinned": True, "kept": recipe.kept, "scorer": recipe.scorer, "restore_tokens": recipe.shift}
        header = self._header(document.label, len(tokens), self._cache.count, 0, **how)
        rows = self._cache.lengths(len(tokens)).ravel().tolist()
        return self._write(store, name, header, tokens, [0] * len(rows), rows, len(tokens))

    def _snapshot(self, reader: Reader, base: int) -> Snapshot | None:
        """The entry's, if the model has any. `reader` is left with the heads alone."""
        if not (state := self.backend.bounded):
            return None
        earliest, position = reader.rows.pop(), base + len(reader.tokens)
        if not (reader.rows and max(position - max(LEEWAY, self.backend.graph.window), 0) <= earliest <= position):
            raise Damaged
        parts = [np.empty(size, np.uint8) for size in state.part_sizes(earliest, position)]
        for part in parts:
            reader.read_into(part.data)
        return Snapshot(earliest, position, parts)

    def _heads(self, reader: Reader) -> Iterator[Bytes]:
        """Each head of an entry, in one buffer that the next overwrites. The checksum is checked after the last."""
        buffer = np.empty(max(map(self._cache.head_bytes, set(reader.rows))), np.uint8)
        for rows in reader.rows:
            memory = buffer[: self._cache.head_bytes(rows)]
            reader.read_into(memory.data)
            yield memory
        reader.finish()

    def _write(
        self,
        store: KvStore,
        name: str,
        header: Header,
        tokens: Sequence[int],
        firsts: list[int],
        rows: list[int],
        end: int,
    ) -> Path | None:
        """Any snapshot is of the first `end` tokens."""
        heads = (self._cache.read(head, *place).data for head, place in enumerate(zip(firsts, rows, strict=True)))
        size = sum(map(self._cache.head_bytes, rows))
        if not self.backend.bounded:
            return store.write(name, header, tokens, rows, heads, size)
        snapshot, header = self.engine.snapshot(end), replace(header, heads=header.heads + 1)
        parts, size = chained((part.data for part in snapshot.parts), heads), size + sum(map(len, snapshot.parts))
        return store.write(name, header, tokens, [*rows, snapshot.earliest], parts, size)
