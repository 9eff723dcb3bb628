"""Moves one engine's KV cache to and from the store.

A pinned document is one entry, which becomes the cache's base. A prompt's entry holds only the rows that no other
had when it was written, so a conversation writes each token once, and a prompt is restored from a chain of them.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_rag.runtime.backends.base import KvBackend
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.engine import common_prefix
from edge_rag.runtime.kv.cache import Bytes
from edge_rag.runtime.kv.compression import Recipe, read_document
from edge_rag.runtime.kv.scoring import Repetition
from edge_rag.runtime.kv.store import VERSION, Damaged, Header, KvStore, Reader

Progress = Callable[[int, int], None]

FEWEST_TOKENS = 8  # that are worth a file
READ_FOR_ONE = 50  # tokens' rows that take no longer to read than one token takes to compute


@dataclass(frozen=True)
class Document:
    """All that is needed to make a base again, should its entry be gone."""

    tokens: list[int]
    recipe: Recipe
    budget: int  # of rows in a head, while it is held
    repetition: Repetition
    sources: tuple[str, ...]

    def longest(self, positions: int) -> int:
        """How many tokens a prompt that opens with it may have, with its answer."""
        return min(len(self.tokens) + self.budget - self.recipe.rows, positions - self.recipe.shift)


@dataclass(frozen=True)
class _Link:
    path: Path
    first: int  # the tokens after the base that it is wanted for
    end: int


class KvSession:
    """`identity` is whatever else changes the values: the weights, their quantization and the program's version."""

    def __init__(self, engine: NativeEngine, store: KvStore | None, model: str, identity: object) -> None:
        self.engine = engine
        self.store = store
        self._model = model
        backend = self.backend
        self._cache = backend.cache
        # An entry's name starts from this, so no back end finds one that it would read or continue differently.
        reader = backend.config, self._cache.kv_type, backend.device, backend.kernels + backend.identity
        self._identity = digest(VERSION, identity, *reader)
        self._context = engine.context
        self._base_name = ""
        self.unstored = ""  # why the last document that was read could not be stored

    @property
    def backend(self) -> KvBackend:
        return self.engine.kv_backend

    def stored(self, tokens: Sequence[int]) -> list[tuple[str, Header]]:
        """The name and header of each entry for a document, the most recently used first."""
        entries = self.store.entries(self._family(tokens)) if self.store else []
        return [(entry.path.stem, entry.header) for entry in entries if entry.header]

    def name(self, tokens: Sequence[int], recipe: Recipe) -> str:
        return self._family(tokens) + digest(recipe.key)

    def hold(self, document: Document | None, progress: Progress | None = None) -> bool:
        """Make `document` the cache's base, or with None, have no base. False if it had to be read by the model."""
        self._cache.budget = document.budget if document else self._context
        if document is None:
            if self._cache.base:
                self.engine.truncate(0)
            return True
        name = self.name(document.tokens, document.recipe)
        path = self.store.folder / f"{name}.kv" if self.store else None
        if not (found := bool(self._cache.base) and name == self._base_name):
            self._base_name = ""  # whatever an exception leaves in the cache is not the document before
            found = self._load_base(path, document)
        if not found:
            read_document(self.engine, self.backend, document.tokens, document.recipe, document.repetition, progress)
        self._base_name, self.unstored = name, ""
        if self.store and path:
            self.store.touch(path)
            if not path.exists():
                self._save_base(name, document)
        return found

    def restore(self, tokens: Sequence[int]) -> None:
        """Where the store continues the cache's part of `tokens`, add that in place of whatever follows."""
        base, have = self._cache.base, common_prefix(self.engine.tokens, tokens)
        if have < base:
            self.hold(None)
            base = have = 0
        for link in self._chain(tokens[base:], have - base):
            self.engine.truncate(base + link.first)
            try:
                self._load_link(link)
            except Damaged:
                return
            self.engine.assume(tokens[: base + link.end])

    def save(self, sources: Sequence[str], length: int | None = None, provisional: bool = False) -> None:
        """Store the first `length` tokens, less the base's. It never fails: at worst they are computed again."""
        tokens = self.engine.tokens[self._cache.base : length]
        chain = self._chain(tokens, 0, provisional)
        if provisional and len(tokens) - (chain[-1].end if chain else 0) >= FEWEST_TOKENS:
            chain = self._chain(tokens, 0, False)  # no entry rests on one that may go at any time
        start = chain[-1].end if chain else 0
        self._touch(chain)  # or the room for the new entry might be made by deleting these
        if self.store and len(tokens) - start >= FEWEST_TOKENS:
            header = Header(
                self._model, len(tokens), self._cache.count, start, sorted(set(sources)), provisional=provisional
            )
            firsts = self._cache.lengths(self._cache.base + start).ravel().tolist()
            with contextlib.suppress(OSError):
                name = self._prompt_family + digest(tokens, start)
                self._write(self.store, name, header, tokens, firsts, [len(tokens) - start] * len(firsts))
            self._touch(chain)

    def _touch(self, chain: Sequence[_Link]) -> None:
        """An entry is of no use without those before it, so they must outlast it."""
        for link in reversed(chain):
            assert self.store
            self.store.touch(link.path)

    @property
    def _prompt_family(self) -> str:
        return digest("prompt", self._identity, self._base_name if self._cache.base else "") + "-"

    def _family(self, tokens: Sequence[int]) -> str:
        return digest("document", self._identity, list(tokens)) + "-"

    def _chain(self, tokens: Sequence[int], have: int, provisional: bool = True) -> list[_Link]:
        """The entries that continue the first `have` of `tokens` furthest, with or without the provisional ones."""
        if not self.store or len(tokens) - have < FEWEST_TOKENS:
            return []
        matches = []
        for entry in self.store.entries(self._prompt_family):
            if entry.header and (provisional or not entry.header.provisional):
                with contextlib.suppress(Damaged), self.store.read(entry.path) as reader:
                    matches.append((common_prefix(reader.tokens, tokens), entry.header, entry.path))
        chain: list[_Link] = []
        while useful := [
            (end, header.start - header.tokens, path)
            for end, header, path in matches
            if header.start <= have and (end - have) * READ_FOR_ONE >= header.tokens - header.start
        ]:
            end, _, path = max(useful)
            chain.append(_Link(path, have, end))
            have = end
        return chain

    def _load_link(self, link: _Link) -> None:
        assert self.store
        cache = self._cache
        cache.reserve(cache.base + link.first, link.end - link.first)
        with self.store.read(link.path) as reader:
            start = len(reader.tokens) - reader.rows[0]
            if len(reader.rows) != cache.count or set(reader.rows) != {reader.rows[0]} or not 0 <= start <= link.first:
                raise Damaged
            rows = range(link.first - start, link.end - start)
            firsts = cache.lengths(cache.base + link.first).ravel().tolist()
            for head, stored in enumerate(self._heads(reader)):
                cache.write(head, firsts[head], stored, reader.rows[head], rows)

    def _load_base(self, path: Path | None, document: Document) -> bool:
        if not (self.store and path and path.exists()):
            return False
        tokens, recipe = document.tokens, document.recipe
        self.engine.truncate(0)
        self._cache.clear()
        try:
            with self.store.read(path) as reader:
                sound = len(reader.rows) == self._cache.count and min(reader.rows) > 0
                if not sound or reader.tokens != tokens or sum(reader.rows) > recipe.rows * self._cache.count:
                    raise Damaged
                self._cache.load(self._heads(reader), reader.rows, len(tokens), recipe.shift)
        except Damaged:
            return False
        self.engine.assume(tokens)
        return True

    def _save_base(self, name: str, document: Document) -> None:
        assert self.store
        tokens, recipe = document.tokens, document.recipe
        header = Header(self._model, len(tokens), self._cache.count, 0, list(document.sources), True)
        header = replace(header, kept=recipe.kept, scorer=recipe.scorer, restore_tokens=recipe.shift)
        rows = self._cache.lengths(len(tokens)).ravel().tolist()
        try:
            if not self._write(self.store, name, header, tokens, [0] * len(rows), rows):
                self.unstored = "it is larger than the store's limit"
        except OSError as error:
            self.unstored = f"{self.store.folder}: {error.strerror}"

    def _heads(self, reader: Reader) -> Iterator[Bytes]:
        """Each head of an entry, in one buffer that the next overwrites. The checksum is checked after the last."""
        buffer = np.empty(max(map(self._cache.head_bytes, set(reader.rows))), np.uint8)
        for rows in reader.rows:
            memory = buffer[: self._cache.head_bytes(rows)]
            reader.read_into(memory.data)
            yield memory
        reader.finish()

    def _write(
        self, store: KvStore, name: str, header: Header, tokens: Sequence[int], firsts: list[int], rows: list[int]
    ) -> Path | None:
        heads = (self._cache.read(head, *place).data for head, place in enumerate(zip(firsts, rows, strict=True)))
        return store.write(name, header, tokens, rows, heads, sum(map(self._cache.head_bytes, rows)))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
