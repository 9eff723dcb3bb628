"""Codes and edges in the file, in pages of 256 chunk ids. kernels_cpu/search/ gives the layout of each.

Every write of a page stamps it with a new generation, so that a reader loads only what has changed.
"""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Literal
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from edge_rag.index.database import increase
from edge_rag.index.errors import Damage, decoding
from edge_rag.kernels_cpu._search import PAGE_SIZE

Codes = NDArray[np.uint8]

_BITMAP_BYTES = PAGE_SIZE // 8


def write_page(db: Connection, table: Literal["codes", "edges"], page: int, generation: int, data: bytes) -> None:
    db.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?)", (page, generation, crc32(data), data))


def verified(table: str, page: int, checksum: object, data: object) -> bytes:
    """Damaged codes would decode, and only make searches worse."""
    if not isinstance(data, bytes) or crc32(data) != checksum:
        raise Damage(f"page {page} of its {table}")
    return data


def _read_page(db: Connection, page: int, code_bytes: int) -> Codes:
    """A row for each id. Those not in use are zero, which no code's last byte is."""
    codes = np.zeros((PAGE_SIZE, code_bytes), np.uint8)
    if row := db.execute("SELECT checksum, data FROM codes WHERE page = ?", (page,)).fetchone():
        with decoding(f"page {page} of its codes"):
            data = np.frombuffer(verified("codes", page, *row), np.uint8)
            in_use = np.unpackbits(data[:_BITMAP_BYTES], bitorder="little").view(bool)
            codes[in_use] = data[_BITMAP_BYTES:].reshape(int(in_use.sum()), code_bytes)
    return codes


def _spans(first: int, count: int) -> Iterator[tuple[int, slice, slice]]:
    """Each page that a run of ids touches, with their slots in the page and their places in the run."""
    position = first
    while position < first + count:
        page, slot = divmod(position, PAGE_SIZE)
        length = min(PAGE_SIZE - slot, first + count - position)
        yield page, slice(slot, slot + length), slice(position - first, position - first + length)
        position += length


def read_codes(db: Connection, first: int, count: int, code_bytes: int) -> Codes:
    codes = np.empty((count, code_bytes), np.uint8)
    for page, slots, places in _spans(first, count):
        codes[places] = _read_page(db, page, code_bytes)[slots]
    return codes


def write_codes(db: Connection, first: int, codes: Codes) -> None:
    """Rows of zeros take ids out of use."""
    for page, slots, places in _spans(first, len(codes)):
        held = _read_page(db, page, codes.shape[1])
        held[slots] = codes[places]
        in_use = held[:, -1] != 0
        data = np.packbits(in_use, bitorder="little").tobytes() + held[in_use].tobytes()
        write_page(db, "codes", page, increase(db, "generation"), data)
