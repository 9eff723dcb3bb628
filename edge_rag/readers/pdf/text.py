"""The lines of a PDF page, from PDFium's characters, their boxes and their styles."""

import ctypes
import math
import re
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise, product
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

from edge_rag.readers import symbols
from edge_rag.readers.pdf.page import ASCENT, RIGHT_TO_LEFT, UNSPACED, Box, Word, by_top, turned

# PDFium puts this in place of a hyphen that ends a line, and no line break after it.
_HYPHEN = "\x02"
# Stands where a character was taken out, so that every other keeps its index.
_GONE = "\ufdd2"
_ROW = re.compile(r"[^\r\n\x02]+\x02?")
# Leaders and blanks to write on part a label from its value as a gap does.
_LEADER = re.compile(r"(?:[.·…] ?){5,}|…{2,}|_{3,}")
_WORD = re.compile(rf"[^\s{_GONE}](?:\S*[^\s{_GONE}])?")
_FIGURE = re.compile(r"\d")
_ALEF_LAM = re.compile("[\u0622\u0623\u0625\u0627]\u0644")
_LATIN_BEFORE_ARABIC = re.compile("(?<=[A-Za-z])(?=[\u0621-\u064a])")
_SPELLED_OUT = str.maketrans(
    {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "ﬆ": "st", _HYPHEN: "-", _GONE: ""}
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_ACCENTS = dict(
    zip("`´ˆ^˜~¯˘˙¨˚˝ˇ¸˛", "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True)
)  # fmt: skip
_ACCENT = re.compile(f"[{re.escape(''.join(_ACCENTS))}\u0300-\u0328]")
_SYMBOL_FONT = re.compile(r"(symbol|wingdings|webdings|zapfdingbats) ?-?([23])?(?:mt|itc|regular|[-,].*)?", re.I)
_UNNAMED_SYMBOLS = re.compile("[A-Za-z\uf020-\uf0ff]+")
_BOLD = re.compile(r"bold|black|heavy|demi|-medi$|-bd|^cmbx|^sfbx|^cmb10", re.I)


class Style(NamedTuple):
    """What the characters of one text object share. `turns` bring it to run from left to right."""

    item: Any
    turns: int
    is_slanted: bool
    baseline: float
    size: float
    bold: bool
    is_plain: bool
    # The name of its font, if that is Symbol or a font of dingbats.
    symbols: str


@dataclass(slots=True, eq=False)
class Painted(Word):
    """A word, with its style and the indices of its characters."""

    style: Style
    start: int
    end: int


class Characters:
    """A page's characters. `turns` is how most of them run."""

    def __init__(self, page: Any) -> None:
        self._page = page.get_textpage()
        self._handle = self._page.raw
        self._rectangle, self._matrix = pdfium.FS_RECTF(), pdfium.FS_MATRIX()
        self._origin = ctypes.c_double(), ctypes.c_double()
        self._size = ctypes.c_float()
        self._styles: dict[bytes, Style] = {}
        self._fonts: dict[bytes, tuple[bool, str, str]] = {}
        self._text = self._read()
        sample = (index for index in range(0, len(self._text), len(self._text) // 40 + 1) if self._text[index] > " ")
        self.turns = next(iter(Counter(self._style(index).turns for index in sample).most_common(1)), (0,))[0]

    def close(self) -> None:
        self._page.close()

    def items(self, painted: Painted) -> dict[bytes, Any]:
        """The text objects that paint a word, by their addresses."""
        found = (pdfium.FPDFText_GetTextObject(self._handle, index) for index in range(painted.start, painted.end))
        return {bytes(item): item for item in found if item}

    def words(self, strokes: list[Box]) -> list[Painted]:
        """All words in PDFium's order. One is struck out where a stroke, of those given from the top down, says so."""
        text = self._with_accents_placed()
        if any(sign in text for sign in ("...", ". .", "··", "· ·", "…", "___")):
            text = _LEADER.sub(lambda leader: " " * len(leader[0]), text)
        words: list[Painted] = []
        for row in _ROW.finditer(text):
            start = len(words)
            self._add_row(words, text, *row.span())
            if len(words) > start:
                words[start].spaced = False
                if not row[0].isascii() and RIGHT_TO_LEFT.search(row[0]):
                    words[start:] = _in_logical_order(words[start:])
                else:
                    self._mend_spaces(words[start:])
        return list(self._struck(words, text, strokes)) if strokes else words

    def _read(self) -> str:
        """One character an index. PDFium's own string is far quicker to get, but may leave some out."""
        count = self._page.count_chars()
        buffer = (ctypes.c_ushort * (2 * count + 1))()
        if pdfium.FPDFText_GetText(self._handle, 0, count, buffer) == count + 1:
            text = bytes(buffer)[: 2 * count].decode("utf-16-le", "surrogatepass")
            if len(text) == count:
                return text.replace("\ufffe", _HYPHEN)
        codes = [pdfium.FPDFText_GetUnicode(self._handle, index) for index in range(count)]
        return "".join(map(chr, codes if max(codes, default=0) < 0x110000 else (min(code, 0xFFFD) for code in codes)))

    def _box(self, index: int, turns: int) -> tuple[float, float, float, float]:
        box = self._rectangle
        pdfium.FPDFText_GetLooseCharBox(self._handle, index, box)
        if turns:
            return turned(box.left, -box.top, box.right, -box.bottom, turns)
        return box.left, -box.top, box.right, -box.bottom

    def _style(self, index: int) -> Style:
        item = pdfium.FPDFText_GetTextObject(self._handle, index)
        address = bytes(item)
        if style := self._styles.get(address):
            return style
        matrix = self._matrix
        pdfium.FPDFText_GetMatrix(self._handle, index, matrix)
        scale = pdfium.FPDFText_GetFontSize(self._handle, index)
        a, b = matrix.a * scale, matrix.b * scale
        quarters = math.atan2(b, a) / (math.pi / 2)
        turns = round(quarters) % 4
        size = abs(scale * (matrix.a * matrix.d - matrix.b * matrix.c)) / (math.hypot(matrix.a, matrix.b) or 1)
        bold, name, family = self._font(item)
        if not name:
            # A Type 3 font has no name, and a scale of its own.
            _, top, _, bottom = self._box(index, turns)
            size = size if 0.3 * size < bottom - top < 2.5 * size else bottom - top
        bold = bold or pdfium.FPDFTextObj_GetTextRenderMode(item) == pdfium.FPDF_TEXTRENDERMODE_FILL_STROKE
        is_slanted = abs(quarters - round(quarters)) > 0.002
        style = Style(
            item,
            turns,
            is_slanted,
            self._baseline(index, turns),
            max(size, 0.01),
            bold,
            not (turns or is_slanted or family),
            family,
        )
        if item:
            self._styles[address] = style
        return style

    def _baseline(self, index: int, turns: int) -> float:
        x, y = self._origin
        pdfium.FPDFText_GetCharOrigin(self._handle, index, x, y)
        return turned(x.value, -y.value, x.value, -y.value, turns)[1]

    def _font(self, item: Any) -> tuple[bool, str, str]:
        font = pdfium.FPDFTextObj_GetFont(item)
        if (address := bytes(font)) not in self._fonts:
            buffer = ctypes.create_string_buffer(256)
            pdfium.FPDFFont_GetBaseFontName(font, buffer, len(buffer))
            name = buffer.value.decode("latin-1").rpartition("+")[2]
            # The weight is estimated from the stems, and too high in many a plain font that has a telling name.
            is_unnamed = not re.search("[a-z]{3}", name.removeprefix("CIDFont"))
            bold = bool(_BOLD.search(name)) or (is_unnamed and 650 <= pdfium.FPDFFont_GetWeight(font) <= 900)
            found = _SYMBOL_FONT.fullmatch(name)
            self._fonts[address] = bold, name, " ".join(filter(None, found.groups())).lower() if found else ""
        return self._fonts[address]

    def _add_row(self, words: list[Painted], text: str, row_start: int, row_end: int) -> None:
        """Most words are plain letters in an upright style, and most of the time goes on them: so theirs is inline."""
        handle, box, styles = self._handle, self._rectangle, self._styles
        item_at, measure = pdfium.FPDFText_GetTextObject, pdfium.FPDFText_GetLooseCharBox
        style = None
        for found in _WORD.finditer(text, row_start, row_end):
            start, end = found.span()
            spelled = found[0]
            # An object's characters lie together, so a word that ends in the last word's object is wholly in it.
            own = styles.get(bytes(item_at(handle, end - 1)))
            if own is None or own is not style:
                style = own = self._style(end - 1)
                own = own if self._is_of_one_style(text, start, end, self._style(start)) else None
            if own and own.is_plain and spelled.isascii() and spelled[-1] != _HYPHEN:
                measure(handle, start, box)
                left = box.left
                measure(handle, end - 1, box)
                if 0 < box.right - left < 1.3 * own.size * (end - start):
                    top = own.baseline - ASCENT * own.size
                    words.append(
                        Painted(left, top, box.right, top + own.size, spelled, own.bold, True, False, own, start, end)
                    )
                    continue
            self._add_word(words, text, start, end)

    def _add_word(self, words: list[Painted], text: str, start: int, end: int) -> None:
        style = self._style(start)
        first = self._box(start, style.turns)
        last = self._box(end - 1, style.turns) if end - start > 1 else first
        if end - start > 1:
            if last[1] - first[1] > 0.7 * style.size * (end - start - 1) and UNSPACED.match(text, start):
                words.append(self._vertical(text, start, end, style))
                return
            is_stretched = not -style.size < last[2] - first[0] < 1.3 * style.size * (end - start)
            if (is_stretched and text[start] < "\u0590") or not self._is_of_one_style(text, start, end, style):
                for piece, span in enumerate(self._pieces(text, start, end)):
                    words.append(self._word(text, *span))
                    words[-1].spaced = not piece
                return
        words.append(self._word(text, start, end, (style, first, last)))

    def _is_of_one_style(self, text: str, start: int, end: int, style: Style) -> bool:
        last = self._style(end - 1)
        return last is style or (_is_alike(style, last) and not _FIGURE.search(text, start + 1, end - 1))

    def _pieces(self, text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        """A word, cut where its size or baseline changes, or where it leaps or goes back unnoticed by PDFium."""
        style = self._style(start)
        right = self._box(start, style.turns)[2]
        for index in range(start + 1, end):
            if text[index] != _GONE and not "\udc00" <= text[index] <= "\udfff":
                own = self._style(index)
                box = self._box(index, own.turns)
                if not _is_alike(style, own) or (
                    not -0.9 * own.size < box[0] - right < own.size and text[index] < "\u0590"
                ):
                    yield start, index
                    start = index
                style, right = own, box[2]
        yield start, end

    def _word(self, text: str, start: int, end: int, known: Any = None) -> Painted:
        if not known:
            own = self._style(start)
            known = own, self._box(start, own.turns), self._box(end - 1, own.turns)
        style, first, last = known
        spelled = text[start:end]
        if style.symbols or not spelled.isascii():
            spelled = _as_shown(spelled, style.symbols)
        if spelled.isascii():
            spelled = spelled.replace(_HYPHEN, "-")
        else:
            spelled = _LATIN_BEFORE_ARABIC.sub(" ", self._unswapped(spelled, start)).translate(_SPELLED_OUT)
            if "\xad" in spelled:
                # Some fonts call their ordinary hyphen soft. One that is really soft takes no room.
                box = self._box(text.index("\xad", start), style.turns)
                spelled = spelled.replace("\xad", "-" if box[2] - box[0] > 0.15 * style.size else "")
            if _SURROGATE.search(spelled):
                spelled = spelled.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        top = (self._baseline(start, style.turns) if style.is_slanted else style.baseline) - ASCENT * style.size
        left, right = first[0] if first[0] < last[0] else last[0], last[2] if last[2] > first[2] else first[2]
        if not spelled.isascii() and RIGHT_TO_LEFT.search(spelled):
            # Where both directions meet in a word, its ends may lie within it.
            boxes = [self._box(index, style.turns) for index in range(start, end)]
            left, right = min(box[0] for box in boxes), max(box[2] for box in boxes)
        return Painted(left, top, right, top + style.size, spelled or "-", style.bold, True, False, style, start, end)

    def _vertical(self, text: str, start: int, end: int, style: Style) -> Painted:
        """Chinese or Japanese that runs down the page, though each glyph is upright."""
        style = style._replace(turns=(style.turns + 3) % 4)
        first, last = self._box(start, style.turns), self._box(end - 1, style.turns)
        style = style._replace(baseline=(first[1] + first[3]) / 2 + (ASCENT - 0.5) * style.size, is_slanted=False)
        return self._word(text, start, end, (style, first, last))

    def _unswapped(self, word: str, start: int) -> str:
        """PDFium reverses Arabic by character, which also turns round the two letters of one glyph."""

        def in_order(pair: re.Match[str]) -> str:
            index = start + pair.start()
            return pair[0][::-1] if self._box(index, 0) == self._box(index + 1, 0) else pair[0]

        return _ALEF_LAM.sub(in_order, word)

    def _with_accents_placed(self) -> str:
        """TeX and others paint an accent as a glyph of its own, over its letter."""
        characters = list(self._text)
        for accent in _ACCENT.finditer(self._text):
            at = accent.start()
            turns = self._style(at).turns
            left, right, bottom, top = (ctypes.c_double() for _ in range(4))
            pdfium.FPDFText_GetCharBox(self._handle, at, left, right, bottom, top)
            ink = Box(*turned(left.value, -top.value, right.value, -bottom.value, turns))
            # An accent that is painted after its word may come out some way from its letter.
            for index in sorted(range(max(0, at - 100), min(len(characters), at + 5)), key=lambda to: abs(to - at)):
                letter = characters[index].replace("ı", "i").replace("ȷ", "j")
                placed = unicodedata.normalize("NFC", letter + _ACCENTS.get(accent[0], accent[0]))
                if len(placed) == 1 and letter.isalpha():
                    box = Box(*self._box(index, turns))
                    rise = self._baseline(index, turns) - self._baseline(at, turns)
                    if box.left < ink.centre < box.right and -0.3 < rise / self._style(index).size < 0.5:
                        characters[index], characters[at] = placed, _GONE
                        self._close_up(characters, at, turns)
                        break
        return "".join(characters)

    def _close_up(self, characters: list[str], at: int, turns: int) -> None:
        """Takes out the spaces that PDFium added around an accent, where the letters on both sides touch."""
        before, after = at - 1, at + 1
        while before > 0 and pdfium.FPDFText_IsGenerated(self._handle, before) == 1:
            before -= 1
        while after < len(characters) - 1 and pdfium.FPDFText_IsGenerated(self._handle, after) == 1:
            after += 1
        if before >= 0 and after < len(characters):
            gap = self._box(after, turns)[0] - self._box(before, turns)[2]
            if abs(gap) < 0.12 * self._style(before).size:
                characters[before + 1 : after] = _GONE * (after - before - 1)

    def _mend_spaces(self, row: list[Painted]) -> None:
        """PDFium adds spaces of its own around raised figures, at loose kerning, and in letter-spaced text."""
        for before, word in pairwise(row):
            style, gap = word.style, word.left - before.right
            if gap < 0.22 * style.size and word.spaced and self._is_added(word.start - 1):
                if not _is_alike(before.style, style):
                    word.spaced = False
                elif self._is_added(before.end) and self._is_within_a_word(gap, before, row):
                    word.spaced, word.left = False, before.right

    def _is_added(self, index: int) -> bool:
        return bool(pdfium.FPDFText_IsGenerated(self._handle, index) == 1)

    def _is_within_a_word(self, gap: float, before: Painted, row: list[Painted]) -> bool:
        size, turns = before.style.size, before.style.turns
        # Where a file writes its spaces out, a narrow gap without one is none.
        are_letters = before.text[-1].isalpha() and self._text[before.end + 1 : before.end + 2].islower()
        spaces = (word.end for word in row[:-1] if self._text[word.end : word.end + 1] == " ")
        if are_letters and 0.02 * size < gap < 0.19 * size and not all(map(self._is_added, spaces)):
            return True
        if before.end - before.start < 2:
            return False
        letters = self._box(before.end - 1, turns)[0] - self._box(before.end - 2, turns)[2]
        return letters > 0.05 * size and abs(gap - letters) < 0.05 * size

    def _struck(self, words: list[Painted], text: str, strokes: list[Box]) -> Iterator[Painted]:
        """A stroke strikes out if it runs through words and ends with them, which the grid of a chart does not."""
        crossed: dict[Box, list[Painted]] = defaultdict(list)
        for top, level in groupby(words, by_top):
            run = list(level)
            size = run[0].style.size
            start, end = (bisect_left(strokes, top + share * size, key=by_top) for share in (0.3, 0.68))
            for stroke, word in product(strokes[start:end], run):
                if word.style.turns == self.turns and stroke.overlap(word) > min(0.4 * size, word.width / 2):
                    crossed[stroke].append(word)
        through: dict[Word, list[Box]] = defaultdict(list)
        for stroke, under in crossed.items():
            left, right = min(word.left for word in under), max(word.right for word in under)
            is_text = sum(word.width for word in under) > 0.5 * stroke.width
            if is_text and max(left - stroke.left, stroke.right - right) < 0.7 * under[0].height:
                for word in under:
                    through[word].append(stroke)
        for painted in words:
            if not (own := through.get(painted)):
                yield painted
                continue
            boxes = ((index, Box(*self._box(index, self.turns))) for index in range(painted.start, painted.end))
            states = ((index, any(stroke.left <= box.centre <= stroke.right for stroke in own)) for index, box in boxes)
            runs = [
                (is_struck, [index for index, _ in run]) for is_struck, run in groupby(states, lambda state: state[1])
            ]
            # A stroke that stops between two letters is more likely a figure's.
            if (
                any(text[indices[0] - 1 : indices[0] + 1].isalpha() for _, indices in runs[1:])
                and len(crossed[own[0]]) == 1
            ):
                yield painted
                continue
            for is_struck, indices in runs:
                piece = self._word(text, indices[0], indices[-1] + 1)
                piece.struck, piece.spaced = is_struck, painted.spaced and piece.start == painted.start
                yield piece


def _is_alike(one: Style, other: Style) -> bool:
    is_level = one.is_slanted or abs(one.baseline - other.baseline) < 0.15 * one.size
    return is_level and (one.turns, one.symbols) == (other.turns, other.symbols) and 0.9 < one.size / other.size < 1.11


def _as_shown(text: str, font: str) -> str:
    """PDFium names most of Symbol's characters rightly. What it leaves are Latin letters and private codes."""
    if font == "symbol":
        return _UNNAMED_SYMBOLS.sub(lambda found: symbols.shown(found[0], font), text)
    return symbols.shown(text, font)


def _in_logical_order(row: list[Painted]) -> list[Painted]:
    """Where right-to-left words are painted one by one from the left, PDFium leaves them in that order."""
    own = [painted for painted in row if RIGHT_TO_LEFT.search(painted.text)]
    rightwards = sum(a.left < b.left for a, b in pairwise(own))
    row[0].spaced = True
    if len(own) * 2 <= len(row) or rightwards * 2 <= len(own) - 1:
        return row
    ordered: list[Painted] = []
    latin: list[Painted] = []
    for painted in sorted(row, key=lambda painted: -painted.left):
        if RIGHT_TO_LEFT.search(painted.text):
            ordered += [*reversed(latin), painted]
            latin = []
        else:
            latin.append(painted)
    return ordered + latin[::-1]
