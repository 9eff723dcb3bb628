"""What stands on a page: words, lines and shapes.

Lengths are in points, in a frame where the text runs to the right and heights grow downwards. The height of a word is
the size of its type, which is also the unit of the thresholds throughout this package ("em").
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter
from statistics import median

from edge_rag.readers import inline
from edge_rag.readers.document import Block

RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
# Scripts that put no space between words.
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
# The share of a word's height that lies above its baseline.
ASCENT = 0.8
# A gap of this many ems parts columns or cells, and one below the second is no space at all.
GUTTER = 0.8
TOUCHING = 0.12

_ENDS_IN_A_FIGURE = re.compile(r"\d[.,]?$")
_STARTS_WITH_A_FIGURE = re.compile(r"[-+−–]?\d|[-+−–]$")
# A vowel mark that is painted apart from its letter comes before it, as if it began a word.
_STRAY_VOWEL = re.compile(" ([\u064b-\u0652]+)([\u0621-\u064a])")


@dataclass(slots=True, eq=False)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def centre(self) -> float:
        return (self.left + self.right) / 2

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def edges(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom

    def overlap(self, other: "Box") -> float:
        """The width that both share. Less than zero, it is the gap between them."""
        return min(self.right, other.right) - max(self.left, other.left)

    def is_level_with(self, other: "Box") -> bool:
        shared = min(self.bottom, other.bottom) - max(self.top, other.top)
        return shared > 0.5 * min(self.bottom - self.top, other.bottom - other.top)

    def holds(self, other: "Box") -> bool:
        """Whether the other's centre lies within this box."""
        return self.top <= (other.top + other.bottom) / 2 <= self.bottom and self.left <= other.centre <= self.right


@dataclass(slots=True, eq=False)
class Word(Box):
    """A word, or the part of one that has a style of its own. `spaced` says that a space was set before it."""

    text: str
    bold: bool
    spaced: bool
    struck: bool


@dataclass(slots=True, eq=False)
class Line(Box):
    """A line, or the part of one that lies in one column or cell. `order` is its place in the order of painting."""

    words: list[Word]
    text: str
    bold: bool
    order: int


@dataclass(slots=True, eq=False)
class Fill(Box):
    """A painted area. `colour` is None for a picture or a gradient."""

    colour: tuple[int, int, int] | None
    order: int


@dataclass(slots=True)
class Drawing:
    """The shapes of a page. Horizontal `rules` and vertical `bars` have no thickness."""

    rules: list[Box] = field(default_factory=list)
    bars: list[Box] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    pictures: list[Box] = field(default_factory=list)
    # Small empty squares, and the small strokes that may tick them.
    squares: list[Box] = field(default_factory=list)
    ticks: list[Box] = field(default_factory=list)
    shapes: int = 0


@dataclass(slots=True)
class Page:
    """`sideways` holds the lines that run another way, each in its own frame, by their quarter turns from the rest.

    `asides` are comments and the like, which follow the page's text.
    """

    number: int | None
    box: Box
    lines: list[Line]
    drawing: Drawing = field(default_factory=Drawing)
    sideways: dict[int, list[Line]] = field(default_factory=dict)
    asides: list[Block] = field(default_factory=list)


# Lines that are level, from left to right.
Row = list[Line]
by_left = attrgetter("left")
by_top = attrgetter("top")


def turned(left: float, top: float, right: float, bottom: float, turns: int) -> tuple[float, float, float, float]:
    """A box, after the page is given quarter turns clockwise."""
    for _ in range(turns % 4):
        left, top, right, bottom = -bottom, left, -top, right
    return left, top, right, bottom


def bounds(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*(box.edges for box in boxes), strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))


def word_at(left: float, top: float, right: float, bottom: float, text: str) -> Word:
    return Word(left, top, right, bottom, text, bold=False, spaced=True, struck=False)


def line_of(words: list[Word], order: int) -> Line:
    """Words in reading order as a line, which is as high as its longest word."""
    if len(words) == 1 and not (word := words[0]).struck:
        return Line(word.left, word.top, word.right, word.bottom, words, word.text, word.bold, order)
    longest = max(words, key=lambda word: len(word.text))
    left, right = min([word.left for word in words]), max([word.right for word in words])
    bold = longest.bold and all(word.bold or not word.text.isalpha() for word in words)
    return Line(left, longest.top, right, longest.bottom, words, _text_of(words), bold, order)


def lines_of(words: list[Word], order: int) -> Iterator[Line]:
    """Words on one baseline, parted at each gap that is too wide to be a space."""
    gaps = [max(b.left - a.right, a.left - b.right) for a, b in pairwise(words)]
    start = 0
    if gaps and max(gaps) > GUTTER * words[0].height / 2:
        # Justified prose has wide spaces, but all of them alike.
        is_prose = len(words) > 3 and sum(word.text[0].islower() for word in words) * 2 >= len(words)
        space = sorted(gaps)[len(gaps) // 3] if is_prose else 0
        left, right = words[0].left, words[0].right
        for index, word in enumerate(words[1:], 1):
            size = max(word.height, words[index - 1].height)
            if max(word.left - right, left - word.right) > max(GUTTER * size, min(2.1 * space, 2.5 * size)):
                yield line_of(words[start:index], order)
                start, left, right = index, word.left, word.right
            left, right = min(left, word.left), max(right, word.right)
    yield line_of(words[start:], order)


def joined(lines: Sequence[Line]) -> Line:
    """Level lines, given from left to right, as one."""
    if len(lines) == 1:
        return lines[0]
    if is_right_to_left(lines):
        words = [word for line in reversed(lines) for word in line.words]
    else:
        words = [word for line in lines for word in line.words]
        if any(b.left < a.right - a.height for a, b in pairwise(lines)):
            words.sort(key=by_left)
    return line_of(words, min(line.order for line in lines))


def is_right_to_left(lines: Iterable[Line]) -> bool:
    text = "".join([line.text for line in lines])
    return not text.isascii() and len(RIGHT_TO_LEFT.findall(text)) * 2 > sum(map(str.isalpha, text))


def rows_of(lines: Iterable[Line]) -> list[list[Line]]:
    """Lines grouped by baseline, from the top down, and from the left within a row."""
    rows: list[list[Line]] = []
    anchor = None
    for line in sorted(lines, key=lambda line: line.top + line.bottom):
        if anchor and anchor.is_level_with(line) and not _is_stacked(line, rows[-1]):
            rows[-1].append(line)
            anchor = line if len(anchor.text) < min(4, len(line.text)) else anchor
        else:
            rows.append([line])
            anchor = line
    return [sorted(row, key=by_left) for row in rows]


def _is_stacked(line: Line, row: list[Line]) -> bool:
    """Large type is level with two small lines, which are not level with each other."""
    return any(other.overlap(line) > 1 and not other.is_level_with(line) for other in row[-12:])


def type_size(lines: Iterable[Line]) -> float:
    return median([line.bottom - line.top for line in lines])


def word_count(line: Line) -> float:
    count = line.text.count(" ") + 1
    return count if line.text.isascii() else count + len(UNSPACED.findall(line.text)) / 2


def _text_of(words: list[Word]) -> str:
    if all(word.spaced and not word.struck for word in words[1:]) and not words[0].struck:
        text = " ".join([word.text for word in words])
    else:
        pieces = [_separator(words, index) + word.text for index, word in enumerate(words)]
        runs = groupby(zip(words, pieces, strict=True), lambda pair: pair[0].struck)
        texts = ((struck, "".join(piece for _, piece in run)) for struck, run in runs)
        text = inline.one_line("".join(inline.struck(text) if struck else text for struck, text in texts))
    return text if text.isascii() else _STRAY_VOWEL.sub(r"\2\1", text)


def _separator(words: list[Word], index: int) -> str:
    """What stands before a word. Run together, a figure and a raised one after it would be another number."""
    if not index:
        return ""
    before, word = words[index - 1], words[index]
    size = max(before.height, word.height)
    if word.spaced or max(word.left - before.right, before.left - word.right) > TOUCHING * size:
        return " "
    rise = (before.bottom - (1 - ASCENT) * before.height) - (word.bottom - (1 - ASCENT) * word.height)
    if word.height < 0.9 * before.height and _ENDS_IN_A_FIGURE.search(before.text):
        following = "".join(word.text for word in words[index : index + 3])
        if re.match(r"\d+[/⁄]\d", following):
            return " "
        if _STARTS_WITH_A_FIGURE.match(word.text):
            return "^" if rise > 0.15 * size else "_" if rise < -0.1 * size else ""
    is_mark = before.height < 0.9 * word.height and rise < -0.15 * size and word.text[0] not in "/⁄"
    return " " if is_mark and word.text[0].isalnum() and (index == 1 or word.text[0].isdigit()) else ""
