"""Lines placed on a page in, text in reading order out.

Most PDFs paint their text in reading order, and then that order is kept: it knows of captions and side notes.
It is changed only where columns of prose are painted across the page, as OCR also finds them, or back to front.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_LAST_WORD = re.compile(r"[\w-]{0,60}[^\W\d][-\u2010]$")
_FIRST_WORD = re.compile(r"[\w-]+")
_PROSE_CHARACTERS = 18
_COLUMN_LINES = 3


class Line(NamedTuple):
    """A line, or the part of one that lies in one column or cell. Heights grow downwards."""

    text: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def is_level_with(self, other: "Line") -> bool:
        return min(self.bottom, other.bottom) - max(self.top, other.top) > 0.45 * min(self.height, other.height)


def arrange(lines: list[Line]) -> str:
    if not lines:
        return ""
    whole = " ".join(line.text for line in lines).lower()
    lines = _in_columns(lines, right_to_left=len(RIGHT_TO_LEFT.findall(whole)) * 2 > len(whole))
    steps = [b.bottom - a.bottom for a, b in pairwise(lines) if b.bottom > a.bottom and not a.is_level_with(b)]
    spacing = median(steps) if steps else 0
    pieces = [lines[0].text]
    beside = False
    for before, line in pairwise(lines):
        if before.is_level_with(line):
            pieces.append("" if abs(line.left - before.right) < 0.1 * line.height and line.text[0] in ",.;:)" else " ")
        elif broken := _LAST_WORD.search(before.text[-62:]):
            if _is_one_word(broken[0], line.text, whole):
                pieces[-1] = before.text[:-1]
        elif line.text[0].islower() and not beside:
            pieces.append(" ")
        elif line.bottom - before.bottom > 1.4 * spacing:
            pieces.append("\n\n")
        elif beside or not _is_unspaced_wrap(before, line):
            pieces.append("\n")
        beside = before.is_level_with(line) and line.left - before.right > 2 * line.height
        pieces.append(line.text)
    return "".join(pieces)


def _is_one_word(start: str, rest: str, page: str) -> bool:
    """Whether a hyphen at the end of a line was put there by the typesetter, as in "ef-ficient"."""
    end = _FIRST_WORD.match(rest)
    if not end or not rest[0].islower():
        return False
    return f"{start}{end[0]}".lower() not in page and not (start.count("-") > 1 and "-" in end[0])


def _is_unspaced_wrap(before: Line, line: Line) -> bool:
    is_full = len(before.text) > 10 and before.right > line.right - 2 * line.height
    return is_full and before.text[-1] not in "。！？：" and all(map(_UNSPACED.match, (before.text[-1], line.text[0])))


def _in_columns(lines: list[Line], right_to_left: bool) -> list[Line]:
    edges = Counter(round(line.left / 4) for line in lines if _length(line) >= _PROSE_CHARACTERS)
    gutters = sorted(4 * edge - 3 for edge, count in edges.items() if count + edges[edge + 1] >= _COLUMN_LINES)
    for gutter in gutters:
        lines = list(_parted_at(gutter, lines, right_to_left))
    return lines


def _parted_at(gutter: float, lines: list[Line], right_to_left: bool) -> Iterator[Line]:
    for crosses, group in groupby(lines, lambda line: line.left < gutter < line.right):
        run = list(group)
        left, right = [line for line in run if line.left < gutter], [line for line in run if line.left >= gutter]
        if crosses or not (_is_prose(left) and _is_prose(right)):
            yield from run
            continue
        # Painting across switches sides twice for each line; a table whose cells have two lines, only once.
        sides = [line.left < gutter for line in run if _length(line) >= _PROSE_CHARACTERS]
        switches = sum(a != b for a, b in pairwise(sides))
        is_across = switches > 1.2 * min(sides.count(True), sides.count(False))
        is_abreast = left[0].top < right[-1].bottom and right[0].top < left[-1].bottom
        if is_across or (switches == 1 and is_abreast and min(len(left), len(right)) * 3 > len(run)):
            yield from right + left if right_to_left else left + right
        else:
            yield from run


def _length(line: Line) -> int:
    return len(line.text) * (2 if _UNSPACED.match(line.text) else 1)


def _is_prose(lines: list[Line]) -> bool:
    """Long lines that carry on from each other, or else fill their column evenly. A table's cells seldom do."""
    if len(lines) < _COLUMN_LINES or median(map(_length, lines)) < _PROSE_CHARACTERS:
        return False
    carrying_on = sum(line.text[0].islower() and " " in line.text for line in lines)
    widths = [line.right - line.left for line in lines]
    nearly_widest = 0.8 * max(widths)
    full = sum(width > nearly_widest for width in widths)
    is_wordy = median(len(line.text.split()) + len(_UNSPACED.findall(line.text)) / 2 for line in lines) >= 5
    return carrying_on * 3 >= len(lines) or (is_wordy and full * 3 >= len(lines) * 2)
