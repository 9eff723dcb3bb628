"""A document's text, stored once, in zstd blocks that each hold a run of whole chunks.

A block is a line of JSON and then its text, in UTF-8. The JSON is `[start, sections, chunks]`: where the block starts
in the document's text; each section as `[start, length, title, locator]`; and each chunk as
`[section number, start, length, lines, context]`. The starts of sections and chunks count from the block's.

There is no trained dictionary: it would save an eighth, but it is made of pieces of text that `remove` must wipe.
"""

import json
from collections.abc import Iterator, Sequence
from sqlite3 import Connection
from typing import Any, get_type_hints

import zstandard

from edge_rag.index.chunking import Chunk
from edge_rag.index.database import MOST_CHUNKS
from edge_rag.index.errors import Damage, decoding, expect
from edge_rag.index.records import Locator, Section

_BLOCK_CHARACTERS = 60_000
_LEVEL = 12
_LOCATOR_FIELDS = get_type_hints(Locator) | {"headings": list}
_PLACES = range(1 << 48)


class Block:
    def __init__(self, first_chunk: int, data: bytes) -> None:
        self.first_chunk = first_chunk
        self._what = f"the text of chunk {first_chunk}"
        with decoding(self._what):
            try:
                # Streaming does not trust the frame for the size to allocate, and cannot be cut short unseen.
                stream = zstandard.ZstdDecompressor().decompressobj()
                header, _, text = stream.decompress(data).partition(b"\n")
            except zstandard.ZstdError as error:
                raise Damage(self._what) from error
            if not stream.eof:
                raise Damage(self._what)
            self.text = text.decode()
            self._start, self._sections, self._chunks = json.loads(header)
            self.ids = range(first_chunk, first_chunk + len(self._chunks))

    def chunk(self, id: int) -> tuple[Chunk, str]:
        """A chunk and its text."""
        with decoding(self._what):
            number, start, length, lines, context = self._chunks[id - self.first_chunk]
            offset, size, title, places = self._sections[number]
            expect(self._what, (start, length, lines, context), *[_PLACES] * 4)
            expect(self._what, (self._start, offset, size, title), _PLACES, int, _PLACES, str)
            expect(self._what, list(places.values()), *(_LOCATOR_FIELDS[name] for name in places))
            "".join((title, *places.get("headings", ()))).encode()  # raises unless all are valid text
            locator = Locator(**places | {"headings": tuple(places.get("headings", ()))})
        section = Section(self._start + offset, self._start + offset + size, locator, title)
        chunk = Chunk(section, self._start + start, self._start + start + length, lines, context)
        return chunk, self.text[start : start + length]

    def text_after(self, id: int) -> str:
        """What lies between a chunk and the next."""
        end = self.chunk(id + 1)[0].start - self._start if id + 1 in self.ids else None
        return self.text[self.chunk(id)[0].end - self._start : end]


def block_of(db: Connection, chunk: int) -> Block:
    query = "SELECT first_chunk, data FROM blocks WHERE first_chunk <= ? ORDER BY first_chunk DESC LIMIT 1"
    if row := db.execute(query, (chunk,)).fetchone():
        return Block(*row)
    raise Damage(f"the text of chunk {chunk}")


def id_limit(db: Connection) -> int:
    """No sound document has an id beyond this, since every chunk has a character. It bounds what is allocated."""
    last_block: int = db.execute("SELECT max(first_chunk) FROM blocks").fetchone()[0] or 0
    return min(last_block + _BLOCK_CHARACTERS, MOST_CHUNKS)


def read_blocks(db: Connection, ids: range) -> Iterator[Block]:
    query = "SELECT first_chunk, data FROM blocks WHERE first_chunk >= ? AND first_chunk < ? ORDER BY first_chunk"
    return (Block(*row) for row in db.execute(query, (ids.start, ids.stop)))


def write_blocks(db: Connection, first_chunk: int, text: str, chunks: Sequence[Chunk]) -> None:
    """A document with no chunk still has one block."""
    compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
    first = start = 0
    for following in range(1, max(len(chunks), 1) + 1):
        last = following >= len(chunks)
        if last or chunks[following].end - start > _BLOCK_CHARACTERS:
            end = len(text) if last else chunks[following].start
            data = compressor.compress(f"{_header(start, chunks[first:following])}\n{text[start:end]}".encode())
            db.execute("INSERT INTO blocks VALUES (?, ?)", (first_chunk + first, data))
            first, start = following, end


def _header(start: int, chunks: Sequence[Chunk]) -> str:
    sections: list[Any] = []
    rows = []
    section = None
    for chunk in chunks:
        if chunk.section is not section:
            section = chunk.section
            places = {
                name: value for name in _LOCATOR_FIELDS if (value := getattr(section.locator, name)) not in (None, ())
            }
            sections.append([section.start - start, section.end - section.start, section.title, places])
        rows.append([len(sections) - 1, chunk.start - start, chunk.end - chunk.start, chunk.lines, chunk.context])
    return json.dumps([start, sections, rows], ensure_ascii=False, separators=(",", ":"))
