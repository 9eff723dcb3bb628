"""The columns that each name stands for, in the header of a table that has no bars."""

import re
from itertools import combinations, pairwise

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.alignment import covered, nearest
from edge_rag.readers.pdf.page import Box, Line, Row, bounds, by_left

Spans = list[list[int]]

_UNIT = re.compile(r"\bin |thousand|illion|000|except|[%$£€]", re.I)


def name_spans(header: list[Row], columns: list[Box], rules: list[Box]) -> list[Spans]:
    """For each printed row of a header, the columns of each of its lines. Upper names depend on those below them."""
    found: list[Spans] = []
    below: list[tuple[Line, list[int]]] = []
    for row in reversed(header):
        if len(row) == 1 and row[0].left < columns[0].right:
            found.append([[0]])
        elif _is_unit(row, columns):
            found.append([list(range(1, len(columns)))])
        else:
            found.append(_spans(row, header, below, columns, rules))
            own = [(line, span) for line, span in zip(row, found[-1], strict=True) if span != [0]]
            # A name that wraps in one column hides none of those beside it from the row above.
            named = {index for _, span in own for index in span}
            below = sorted(own + [item for item in below if named.isdisjoint(item[1])], key=lambda item: item[1])
    return found[::-1]


def _is_unit(row: Row, columns: list[Box]) -> bool:
    """Whether a row of the header is a remark on all the figures, such as "(in thousands)"."""
    text = row[0].text
    is_remark = len(row) == 1 and text[0] + text[-1] == "()"
    return is_remark and (_is_centred_on_the_figures(row[0], columns) or bool(_UNIT.search(text)))


def _is_centred_on_the_figures(line: Line, columns: list[Box]) -> bool:
    figures = bounds(columns[1:])
    return abs(line.centre - figures.centre) < 0.08 * figures.width


def _spans(
    row: Row, header: list[Row], below: list[tuple[Line, list[int]]], columns: list[Box], rules: list[Box]
) -> Spans:
    spans = [covered(line, columns) or [nearest(line, columns)] for line in row]
    if len(row) == len(columns) or (len(row) == len(columns) - 1 and spans[0][0] > 0):
        return [[index] for index in range(len(columns) - len(row), len(columns))]
    count = sum(span != [0] for span in spans)
    names = [cell.text for cell, _ in below]
    are_repeated = len(set(names)) < len(names) or all(marks.is_period(name[-4:]) for name in names)
    widened = []
    for line, own in zip(row, spans, strict=True):
        span = [index for index in own if index] or own
        taken = {0, *(index for other in spans if other is not own for index in other)}
        free = sorted({*span, *range(len(columns))} - (taken - set(span)))
        under = [(cell, theirs) for cell, theirs in below if cell.overlap(line) > 0]
        rule = _underline(line, row, [cell for cell, _ in below], rules)
        ruled = [index for index, column in enumerate(columns) if rule and rule.overlap(column) > column.width / 2]
        if span == [0]:
            pass
        elif (
            rule
            and (len(ruled) > 1 or (ruled and below and len(row) > 1))
            and 0 not in ruled
            and sum(rule.overlap(other) > 0 for other in row) == 1
        ):
            span = ruled
        elif len(under) == 1 and (count == len(below) or (not rule and _wraps_into(line, under[0][0]))):
            span = under[0][1]
        elif count == 1 and len(below) > 1 and _is_centred_on_the_figures(line, columns):
            span = list(range(1, len(columns)))
        elif len(below) >= 2 * count and (len(span) > 1 or are_repeated or not covered(line, columns)):
            span = _centred(line, span, free, columns, sum(len(theirs) for _, theirs in below) / count)
        elif not under:
            # The last line of a name may take in a neighbouring column that has no name of its own.
            fuller = (own for own in header if len(own) >= len(row) and len(own) > 1)
            named = {nearest(other, columns) for own in fuller for other in own if other.overlap(line) <= 0}
            named |= {index for _, theirs in below for index in theirs}
            span = _centred(line, span, [index for index in free if index in span or index not in named], columns, None)
        widened.append(span)
    return widened


def _underline(line: Line, row: Row, below: list[Line], rules: list[Box]) -> Box | None:
    """The rule under a name. It may be drawn column by column, so it is the widest run centred on it."""
    pieces = [
        rule
        for rule in rules
        if -0.15 < (rule.top - line.bottom) / line.height < 1
        and not any(cell.middle < rule.top and cell.overlap(rule) > 0 for cell in below)
    ]
    if not (own := [rule for rule in pieces if rule.overlap(line) > 0]):
        return None
    others = [other for other in row if other is not line]
    level = [rule for rule in pieces if abs(rule.top - own[0].top) < 1]
    level = sorted(
        (rule for rule in level if rule in own or all(rule.overlap(other) <= 0 for other in others)), key=by_left
    )
    runs = (level[start:end] for start, end in combinations(range(len(level) + 1), 2))
    whole = (bounds(run) for run in runs if all(b.left - a.right < 1.2 * line.height for a, b in pairwise(run)))
    centred = [rule for rule in whole if abs(rule.centre - line.centre) < line.height / 2]
    return max(centred, key=lambda rule: rule.width, default=own[0])


def _wraps_into(line: Line, below: Line) -> bool:
    offset = min(abs(line.left - below.left), abs(line.centre - below.centre), abs(line.right - below.right))
    is_close = offset < 0.4 * line.height and below.top - line.bottom < 0.45 * line.height
    return is_close and not marks.is_period(below.text) and not marks.is_period(line.text)


def _centred(line: Line, span: list[int], free: list[int], columns: list[Box], share: float | None) -> list[int]:
    """The run of free columns that a name is centred on, or starts with. `share` is how long it is likely to be."""

    def misfit(run: range) -> float:
        left, right = columns[run[0]].left, columns[run[-1]].right
        offset = min(abs((left + right) / 2 - line.centre), abs(left - line.left) + line.height)
        if len(run) == 1:
            offset = min(offset, abs(right - line.right))
        return offset / line.height + (1.5 * abs(len(run) - share) if share else 0.3 * len(run))

    runs = (range(start, end + 1) for start in free if start <= span[0] for end in free if end >= span[-1])
    return list(min((run for run in runs if set(run) <= set(free)), key=misfit, default=span))
