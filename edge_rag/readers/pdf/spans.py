"""The columns that each name stands for, in the header of a table that has no bars."""

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.alignment import covered, nearest
from edge_rag.readers.pdf.page import Box, Line, Row


def name_spans(row: Row, lower: list[Row], columns: list[Box], rules: list[Box]) -> list[list[int]]:
    """The columns that each name in a row of the header stands for. `lower` are the header's rows below it."""
    spans = [covered(line, columns) or [nearest(line, columns)] for line in row]
    if len(row) == 1 and row[0].left < columns[0].right:
        return [[0]]
    if _is_unit(row):
        return [list(range(1, len(columns)))]
    if len(row) == len(columns) or (len(row) == len(columns) - 1 and spans[0][0] > 0):
        return [[index] for index in range(len(columns) - len(row), len(columns))]
    lower = [own for own in lower if not _is_unit(own) and own[-1].right > columns[1].left]
    below = [cell for cell in lower[0] if cell.right > columns[1].left] if lower else []
    count = sum(span != [0] for span in spans)
    widened = []
    for line, span in zip(row, spans, strict=True):
        taken = {0, *(index for other in spans if other is not span for index in other)} - set(span[-1:])
        free = [index for index in range(len(columns)) if index not in taken or (index in span and index)]
        span = [index for index in span if index] or span
        floor = min(below[0].middle if below else line.bottom + line.height, line.bottom + line.height)
        under = [
            rule
            for rule in rules
            if line.bottom - 0.15 * line.height < rule.top < floor and rule.left < line.centre < rule.right
        ]
        ruled = [
            index
            for rule in under[:1]
            for index, column in enumerate(columns)
            if rule.overlap(column) > column.width / 2
        ]
        is_repeated = len({cell.text for cell in below}) < len(below) or all(
            marks.is_period(cell.text[-4:]) for cell in below
        )
        if span == [0]:
            pass
        elif len(ruled) > 1 and 0 not in ruled and sum(under[0].overlap(other) > 0 for other in row) == 1:
            span = ruled
        elif (
            not under
            and any(_wraps_into(line, cell) for cell in below)
            and sum(cell.overlap(line) > 0 for cell in below) == 1
        ):
            span = [nearest(line, columns)]
        elif len(below) >= 2 * count and (len(span) > 1 or is_repeated or not covered(line, columns)):
            span = _centred(line, span, free, columns, len(below) / count)
        elif not lower:
            span = _centred(line, span, free, columns, None)
        widened.append(span)
    return widened


def _is_unit(row: Row) -> bool:
    """Whether a row of the header is a remark on all the figures, such as "(in thousands)"."""
    return len(row) == 1 and row[0].text[0] + row[0].text[-1] == "()"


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
