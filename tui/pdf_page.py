"""Copies a passage's pages out of a PDF, with its words highlighted. No system's viewer can be told a page.

It runs as a program, because PDFium is not safe on threads, and a damaged file may crash it. Standard input gives the
arguments of `write_marked` as JSON.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import pypdfium2
from pypdfium2 import raw

_COLUMN_NAME = re.compile(r"(?:^|\| )[^|:]+: (?!\|)")
_YELLOW = (255, 225, 60, 255)
_SHORTEST_MATCH = 3  # letters; shorter ones are chance
_ENOUGH = 0.6  # of the letters to be marked


def write_marked(source: str, first: int, last: int, passage: str, start: int, end: int, target: str) -> None:
    """`passage[start:end]` is marked on the pages from `first` to `last`, which count from 1."""
    copy = pypdfium2.PdfDocument.new()
    copy.import_pages(pypdfium2.PdfDocument(source), list(range(first - 1, last)))
    pages = list(copy)
    texts = [page.get_textpage() for page in pages]
    places = [(number, index) for number, text in enumerate(texts) for index in range(text.count_chars())]
    printed = [chr(raw.FPDFText_GetUnicode(texts[number], index)) for number, index in places]
    for low, high in matching_spans(printed, passage, start, end):
        for number, group in groupby(places[low:high], key=lambda place: place[0]):
            indexes = [index for _, index in group]
            count = texts[number].count_rects(indexes[0], len(indexes))
            for box in map(texts[number].get_rect, range(count)):
                _highlight(pages[number], *box)
    copy.save(target)


def matching_spans(printed: Sequence[str], passage: str, start: int, end: int) -> list[tuple[int, int]]:
    """The spans of `printed` that `passage[start:end]` was read from.

    Only letters and digits are compared, since reading joins broken words and changes the spaces. The rest of the
    passage tells which of several like phrases is meant, unless the page paints it in another order.
    """
    page, on_page = _letters(printed)
    text, in_passage = _letters("".join(map(_without_column_names, passage.splitlines(keepends=True))))
    wanted = [at for at, index in enumerate(in_passage) if start <= index < end]
    if not wanted:
        return []
    low, high = wanted[0], wanted[-1] + 1
    for begin, stop in (0, len(text)), (low, high):
        blocks = SequenceMatcher(None, text[begin:stop], page, autojunk=False).get_matching_blocks()
        spans = [
            (at + max(low - begin - own, 0), at + min(high - begin - own, size))
            for own, at, size in blocks
            if size >= min(_SHORTEST_MATCH, stop - begin) and begin + own < high and begin + own + size > low
        ]
        if sum(stop - at for at, stop in spans) >= _ENOUGH * len(wanted):
            return [(on_page[at], on_page[stop - 1] + 1) for at, stop in spans]
    return []


def _without_column_names(line: str) -> str:
    """A table's row is stored with a name before each cell, which the page has only once. Offsets are kept."""
    return _COLUMN_NAME.sub(lambda name: " " * len(name[0]), line) if " | " in line else line


def _letters(characters: Iterable[str]) -> tuple[str, list[int]]:
    """Without accents or ligatures, and with the index that each came from."""
    found = [
        (letter, index)
        for index, character in enumerate(characters)
        for letter in unicodedata.normalize("NFKD", character).casefold()
        if letter.isalnum()
    ]
    return "".join(letter for letter, _ in found), [index for _, index in found]


def _highlight(page: Any, left: float, bottom: float, right: float, top: float) -> None:
    left, bottom, right, top = left - 1, bottom - 1, right + 1, top + 1
    mark = raw.FPDFPage_CreateAnnot(page, raw.FPDF_ANNOT_HIGHLIGHT)
    raw.FPDFAnnot_SetRect(mark, raw.FS_RECTF(left, top, right, bottom))
    raw.FPDFAnnot_AppendAttachmentPoints(mark, raw.FS_QUADPOINTSF(left, top, right, top, left, bottom, right, bottom))
    raw.FPDFAnnot_SetColor(mark, raw.FPDFANNOT_COLORTYPE_Color, *_YELLOW)
    raw.FPDFPage_CloseAnnot(mark)


if __name__ == "__main__":
    write_marked(*json.load(sys.stdin))
