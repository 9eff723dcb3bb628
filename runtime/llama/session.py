"""Moves the llama.cpp engine's cache to and from the store.

An entry is a whole cache, since llama.cpp reads no less. Its "heads" are llama.cpp's state and then each snapshot of a
recurrent model, its "rows" are their numbers of tokens, and their sizes come first, in 64 bits each. llama.cpp sees
none of it until the checksum has passed.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_rag.runtime.engine import common_prefix
from edge_rag.runtime.kv.session import FEWEST_TOKENS, READ_FOR_ONE, digest
from edge_rag.runtime.kv.store import VERSION, Damaged, Header, KvStore, Reader
from edge_rag.runtime.llama.engine import SNAPSHOTS, LlamaEngine, Snapshots, reach

PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class _Match:
    path: Path
    held: int  # tokens in the entry
    shared: int  # with the prompt
    usable: int
    provisional: bool


class LlamaSession:
    """`identity` is whatever else changes the values, such as the program's version."""

    def __init__(self, engine: LlamaEngine, store: KvStore | None, model: str, identity: object) -> None:
        self.engine = engine
        self.store = store
        self._model = model
        self._identity = digest("llama", VERSION, identity, engine.identity)
        self._prompts = digest("prompt", self._identity) + "-"
        self.unstored = ""  # why the last document that was read could not be stored
        self._last_held = ""

    def restore(self, tokens: Sequence[int]) -> None:
        """Take the entry that shares the most with `tokens`, if that is worth its reading."""
        have, matches = self._have(tokens), self._matches(tokens)
        for match in matches:
            gain = match.usable - have
            if gain >= FEWEST_TOKENS and gain * READ_FOR_ONE >= match.held and self._load(match.path):
                break
        self.engine.expect_parting(max((match.shared for match in matches), default=0))

    def save(self, sources: Sequence[str], provisional: bool = False) -> None:
        """It never fails: at worst the tokens are computed again."""
        tokens = self.engine.tokens
        matches = [match for match in self._matches(tokens) if provisional or not match.provisional]
        stored = max((match.usable for match in matches if match.usable * READ_FOR_ONE >= match.held), default=0)
        if self.store and len(tokens) - stored >= FEWEST_TOKENS:
            with contextlib.suppress(OSError):
                written = self._write(self.store, self._prompts + digest(tokens), sources, provisional=provisional)
                for match in matches if written and not provisional and not self.engine.is_recurrent else ():
                    if match.shared == match.held < len(tokens):
                        match.path.unlink()

    def hold(self, tokens: Sequence[int], sources: Sequence[str], progress: Callable[[int, int], None]) -> bool:
        """Have the cache open with a document. False if it had to be read by the model."""
        engine, store, name = self.engine, self.store, digest("document", self._identity, list(tokens))
        path = store.folder / f"{name}.kv" if store else None
        found = self._have(tokens) == len(tokens) or bool(path and path.exists() and self._load(path))
        if not found:
            engine.truncate(0)
            engine.extend(tokens, 0, lambda share: progress(int(share * len(tokens)), len(tokens)))
        if found and name == self._last_held and self.unstored:
            return found  # trying again would cost the conversation that follows it in the cache
        self._last_held, self.unstored = name, ""
        if store and path and not path.exists():
            engine.truncate(len(tokens))
            try:
                if not self._write(store, name, sources, pinned=True):
                    self.unstored = "it is larger than the store's limit"
            except OSError as error:
                self.unstored = f"{store.folder}: {error.strerror}"
        elif store and path:
            store.touch(path)
        if len(engine.tokens) == len(tokens):
            engine.truncate(len(tokens))  # for a snapshot
        return found

    def _have(self, tokens: Sequence[int]) -> int:
        return self.engine.reach(common_prefix(self.engine.tokens, tokens))

    def _matches(self, tokens: Sequence[int]) -> list[_Match]:
        """The most useful first."""
        matches = []
        for entry in self.store.entries(self._prompts) if self.store else []:
            assert self.store
            if entry.header:
                with contextlib.suppress(Damaged), self.store.read(entry.path) as reader:
                    held, shared = len(reader.tokens), common_prefix(reader.tokens, tokens)
                    usable = reach(shared, held, reader.rows[1:] if self.engine.is_recurrent else None)
                    matches.append(_Match(entry.path, held, shared, usable, entry.header.provisional))
        return sorted(matches, key=lambda match: (-match.usable, match.held))

    def _load(self, path: Path) -> bool:
        store = self.store
        assert store
        try:
            with _scratch_file(store) as state:
                with store.read(path) as reader:
                    snapshots = _unpack(reader, state, path.stat().st_size)
                    if snapshots is None:
                        return False
                    if not self.engine.read_state(state, reader.tokens, snapshots):
                        raise Damaged
                store.touch(path)
                return True
        except (Damaged, OSError):
            return False

    def _write(
        self, store: KvStore, name: str, sources: Sequence[str], pinned: bool = False, provisional: bool = False
    ) -> Path | None:
        engine = self.engine
        if engine.state_bytes() > store.limit:
            return None
        with _scratch_file(store) as state:
            if not engine.write_state(state):
                raise OSError(0, "llama.cpp could not write there")
            sizes = np.array([state.stat().st_size, *map(len, engine.snapshots.values())], "<i8")

            def pieces() -> Iterator[memoryview]:
                yield sizes.data
                with state.open("rb") as file:
                    while piece := file.read(PIECE_BYTES):
                        yield memoryview(piece)
                yield from (snapshot.data for snapshot in engine.snapshots.values())

            header = Header(
                self._model, len(engine.tokens), len(sizes), 0, sorted(set(sources)), pinned, provisional=provisional
            )
            rows = [len(engine.tokens), *engine.snapshots]
            return store.write(name, header, engine.tokens, rows, pieces(), sizes.nbytes + int(sizes.sum()))


def _unpack(reader: Reader, state: Path, entry_bytes: int) -> Snapshots | None:
    """Copy llama.cpp's state to a file, and check it all. None if the disk is full, which is not damage."""
    if not 1 <= len(reader.rows) <= 1 + SNAPSHOTS:
        raise Damaged
    numbers = np.empty(len(reader.rows), "<i8")
    reader.read_into(numbers.data)
    size, *others = sizes = numbers.tolist()
    if min(sizes) < 0 or sum(sizes) > entry_bytes:
        raise Damaged
    buffer = memoryview(bytearray(PIECE_BYTES))
    try:
        with state.open("wb") as file:
            for start in range(0, size, PIECE_BYTES):
                reader.read_into(piece := buffer[: size - start])
                file.write(piece)
    except OSError:
        return None
    snapshots = {count: np.empty(size, np.uint8) for count, size in zip(reader.rows[1:], others, strict=True)}
    for snapshot in snapshots.values():
        reader.read_into(snapshot.data)
    reader.finish()
    return snapshots


@contextlib.contextmanager
def _scratch_file(store: KvStore) -> Iterator[Path]:
    """As private as an entry. The store clears it away if this process dies."""
    store.folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", dir=store.folder)
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
