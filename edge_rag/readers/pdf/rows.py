"""Which printed rows of a table are one row, whose cells wrap.

Each boundary between printed rows gets a bond, from the rules, the spacing and the words on its two sides. Rows with a
positive bond are one, but no row has two figures in a column: there the weakest bond between them gives way.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from edge_rag.readers.document import Merged
from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.grid import Slots, lines_in, text_in
from edge_rag.readers.pdf.page import Box, Line, bounds

_CERTAIN = 100.0
_LINKING_WORD = re.compile(r"(?:[,&/]|\w-|\b(?:and|or|of|to|for|in|on|from|by|the|with|per|at|before|under))$")


def unwrapped(rows: list[Slots], columns: list[Box], dividers: list[float]) -> list[Slots]:
    """`dividers` are the heights at which rules or shading run across the table."""
    figures = [{at for at, slot in enumerate(row) if slot and marks.is_figure(text_in(slot))} for row in rows]
    bonds = list(_bonds(rows, figures, columns, dividers)) if len(rows) > 1 else []
    starts, latest = [0], dict.fromkeys(figures[0], 0) if rows else {}
    for index in range(1, len(rows)):
        clash = max((latest[column] for column in figures[index] if column in latest), default=-1)
        if bonds[index - 1] <= 0:
            starts.append(index)
        elif clash >= starts[-1]:
            starts.append(min(range(index, clash, -1), key=lambda start: bonds[start - 1]))
        latest |= dict.fromkeys(figures[index], index)
    return [_merged(rows[start:end]) for start, end in pairwise([*starts, len(rows)]) if start < end]


def _merged(rows: list[Slots]) -> Slots:
    return rows[0] if len(rows) == 1 else [lines_in(slots) for slots in zip(*rows, strict=True)]


def _bonds(rows: list[Slots], figures: list[set[int]], columns: list[Box], dividers: list[float]) -> Iterator[float]:
    boxes = [bounds(lines_in(row)) for row in rows]
    gaps = [(b.top - a.bottom) / min(a.height, b.height) for a, b in pairwise(boxes)]
    is_divided = [any(a.middle < divider < b.middle for divider in dividers) for a, b in pairwise(boxes)]
    # Rows that are surely apart show how this table parts its rows: by rules, by space, or not at all.
    has_figures = sum(bool(own - {0}) for own in figures) > 1
    sure = [at for at, row in enumerate(rows) if (figures[at] - {0} if has_figures else row[0] and lines_in(row[1:]))]
    spans = list(pairwise(sure))
    is_ruled = sum(any(is_divided[a:b]) for a, b in spans) >= (0.8 if has_figures else 0.5) * len(spans) > 0
    tight = min((gap for gap in gaps if gap > -0.2), default=0)
    wide = median([max(gaps[a:b]) for a, b in spans]) if spans else tight
    wide = wide if has_figures else max(wide, sorted(gaps)[len(gaps) * 3 // 4])
    # In a column whose entries begin in lower case, that is no sign of wrapping.
    firsts = (next((text_in(slot) for slot in slots if slot), "") for slots in zip(*rows, strict=True))
    is_cased = [not text[:1].islower() for text in firsts]
    for index, (above, row) in enumerate(pairwise(rows)):
        gap = gaps[index]
        if is_divided[index] or Merged.LEFT in row + above or (gap > 1.2 and not is_ruled):
            yield -_CERTAIN
        elif gap < -0.2:
            yield _CERTAIN
        else:
            bond = 2.5 if is_ruled else 0 if wide < tight + 0.2 else 2.5 if gap < (tight + wide) / 2 else -2.5
            yield bond + _shape(above, row, figures[index], figures[index + 1]) + _words(above, row, columns, is_cased)


def _shape(above: Slots, row: Slots, had_figures: set[int], figures: set[int]) -> float:
    """What the filled cells say. A row mostly begins with a label, and one with nothing but a label may be a title."""
    if not row[0]:
        is_title = text_in(above[0]).endswith(":") and not lines_in(above[1:])
        return 2.5 if not figures else 1 if not had_figures - {0} and not is_title else -1
    if not above[0]:
        return -2
    if any(a and b for a, b in zip(above[1:], row[1:], strict=True)):
        return -7
    return -3.5 if lines_in(row[1:]) and lines_in(above[1:]) else -1.5


def _words(above: Slots, row: Slots, columns: list[Box], is_cased: list[bool]) -> float:
    """What the words say, in each column that has some on both sides of the boundary."""
    bond = 0.0
    for at, (upper, lower) in enumerate(zip(above, row, strict=True)):
        if isinstance(upper, list) and isinstance(lower, list) and upper and lower:
            last, first = upper[-1], lower[0]
            is_next = (marks.is_date(last.text) and marks.is_date(first.text)) or (
                _is_numbered(first) and bool(lines_in(row[1:]))
            )
            if at == 0 and (last.bold != first.bold or last.text.endswith(":") or is_next):
                return -_CERTAIN
            is_in_brackets = last.text.count("(") > last.text.count(")")
            if (first.text[0].islower() and is_cased[at]) or _LINKING_WORD.search(last.text) or is_in_brackets:
                bond += 5
            elif at == 0 and not first.text.endswith(":"):
                bond += _label(last, first, columns[0], bool(lines_in(above[1:])), bool(lines_in(row[1:])))
    return bond


def _is_numbered(line: Line) -> bool:
    return marks.is_mark(line.text) or marks.mark_of(line)[-1:] in (".", ")")


def _label(last: Line, first: Line, column: Box, had_values: bool, has_values: bool) -> float:
    """What the first column says, where its next line begins with a capital."""
    if first.text[0] == "(" and not marks.mark_of(first):
        return 2
    if last.right + first.words[0].width + 2 * last.height < column.right:
        return -1.5
    if had_values:
        return 1.75 if first.left > last.left + 1 and not has_values else 0.75
    return 2 if len(last.words) > 3 else 0.75
