"""The lines of a PDF page, from PDFium's characters and their boxes."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import pypdfium2.raw as pdfium

from edge_rag.readers.layout import RIGHT_TO_LEFT, Line

# PDFium puts this in place of a hyphen that ends a line, and no line break after it.
_HYPHEN = "\x02"
_ROW = re.compile(r"[^\r\n\x02]+\x02?")
_WORD = re.compile(r"\S+")
_FIGURES = re.compile(r"\d[-+−–\d]*\d")
_ALEF_LAM = re.compile("[\u0622\u0623\u0625\u0627]\u0644")
_LATIN_BEFORE_ARABIC = re.compile("(?<=[A-Za-z])(?=[\u0621-\u064a])")
# A vowel mark that is painted apart from its letter comes before it, as if it began a word.
_STRAY_VOWEL = re.compile(" ([\u064b-\u0652]+)([\u0621-\u064a])")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "ﬆ": "st", _HYPHEN: "-"})
_SURROGATE = re.compile("[\ud800-\udfff]")
# A gap of this many line heights parts columns or cells.
_GUTTER = 1.0

Box = tuple[float, float, float, float]


def lines_of(page: Any) -> Iterator[Line]:
    text_page = page.get_textpage()
    handle = text_page.raw
    # One character an index, which PDFium's own strings do not promise.
    codes = (pdfium.FPDFText_GetUnicode(handle, index) for index in range(text_page.count_chars()))
    text = "".join([chr(code) if code < 0x110000 else "\ufffd" for code in codes])
    for row in _ROW.finditer(text):
        spans = [word.span() for word in _WORD.finditer(text, row.start(), row.end())]
        if spans:
            box = _boxes(handle, spans[0][0])
            words = [_word(text, start, end, box) for start, end in spans]
            if RIGHT_TO_LEFT.search(row[0]):
                yield from _lines(_in_logical_order(words))
            else:
                yield from _lines(_mended(words, spans, handle, box))
    text_page.close()


def _boxes(handle: Any, first: int) -> Callable[[int], Box]:
    """A character's box, turned so that the row which starts at `first` runs from left to right."""
    matrix, rectangle = pdfium.FS_MATRIX(), pdfium.FS_RECTF()
    pdfium.FPDFText_GetMatrix(handle, first, matrix)
    turns = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4

    def box(index: int) -> Box:
        pdfium.FPDFText_GetLooseCharBox(handle, index, rectangle)
        left, top, right, bottom = rectangle.left, -rectangle.top, rectangle.right, -rectangle.bottom
        for _ in range(turns):
            left, top, right, bottom = -bottom, left, -top, right
        return left, top, right, bottom

    return box


def _word(text: str, start: int, end: int, box: Callable[[int], Box]) -> Line:
    def unswapped(pair: re.Match[str]) -> str:
        """PDFium reverses Arabic by character, which also turns round the two letters of one glyph."""
        return pair[0][::-1] if box(start + pair.start()) == box(start + pair.start() + 1) else pair[0]

    def with_exponent(figures: re.Match[str]) -> str:
        at, count = start + figures.start(), len(figures[0])
        base = box(at)
        if not _is_raised(box(at + count - 1), base):
            return figures[0]
        cut = next(index for index in range(1, count) if _is_raised(box(at + index), base))
        return f"{figures[0][:cut]}^{figures[0][cut:]}"

    word = text[start:end]
    # The first substitution keeps the length, so that the second too finds each character's box.
    word = _FIGURES.sub(with_exponent, word if word.isascii() else _ALEF_LAM.sub(unswapped, word))
    if not word.isascii():
        word = _LATIN_BEFORE_ARABIC.sub(" ", word)
        if _SURROGATE.search(word):
            word = word.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    first, last = box(start), box(end - 1)
    return Line(word, min(first[0], last[0]), first[1], max(first[2], last[2]), first[3])


def _is_raised(character: Box, base: Box) -> bool:
    """Smaller as well as higher: on a slanted line, every character is higher than the last."""
    height = base[3] - base[1]
    return base[3] - character[3] > 0.2 * height and character[3] - character[1] < 0.9 * height


def _mended(words: list[Line], spans: list[tuple[int, int]], handle: Any, box: Callable[[int], Box]) -> list[Line]:
    """In letter-spaced text, as scanners write it, PDFium adds spaces where the gap is like any other."""
    mended = words[:1]
    for word, (start, end) in zip(words[1:], spans, strict=False):
        before = mended[-1]
        gap = word.left - before.right
        if abs(gap) < 0.2 * word.height and end - start > 1 and pdfium.FPDFText_IsGenerated(handle, end) == 1:
            letter_gap = box(end - 1)[0] - box(end - 2)[2]
            if letter_gap > 0.05 * word.height and abs(gap - letter_gap) < 0.05 * word.height:
                mended[-1] = before._replace(text=before.text + word.text, right=word.right)
                continue
        mended.append(word)
    return mended


def _in_logical_order(words: list[Line]) -> list[Line]:
    """Where right-to-left words are painted one by one from the left, PDFium leaves them in that order."""
    own = [word for word in words if RIGHT_TO_LEFT.search(word.text)]
    rightwards = sum(a.left < b.left for a, b in pairwise(own))
    if len(own) * 2 <= len(words) or rightwards * 2 <= len(own) - 1:
        return words
    ordered: list[Line] = []
    latin: list[Line] = []
    for word in sorted(words, key=lambda word: -word.left):
        if RIGHT_TO_LEFT.search(word.text):
            ordered += [*reversed(latin), word]
            latin = []
        else:
            latin.append(word)
    return ordered + latin[::-1]


def _lines(words: list[Line]) -> Iterator[Line]:
    start, left, right = 0, words[0].left, words[0].right
    for index, word in enumerate([*words[1:], None], 1):
        if word and max(word.left - right, left - word.right) < _GUTTER * word.height:
            left, right = min(left, word.left), max(right, word.right)
            continue
        longest = max(words[start:index], key=lambda word: len(word.text))
        text = " ".join(word.text for word in words[start:index]).translate(_LIGATURES)
        yield Line(_STRAY_VOWEL.sub(r"\2\1", text), left, longest.top, right, longest.bottom)
        if word:
            start, left, right = index, word.left, word.right
