"""Text and records that need not fit in memory, on their way into a library.

They are compressed in batches, and beyond a small size go to a temporary file that has no name. So nothing of them
outlives the process, however it ends.
"""

import os
import pickle
import weakref
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Any, Generic, TypeVar

import zstandard

from edge_rag.index.records import valid_unicode

_MEMORY_BYTES = 1 << 18
_BATCH_ITEMS = 1024
_PIECE_CHARACTERS = 1 << 16
_PIECES_AT_HAND = 3

T = TypeVar("T")


class Scratch:
    """The file that one document's spools share, for one thread at a time.

    Give the library's `folder`: the system's temporary one may be in memory, or on a disk that is less private.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES, buffering=0, prefix=".edge-rag-", dir=folder)  # type: ignore[arg-type]  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, value: object) -> range:
        data = memoryview(zstandard.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1))
        start = self._file.seek(0, os.SEEK_END)
        place = range(start, start + len(data))
        while data:
            data = data[self._file.write(data) :]
        return place

    def get(self, place: range) -> Any:
        self._file.seek(place.start)
        return pickle.loads(zstandard.decompress(self._file.read(len(place))))


class Spool(Generic[T]):
    """A list that can only be added to and read through."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._batches: list[range] = []
        self._latest: list[T] = []

    def append(self, item: T) -> None:
        self._latest.append(item)
        if len(self._latest) == _BATCH_ITEMS:
            self._batches.append(self._scratch.put(self._latest))
            self._latest = []

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._batches) * _BATCH_ITEMS + len(self._latest)

    def __iter__(self) -> Iterator[T]:
        for place in self._batches:
            yield from self._scratch.get(place)
        yield from self._latest


class SpooledText:
    """A string that can only be added to and sliced. Slices are quick when they follow each other."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._pieces: list[range] = []
        self._at_hand: dict[int, str] = {}
        self._latest: list[str] = []
        self._length = 0

    def append(self, text: str) -> None:
        self._latest.append(valid_unicode(text))
        self._length += len(text)
        if self._length >= (len(self._pieces) + 1) * _PIECE_CHARACTERS:
            latest = "".join(self._latest)
            whole = len(latest) - len(latest) % _PIECE_CHARACTERS
            for start in range(0, whole, _PIECE_CHARACTERS):
                self._pieces.append(self._scratch.put(latest[start : start + _PIECE_CHARACTERS]))
            self._latest = [latest[whole:]]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> str:
        start, end, _ = span.indices(self._length)
        first, offset = divmod(start, _PIECE_CHARACTERS)
        pieces = map(self._piece, range(first, -(-end // _PIECE_CHARACTERS)))
        return "".join(pieces)[offset : offset + max(end - start, 0)]

    def _piece(self, number: int) -> str:
        if number == len(self._pieces):
            self._latest = ["".join(self._latest)]
            return self._latest[0]
        if number not in self._at_hand:
            if len(self._at_hand) == _PIECES_AT_HAND:
                del self._at_hand[next(iter(self._at_hand))]
            self._at_hand[number] = self._scratch.get(self._pieces[number])
        return self._at_hand[number]
