"""A compressed head's file.

The first page is the header: MAGIC, a little-endian 32-bit version, an XXH3-64 of the rest of the page, and a JSON
object padded with spaces. That holds the checkpoint's fingerprint, the `Record`, and an XXH3-64 of what follows the
header, which is `Factors.memory`.
"""

import json
import struct
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from edge_rag.runtime import stored_json
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.files import atomic_write
from edge_rag.runtime.head.check import Check
from edge_rag.runtime.head.factors import Factors, resident_bytes
from edge_rag.runtime.weights.disk import PAGE, DiskFile
from edge_rag.runtime.weights.memory import allocate

MAGIC = b"edge-rag arc head"
VERSION = 1  # a later one must take another file name
_START = struct.Struct(f"<{len(MAGIC)}sIQ")


class DamagedHead(ModelFault):
    pass


@dataclass(frozen=True)
class Record:
    tokens: int  # that it was fitted to
    text: str  # where they came from, in words
    check: Check


@dataclass(frozen=True)
class _Facts(Record):
    fingerprint: str
    checksum: int


class HeadFile:
    """Each method gives None if there is no head for this very checkpoint."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self._fingerprint = checkpoint.fingerprint
        self._shape = (checkpoint.graph.vocabulary, checkpoint.graph.width)

    def record(self) -> Record | None:
        """From the header alone."""
        try:
            with closing(DiskFile(self.path)) as file:
                header = self._header(file)
        except FileNotFoundError:
            return None
        return header[0] if header else None

    def load(self) -> tuple[Record, Factors] | None:
        try:
            with closing(DiskFile(self.path)) as file:
                if not (header := self._header(file)):
                    return None
                memory = allocate(file.size - PAGE, large_pages=True)
                file.read(PAGE, memory)
        except FileNotFoundError:
            return None
        if xxh3_64_intdigest(memory.data) != header[1]:
            raise self._damaged()
        return header[0], Factors(*self._shape, memory)

    def save(self, record: Record, factors: Factors) -> None:
        facts = {"fingerprint": self._fingerprint, "checksum": xxh3_64_intdigest(factors.memory.data), **asdict(record)}
        text = json.dumps(facts).encode().ljust(PAGE - _START.size)
        with atomic_write(self.path, sync=True) as file:
            file.write(_START.pack(MAGIC, VERSION, xxh3_64_intdigest(text)) + text)
            file.write(factors.memory.data)

    def _header(self, file: DiskFile) -> tuple[Record, int] | None:
        page = np.zeros(PAGE, np.uint8)
        file.read(0, page[: file.size])
        (magic, version, checksum), text = _START.unpack_from(page.data), page[_START.size :].tobytes()
        if (magic, version, checksum) != (MAGIC, VERSION, xxh3_64_intdigest(text)):
            raise self._damaged()
        if not (facts := stored_json.parse(_Facts, text)):
            raise self._damaged()
        if facts.fingerprint != self._fingerprint:
            return None
        if file.size != PAGE + resident_bytes(*self._shape):
            raise self._damaged()
        return Record(facts.tokens, facts.text, facts.check), facts.checksum

    def _damaged(self) -> DamagedHead:
        return DamagedHead(f"The compressed output head in {self.path} is damaged.")
