"""Cuts a document into chunks that fit the embedder's window.

A cut falls on the strongest break (paragraph, sentence, line, clause, word) in the second half of the window. Equal
breaks are told apart by a hash of the text before them and not by their position, so after an edit the cuts soon fall
where they fell before, and the later chunks need no embedding.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from zlib import crc32

from edge_rag.index.records import Document, Embedder, Locator, Section

# An English embedder reads a long run of Thai as one unknown token, so chunks are bounded in characters too.
_CHARACTERS_A_TOKEN = 8
_CHUNKS_A_SLAB = 8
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

    The embedder reads it after the first `context` characters of its section's title and headings.
    """

    section: Section
    start: int
    end: int
    lines: int
    context: int

    def heading(self, title: str, text: str) -> str:
        """The title and headings, less those with which the chunk's own `text` opens."""
        opening = text[:300].lstrip("# ")
        names = dict.fromkeys((self.section.title or title, *self.section.locator.headings))
        return " > ".join(name for name in names if name and not opening.startswith(name[:256]))

    def reading(self, title: str, text: str) -> str:
        """What the embedder reads."""
        heading = self.heading(title, text)[: self.context]
        return f"{heading}\n{text}" if heading else text

    def locator(self, text: str) -> Locator:
        locator, last = self.section.locator, self.lines + text.count("\n")
        if locator.line is not None:
            locator = replace(locator, line=locator.line + self.lines, last_line=locator.line + last)
        if locator.row is not None:
            locator = replace(locator, row=locator.row + self.lines, last_row=locator.row + last)
        return locator


def cut(document: Document, embedder: Embedder) -> Iterator[Chunk]:
    """Every visible character of every section is in exactly one chunk."""
    for section in document.sections:
        yield from _cut_section(document.text, document.title, section, embedder)


def _cut_section(text: str, title: str, section: Section, embedder: Embedder) -> Iterator[Chunk]:
    window = embedder.window
    longest = window * _CHARACTERS_A_TOKEN
    starts: list[int] = []  # of the tokens in the slab of text that ends at `slab_end`
    position = slab_end = counted = section.start
    lines = 0
    while visible := _VISIBLE.search(text, position, section.end):
        start = visible.start()
        lines += text.count("\n", counted, start)
        counted = start
        end = min(start + longest, section.end)
        if end > slab_end:
            slab_end = min(start + longest * _CHUNKS_A_SLAB, section.end)
            starts = [start + offset for offset in embedder.token_starts(text[start:slab_end])]

        chunk = Chunk(section, start, end, lines, 0)
        heading = chunk.heading(title, text[start:end])[: longest // 4]
        heading_starts = embedder.token_starts(heading) if heading else ()
        context = heading_starts[window // 4] if len(heading_starts) > window // 4 else len(heading)
        room = window - min(len(heading_starts), window // 4)

        first = bisect_left(starts, start)
        while True:
            if first + room < len(starts):
                end = min(end, starts[first + room])
            if _VISIBLE.search(text, end, min(section.end, end + longest)):
                end = _best_break(text, start, max(end, start + 1), section.end)
            piece = text[start:end].rstrip()
            chunk = Chunk(section, start, start + len(piece), lines, context)
            # A piece may not tokenize as it did in its slab: count again where that could matter.
            roomy = bisect_left(starts, end) - first < room - 8 and text[start - 1 : start].isspace()
            if roomy or len(piece) == 1:
                break
            excess = len(embedder.token_starts(chunk.reading(title, piece))) - window
            if excess <= 0:
                break
            end = start + len(piece) * 7 // 8
        yield chunk
        position = chunk.end


def _best_break(text: str, start: int, end: int, section_end: int) -> int:
    """Where to end a chunk that may reach `end`. What is left of the section is not to be a scrap, if that can be."""
    length = end - start
    earliest = start + length // 2
    for latest in dict.fromkeys((min(end, section_end - length // 4), end)):
        for pattern in _BREAKS[: None if latest == end else 4]:
            if places := [match.end() for match in pattern.finditer(text, earliest, min(latest + 1, end))]:
                return max(places, key=lambda place: crc32(text[max(place - 24, start) : place].encode()))
    return end
