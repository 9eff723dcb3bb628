"""Cuts a document into chunks that fit the embedder's window.

A cut falls on the strongest break (paragraph, sentence, line, clause, word) in the second half of the window. Equal
breaks are told apart by a hash of the text before them and not by their position, so after an edit the cuts soon fall
where they fell before, and the later chunks need no embedding.

No cut falls within a table's row. A row that overflows the window is a chunk of its own, whose end only the keywords
and the reranker see. Past twice the window, it is cut between cells, and each later piece is headed by its first cell.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from zlib import crc32

from edge_rag.index.records import Document, Embedder, Locator, RowSpan, Section, Text

# An English embedder reads a long run of Thai as one unknown token, so chunks are bounded in characters too.
_CHARACTERS_A_TOKEN = 8
_CHUNKS_A_SLAB = 8
_WINDOWS_A_ROW = 2
_LEAD_CHARACTERS = 80
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"\n[ \t\r]*\n",
        r"""[.!?][)"'”’]?[ \t\r]*\n""",
        r"""[.!?][)"'”’]?\s(?![a-z0-9])|[。！？।؟][」』”）]?""",
        r"\n",
        r"[;:,]\s|[，；、،]",
        r"\s",
        r"\W",
    )
]
_VISIBLE = re.compile(r"\S")


@dataclass(frozen=True, slots=True)
class Chunk:
    """The span `start:end` of a document's text, which starts `lines` line breaks into its section.

    The embedder reads it after the first `context` characters of its section's title and headings. If it starts within
    a row, `lead` is that row's first cell, and counts as a last heading.
    """

    section: Section
    start: int
    end: int
    lines: int
    context: int
    lead: str = ""

    def heading(self, title: str, text: str) -> str:
        """The title and headings, less those with which the chunk's own `text` opens."""
        opening = text[:300].lstrip("# ")
        names = dict.fromkeys((self.section.title or title, *self.section.locator.headings, self.lead))
        return " > ".join(name for name in names if name and not opening.startswith(name[:256]))

    def reading(self, title: str, text: str) -> str:
        """What the embedder reads."""
        heading = self.heading(title, text)[: self.context]
        return f"{heading}\n{text}" if heading else text

    def locator(self, text: str) -> Locator:
        locator = self.section.locator.narrowed(self.lines, self.lines + text.count("\n"))
        if locator.last_page is not None and self.end < self.section.end:
            locator = replace(locator, last_page=None)
        return replace(locator, headings=(*locator.headings, self.lead)) if self.lead else locator


def cut(document: Document, embedder: Embedder, window: int) -> Iterator[Chunk]:
    """Every visible character of every section is in exactly one chunk."""
    rows = _Rows(document.rows)
    for section in document.sections:
        yield from _Cutter(document.text, document.title, section, rows, embedder, window).chunks()


class _Rows:
    """A document's rows, asked about from its start to its end."""

    def __init__(self, rows: Iterable[RowSpan]) -> None:
        self._later = iter(rows)
        self._near: deque[RowSpan] = deque()

    def around(self, position: int) -> RowSpan | None:
        """The row that a cut here would part."""
        while (not self._near or self._near[-1].end <= position) and (row := next(self._later, None)):
            self._near.append(row)
        return next((row for row in self._near if row.start < position < row.end), None)

    def pass_to(self, position: int) -> None:
        while self._near and self._near[0].end <= position:
            self._near.popleft()


class _Cutter:
    """Cuts one section, holding a slab of it at a time. Offsets count from the start of the slab, at `_base`."""

    def __init__(self, text: Text, title: str, section: Section, rows: _Rows, embedder: Embedder, window: int) -> None:
        self._text, self._title, self._section, self._rows, self._embedder = text, title, section, rows, embedder
        self._window = window
        self._longest = window * _CHARACTERS_A_TOKEN
        self._slab, self._base = "", section.start
        self._tokens: list[int] = []  # where each starts, up to `_tokenized`
        self._tokenized = 0

    def chunks(self) -> Iterator[Chunk]:
        position, lines = self._section.start, 0
        while position < self._section.end:
            start = position - self._base
            if self._tokenized < min(start + self._longest, self._section.end - self._base):
                start = self._take_slab(position)
            visible = _VISIBLE.search(self._slab, start, self._tokenized)
            if visible and visible.start() == start:
                chunk = self._chunk(start, lines)
                yield chunk
                end = chunk.end - self._base
            else:
                end = visible.start() if visible else self._tokenized
            lines += self._slab.count("\n", start, end)
            position = self._base + end

    def _take_slab(self, position: int) -> int:
        """It reaches a character back, and beyond its tokens by as much as a chunk may look ahead."""
        self._base = max(position - 1, 0)
        start = position - self._base
        self._tokenized = min(start + self._longest * _CHUNKS_A_SLAB, self._section.end - self._base)
        end = min(self._base + self._tokenized + self._longest * _WINDOWS_A_ROW, self._section.end)
        self._slab = self._text[self._base : end]
        self._tokens = [start + at for at in self._embedder.token_starts(self._slab[start : self._tokenized])]
        return start

    def _chunk(self, start: int, lines: int) -> Chunk:
        slab, base, window, token_starts = self._slab, self._base, self._window, self._embedder.token_starts
        section_end = self._section.end - base
        end = min(start + self._longest, section_end)
        self._rows.pass_to(base + start)
        lead = self._lead(row) if (row := self._rows.around(base + start)) else ""

        chunk = Chunk(self._section, base + start, base + end, lines, 0, lead)
        heading = chunk.heading(self._title, slab[start:end])[: self._longest // 4]
        heading_starts = token_starts(heading) if heading else ()
        context = heading_starts[window // 4] if len(heading_starts) > window // 4 else len(heading)
        room = window - min(len(heading_starts), window // 4)

        first = bisect_left(self._tokens, start)
        if first + room < len(self._tokens):
            end = min(end, self._tokens[first + room])
        while True:
            limit, is_long_row = max(end, start + 1), False
            if _VISIBLE.search(slab, end, min(section_end, end + self._longest)):
                end = _best_break(slab, start, limit, section_end)
            if row := self._rows.around(base + end):
                end = self._beside_row(row, start, end, limit)
                is_long_row = end > limit
            piece = slab[start:end].rstrip()
            chunk = replace(chunk, end=base + start + len(piece), context=context)
            # A piece may not tokenize as it did in its slab: count again where that could matter.
            roomy = bisect_left(self._tokens, end) - first < room - 8 and slab[start - 1 : start].isspace()
            if roomy or is_long_row or len(piece) == 1:
                return chunk
            if len(token_starts(chunk.reading(self._title, piece))) <= window:
                return chunk
            end = start + len(piece) * 7 // 8

    def _beside_row(self, row: RowSpan, start: int, end: int, limit: int) -> int:
        """Where to end a chunk that may reach `limit`, when `end` is within a row."""
        row_start, row_end = row.start - self._base, row.end - self._base
        if row_end <= limit:
            return row_end
        if row_start > start:
            return row_start
        if row_start == start and row_end - start <= self._longest * _WINDOWS_A_ROW:  # noqa: SIM102
            if len(self._embedder.token_starts(self._slab[start:row_end])) <= self._window * _WINDOWS_A_ROW:
                return row_end
        cell_ends = (cell.stop - self._base for cell in row.cell_spans())
        return max((at for at in cell_ends if start + (limit - start) // 4 < at <= limit), default=end)

    def _lead(self, row: RowSpan) -> str:
        first = next((cell for cell in row.cell_spans() if cell.stop > cell.start), slice(row.start, row.start))
        return self._text[row.start : min(first.stop, row.start + _LEAD_CHARACTERS)]


def _best_break(text: str, start: int, end: int, section_end: int) -> int:
    """Where to end a chunk that may reach `end`. What is left of the section is not to be a scrap, if that can be."""
    length = end - start
    earliest = start + length // 2
    for latest in dict.fromkeys((min(end, section_end - length // 4), end)):
        for pattern in _BREAKS[: None if latest == end else 4]:
            if places := [match.end() for match in pattern.finditer(text, earliest, min(latest + 1, end))]:
                return max(places, key=lambda place: crc32(text[max(place - 24, start) : place].encode()))
    return end
