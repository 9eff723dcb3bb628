"""The header of one GGUF file: its metadata and where its tensors lie.

A header is mostly the vocabulary: 300,000 strings in a large one. They are located with array operations and become
Python objects only on request.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint.settings import (
    LARGEST_HEADER,
    Settings,
    damaged,
    quoted,
    require_file,
    truncated,
    unsupported,
)
from edge_rag.runtime.errors import ModelFault

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PREFIX = 8  # a string is its length in 8 bytes, then its UTF-8
_PIECE = 1 << 18  # bytes read or scanned at a time
_MOST_ENTRIES = 1 << 16  # keys, and tensors
_MOST_STRINGS = 1 << 21  # in all arrays together


@dataclass(frozen=True, repr=False, eq=False)
class StringArray:
    data: bytes  # as in the file, length prefixes included
    starts: NDArray[np.int64]  # of each prefix

    def __len__(self) -> int:
        return len(self.starts)

    def __repr__(self) -> str:
        return f"<{len(self)} strings>"

    def to_list(self) -> list[bytes]:
        if not len(self):
            return []
        # UTF-8 never holds 0xFF, so with that in place of each prefix, one split makes all the strings.
        marked = np.frombuffer(self.data, np.uint8).copy()
        for index in range(_PREFIX):
            marked[self.starts + index] = 0xFF
        if np.count_nonzero(marked == 0xFF) == _PREFIX * len(self):
            return marked[_PREFIX:].tobytes().split(b"\xff" * _PREFIX)
        starts = self.starts.tolist()
        return [self.data[start + _PREFIX : end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # NumPy's order
    type_id: int
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    settings: Settings
    tensors: list[TensorEntry]
    data: bytes


class _Cursor:
    """Reads no further than it must, and checks every length against the file before it allocates."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.file = file
        self.size = path.stat().st_size
        self.data = bytearray()
        self.position = 0
        self.strings_left = _MOST_STRINGS

    def load(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > self.size:
            raise truncated(self.path)
        if end > LARGEST_HEADER:
            raise damaged(self.path, f"its header is larger than {LARGEST_HEADER >> 20} MB")
        self.data += self.file.read(end - len(self.data) + _PIECE)
        if end > len(self.data):
            raise truncated(self.path)

    def skip(self, count: int) -> int:
        start = self.position
        self.position += count
        self.load(self.position)
        return start

    def take(self, count: int) -> bytes:
        start = self.skip(count)
        return bytes(self.data[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            if kind in _NUMBERS:
                dtype = np.dtype("<" + _NUMBERS[kind])
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
            if kind == _STRING:
                return self.strings(count)
        raise damaged(self.path, f"its metadata holds a value of the unknown type {kind}")

    def strings(self, count: int) -> StringArray:
        self.strings_left -= count
        if self.strings_left < 0:
            raise damaged(self.path, f"it claims a list of {count:,} strings")
        first = self.position
        starts = np.empty(count, np.int64)
        done = 0
        while done < count:
            # Guess where the strings of the next piece lie, and follow the true lengths through the guesses. Each
            # run of guesses that lead from one to the next is taken whole; any other string is stepped over alone.
            piece_end = min(self.position + min(_PIECE, 64 * (count - done)), self.size)
            guesses, ends = self._guess_strings(piece_end) if count - done > 64 else (starts[:0], starts[:0])
            run_ends = np.append(np.flatnonzero(ends[:-1] != guesses[1:]) + 1, len(guesses))
            while True:
                index = int(guesses.searchsorted(self.position))
                if index < len(guesses) and guesses[index] == self.position:
                    length = min(int(run_ends[run_ends.searchsorted(index, "right")]) - index, count - done)
                    starts[done : done + length] = guesses[index : index + length]
                    done += length
                    self.skip(int(ends[index + length - 1]) - self.position)
                else:
                    starts[done] = self.position
                    done += 1
                    self.skip(self.number("Q"))
                if done == count or self.position >= piece_end:
                    break
        return StringArray(bytes(self.data[first : self.position]), starts - first)

    def _guess_strings(self, end: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Starts and ends of what look like strings of 1 to 255 bytes: a byte that is not zero, then seven that are."""
        self.load(end)
        piece = np.frombuffer(self.data[self.position : end], np.uint8)
        zero = piece == 0
        two = zero[:-1] & zero[1:]
        four = two[:-2] & two[2:]
        seven = four[:-3] & four[3:]
        found = np.flatnonzero(seven[1:] & ~zero[: max(len(seven) - 1, 0)]).astype(np.int64)
        return found + self.position, found + self.position + _PREFIX + piece[found]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dimensions = self.string(), self.number("I")
        if not 1 <= dimensions <= 4:
            raise damaged(self.path, f"the tensor {quoted(name)} claims {dimensions} dimensions")
        shape = tuple(self.number("Q") for _ in range(dimensions))[::-1]
        return name, shape, self.number("I"), self.number("Q")


def read_header(path: Path) -> Header:
    with require_file(path).open("rb") as file:
        start = file.read(64)
        if not start.startswith(b"GGUF"):
            what = "a Git LFS pointer, not" if start.startswith(b"version https://git-lfs") else "not"
            raise ModelFault(
                f"{path} is {what} a GGUF file. Give a whole .gguf file, or a folder with config.json and safetensors."
            )
        file.seek(0)
        cursor = _Cursor(path, file)
        cursor.skip(4)
        version = cursor.number("I")
        if version not in (2, 3):
            what = "big-endian numbers" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise unsupported(path, what, "Use a little-endian file of version 2 or 3.")
        tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise damaged(path, f"it claims {tensor_count:,} tensors and {key_count:,} settings")
        values = {cursor.string(): cursor.value() for _ in range(key_count)}
        entries = [cursor.tensor() for _ in range(tensor_count)]
    if len(values) < key_count:
        raise damaged(path, "a setting occurs twice")

    settings = Settings(path, values)
    alignment = settings.count("general.alignment", 32)
    if alignment & (alignment - 1):
        raise settings.invalid("general.alignment")
    if any(offset % alignment for *_, offset in entries):
        raise damaged(path, "a tensor is not aligned")
    data_start = cursor.position + -cursor.position % alignment
    tensors = [TensorEntry(name, shape, type_id, data_start + offset) for name, shape, type_id, offset in entries]
    return Header(settings, tensors, bytes(cursor.data[: cursor.position]))
