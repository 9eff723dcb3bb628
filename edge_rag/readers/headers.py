"""Finds what a table's rows are: titles, a header, labels with their values, or the start of another table.

A header's cells differ in kind from those beneath them, as words do from amounts. Where nothing tells, a table's first
row is taken for its header, but rows after a gap get no names: a wrong name misleads, and a missing one does not.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import NamedTuple

from edge_rag.index import cells
from edge_rag.readers.grid import GridRow

SURVEYED_ROWS = 30
_MOST_ABOVE = 12
_MOST_HEADER_ROWS = 4
_MOST_UNMARKED_PAIRS = 12
_NAME_CHARACTERS = 200
_MISSING = {"", "-", "–", "—", "?", "n/a", "na", "#n/a", "nan", "none", "null", "tbd", "unknown"}
_YEAR = re.compile(r"(19|20)\d\d([/–-](19|20)?\d\d)?")
_FIGURE = re.compile(r"\W{0,4}\d[\d\s.,:/'’%+-]*\W{0,3}")
_RUNS = re.compile(r"(\d+)|[^\W\d]+")
_WORDS, _NUMBER = "words", "number"


class Layout(NamedTuple):
    """The rows before `start` are titles and notes, and those up to `end` are the header."""

    start: int = 0
    end: int = 0
    names: tuple[str, ...] = ()
    is_pairs: bool = False


def declared(rows: Sequence[GridRow], count: int) -> Layout:
    """Where the file says how many rows the header has. A title across the whole of it names no column."""
    start = 0
    while start < count - 1 and len(rows[start].filled) == 1 and rows[start].texts[0]:
        start += 1
    if not count:
        return Layout(is_pairs=all(len(row.filled) <= 2 for row in rows) and _are_pairs(rows, has_no_header=True))
    return Layout(start, count, _names(rows[start:count]))


def found(rows: Sequence[GridRow], is_export: bool = False) -> Layout:
    """From a table's first rows. An export, such as a CSV file, nearly always has a header."""
    if all(len(row.filled) < 2 for row in rows):
        body = _block(rows, 1)
        is_column = len(body) > 1 and rows[0].filled == body[0].filled and _is_value(body[0].texts[-1])
        is_headed = is_column and _is_header(rows[0], body, default=False)
        return Layout(0, 1, _names(rows[:1])) if is_headed else Layout()
    start = _first_full_row(rows)
    block = _block(rows, start)
    if all(len(row.filled) <= 2 for row in block) and (_are_pairs(block) or (not is_export and _may_be_pairs(block))):
        return Layout(start, start, is_pairs=True)
    end = start + 1
    while end - start < _MOST_HEADER_ROWS and _extends_header(rows[start:end], _block(rows, end)):
        end += 1
    if end == start + 1 and not _is_header(rows[start], _block(rows, end), default=True):
        return Layout(start, start)
    while (
        start
        and end - start < _MOST_HEADER_ROWS
        and not rows[start].follows_gap
        and _groups(*rows[start - 1 : start + 1])
    ):
        start -= 1
    return Layout(start, end, _names(rows[start:end]))


def after_gap(
    rows: Sequence[GridRow], layout: Layout, header: GridRow | None, body: Sequence[GridRow]
) -> Layout | None:
    """The layout of another table that begins with these rows, or None if they go on with the `body` before."""
    titles = len(list(takewhile(lambda row: len(row.filled) < 2, rows[:4])))
    if not (block := _block(rows, titles)) or not body:
        return None
    first, rest = block[0], block[1:]
    if not layout.names:
        other = found(rows)
        return other if other.is_pairs != layout.is_pairs or (other.names and _is_header(first, rest, False)) else None
    if len(layout.names) > 2 and all(len(row.texts) <= 2 for row in block) and rest and _are_pairs(block):
        return Layout(titles, titles, is_pairs=True) if _lean(rest[-1], body) > 0 or _lean(first, body) > 0 else None
    if rest and not rest[0].follows_gap and _is_header(first, rest, default=False) and not _recurs(first, body):
        return found(rows)
    if not rest or rest[0].follows_gap or _lean(first, body) < 0 or (header and header.emphasised):
        return None
    if _lean(first, body) > 0 or len(first.texts) > len(layout.names):
        return found(rows) if _is_header(first, rest, default=True) else None
    has_values = any(_is_value(text) for row in block for text in row.texts)
    return None if has_values or any(_recurs(row, body) for row in block) else Layout()


def _block(rows: Sequence[GridRow], start: int) -> Sequence[GridRow]:
    """The rows from `start` to the next gap. Some programs leave a gap after the header, or after every row."""
    end = start + 1
    while end < len(rows) and (not rows[end].follows_gap or all(row.follows_gap for row in rows[end : end + 3])):
        end += 1
    return rows[start:end]


def _first_full_row(rows: Sequence[GridRow]) -> int:
    """What lies above it is a title or notes, such as "Exported on | 2024-05-01" over three columns."""
    several = [index for index, row in enumerate(rows) if len(row.filled) > 1]
    start = several[0]
    for index, following in pairwise(several[:_MOST_ABOVE]):
        is_alone = len(_block(rows, index)) == 1 and index == start
        if is_alone and _is_header(rows[following], _block(rows, following)[1:], default=False):
            start = following
    block = _block(rows, start)
    widths = sorted(width for row in block if (width := len(row.filled)) > 1)
    usual = widths[len(widths) * 3 // 4]
    for index, row in enumerate(block[:_MOST_ABOVE]):
        if len(row.filled) * 2 > usual and (len(row.texts) > 2 or usual == 2) and len(row.filled) > 1:
            return start + index if _is_header(row, block[index + 1 :], default=True) else start
    return start


def _are_pairs(rows: Sequence[GridRow], has_no_header: bool = False) -> bool:
    """Whether rows of two cells are labels with their values. A table's column holds one kind, and values many."""
    pairs = [(row, row.filled[0], row.filled[1]) for row in rows if len(row.filled) == 2]
    labels, values = [row.texts[label] for row, label, _ in pairs], [row.texts[value] for row, _, value in pairs]
    if not pairs or any(map(_is_value, labels)):
        return False
    if sum(label.endswith((":", "：")) for label in labels) * 2 > len(labels):
        return True
    if len(set(labels)) < len(labels) or (pairs[0][0].emphasised and not pairs[-1][0].emphasised):
        return False
    if has_no_header or all(_is_bold(row, label) and not _is_bold(row, value) for row, label, value in pairs):
        return True
    kinds = Counter(_NUMBER if _YEAR.fullmatch(text) else _kind(text) for text in values[1:] if _kind(text))
    kinds = Counter(kind if kind in (_WORDS, _NUMBER, "date") else "code" for kind in kinds.elements())
    is_mixed = len(kinds) > 1 and max(kinds.values()) < 0.7 * kinds.total()
    return is_mixed or (_is_value(values[0]) and not _YEAR.fullmatch(values[0]) and _lean(pairs[0][0], rows[1:]) <= 0)


def _may_be_pairs(rows: Sequence[GridRow]) -> bool:
    """Nothing sets the first of these few rows apart. If it is a header after all, it is still in their passage."""
    has_figures = any(_is_value(row.texts[row.filled[0]]) for row in rows if row.filled)
    is_plain = not has_figures and not _is_header(rows[0], rows[1:], default=False)
    return len(rows) <= _MOST_UNMARKED_PAIRS and is_plain and len({row.texts[0] for row in rows}) == len(rows) > 1


def _is_bold(row: GridRow, column: int) -> bool:
    return column in row.cells and row.cells[column].bold


def _is_header(row: GridRow, body: Sequence[GridRow], default: bool) -> bool:
    if row.emphasised and body and sum(one.emphasised for one in body) * 2 < len(body) and _lean(row, body) >= 0:
        return True
    if lean := _lean(row, body):
        return lean > 0
    return default and not any(map(_is_value, row.texts)) and not any(text.endswith(":") for text in row.texts[:1])


def _extends_header(header: Sequence[GridRow], rows: Sequence[GridRow]) -> bool:
    """Whether the next row holds the parts of merged names, or units."""
    if len(rows) < 2 or rows[0].follows_gap:
        return False
    last, row, body = header[-1], rows[0], rows[1:]
    if last.texts[0] and _lean(last, body) < 0:
        return False
    if row.from_above:
        return _lean(row, body) >= 0 and (bool(last.from_left) or _lean(row, body) > 0)
    has_groups = last.from_left or "" in last.texts[1:] or len(row.texts) > len(last.texts)
    is_indented = not row.texts[0] and any(one.texts[0] for one in body[:2])
    if len(row.filled) < 2 and not is_indented:
        return False
    return bool(has_groups or is_indented or (last.emphasised and row.emphasised)) and _is_header(row, body, False)


def _groups(row: GridRow, header: GridRow) -> bool:
    """Whether a row above the header names groups of its columns. A title or a note starts in the first."""
    if len(row.texts) == 2 and row.texts[0] and header.texts[0]:
        return False
    has_room = row.from_left or "" in row.texts or not header.texts[0]
    names = [row.texts[column] for column in row.filled]
    return bool(has_room) and row.filled != [0] and all(_kind(name) != _NUMBER for name in names)


def _names(header: Sequence[GridRow]) -> tuple[str, ...]:
    """A name in an upper row also heads the blank places to its right, unless that row merges its cells itself."""
    parts: list[list[str]] = [[] for _ in range(max(len(row.texts) for row in header))]
    for depth, row in enumerate(header, 1):
        group = ""
        for column, own in enumerate(parts):
            is_grouped = not row.from_left and any(lower.text(column) for lower in header[depth:])
            group = row.name(column) or (group if is_grouped else "")
            own += [group] if group and group not in own else []
            if column == 0 and not any(lower.text(0) for lower in header[depth:]):
                group = ""
    return tuple(" ".join(own).rstrip(":： ")[:_NAME_CHARACTERS] for own in parts)


def _lean(row: GridRow, body: Sequence[GridRow]) -> int:
    """How many more of a row's cells are unlike those beneath them than like them. Words over words tell nothing."""
    figures = [text for text in row.texts if _kind(text) in (_NUMBER, "year")]
    counted = [int(text) for text in figures if text.isdecimal() and len(text) < 5]
    steps = {later - earlier for earlier, later in pairwise(counted)}
    # Years head columns, and so do 1, 2, 3.
    is_series = len(counted) == len(figures) > 2 and steps == {1} and not _is_value(row.texts[0])
    years = sum(_kind(text) == "year" for text in figures)
    lean = 0
    for column in row.filled:
        text, kind = row.texts[column], _kind(row.texts[column])
        below = [one.texts[column] for one in body if column < len(one.texts) and column not in one.from_left]
        kinds = Counter(filter(None, map(_kind, below)))
        if not kind or not kinds or column in row.from_above:
            continue
        usual, count = kinds.most_common(1)[0]
        if is_series and kind == _NUMBER:
            lean += 1
        elif kind == usual == _WORDS:
            lean -= below.count(text) > 0 and not any(one.texts == row.texts for one in body)
        elif kind == usual or (kind == _NUMBER and usual == "year"):
            lean -= 1
        elif kind == "year" and usual == _NUMBER:
            lean += years > 1 or not row.texts[0]
        elif kind == _NUMBER:
            lean -= 1
        elif usual != _WORDS and (count * 2 > kinds.total() or _WORDS not in kinds):
            lean += kind == _WORDS or usual in (_NUMBER, "year", "date")
    return lean


def _recurs(row: GridRow, body: Sequence[GridRow]) -> bool:
    return any(row.texts[column] == one.text(column) for column in row.filled for one in body)


def _is_value(text: str) -> bool:
    return _kind(text) in (_NUMBER, "year", "date")


@lru_cache(4096)
def _kind(text: str) -> str:
    """ "" for a blank, and the shape of a code or an address, such as "a-9"."""
    if text.lower() in _MISSING or text.startswith("[formula"):
        return ""
    if _YEAR.fullmatch(text):
        return "year"
    if (value := cells.parse(text, day_first=True)) is not None:
        return "truth" if isinstance(value, bool) else _NUMBER if isinstance(value, int | float) else "date"
    if _FIGURE.fullmatch(text):
        return _NUMBER
    if len(text) < 60 and " " not in text and ("@" in text or "://" in text):
        return "address"
    if len(text) < 30 and any(map(str.isdigit, text)):
        return _RUNS.sub(lambda run: "9" if run[1] else "a", text)
    return _WORDS
