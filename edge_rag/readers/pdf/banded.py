"""Tables of text with rules between their rows but no bars, as papers and manuals have them.

Their cells may be whole paragraphs, close together, which look like columns of prose. So they are found first, by a
stack of equal rules whose bands all leave the same strips white.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.grid import Grid, Slots
from edge_rag.readers.pdf.headings import CAPTION
from edge_rag.readers.pdf.page import Box, Line, bounds, by_left, line_of, rows_of, type_size
from edge_rag.readers.pdf.rows import unwrapped

# In ems: the narrowest white strip that parts columns.
_GUTTER = 0.6
_SHORTEST_POINTS = 120
_HEADER_LINES = 3
_HEADER_POINTS = 16


def tables(lines: list[Line], rules: list[Box]) -> tuple[list[Grid], list[Line]]:
    """The banded tables, and the lines that are outside them."""
    stacks: dict[tuple[int, int], list[Box]] = {}
    for rule in rules:
        if rule.width > _SHORTEST_POINTS:
            stacks.setdefault((round(rule.left / 4), round(rule.right / 4)), []).append(rule)
    grids = []
    for stack in stacks.values():
        for bands in _runs(lines, stack) if len(stack) > 2 else ():
            if grid := _table(bands):
                grids.append(grid)
                taken = {line for band in bands for line in band}
                lines = [line for line in lines if line not in taken]
    return grids, lines


def _runs(lines: list[Line], rules: list[Box]) -> Iterator[list[list[Line]]]:
    """The bands between rules, in runs that no caption or paragraph interrupts."""
    # The header may have no rule above it.
    first = rules[0]
    above = Box(first.left, first.top - _HEADER_POINTS, first.right, first.top)
    boxes = [above, *(Box(a.left, a.top, a.right, b.top) for a, b in pairwise(rules))]
    bands = (band for box in boxes if (band := [line for line in lines if box.holds(line)]))
    for is_split, run in groupby(bands, lambda band: len(_columns(band)) > 1):
        if is_split:
            own = list(run)
            # A caption's number may be set off like a cell.
            yield own[1:] if CAPTION.match(min(own[0], key=by_left).text) else own


def _columns(lines: list[Line]) -> list[Box]:
    narrowest = _GUTTER * type_size(lines)
    columns: list[Box] = []
    for word in sorted((word for line in lines for word in line.words), key=by_left):
        if columns and word.left - columns[-1].right < narrowest:
            columns[-1].right = max(columns[-1].right, word.right)
        else:
            columns.append(Box(*word.edges))
    return columns


def _table(bands: list[list[Line]]) -> Grid | None:
    lines = [line for band in bands for line in band]
    if len(bands) < 2 or len(rows_of(bands[0])) > _HEADER_LINES:
        return None
    # Figures are better placed by their alignment, which knows of signs and of names that span.
    if sum(marks.is_figure(line.text) for line in lines) * 5 > len(lines):
        return None
    columns = _named(_columns(lines), bands[0])
    header = _slots(bands[0], columns)
    if len(columns) < 2 or any(
        len(line.words) > 8 or marks.is_figure(line.text) for slot in header if isinstance(slot, list) for line in slot
    ):
        return None
    rows = [header]
    for band in bands[1:]:
        printed = [_slots(row, columns) for row in rows_of(band)]
        rows += unwrapped(printed, columns, []) if len(bands) < 4 or _has_rows(printed) else [_slots(band, columns)]
    is_set_off = len(bands) < 4 or all(line.bold for line in bands[0])
    if not is_set_off and len(columns) == 2:
        return Grid(*bounds(lines).edges, rows, columns)
    return Grid(*bounds(lines).edges, rows, columns, header_rows=1, is_guessed=not is_set_off)


def _named(columns: list[Box], header: list[Line]) -> list[Box]:
    """A column with no name, other than the first, is part of its neighbour, as bullets and their items are."""
    named = columns[:1]
    for column in columns[1:]:
        if any(word.overlap(column) > 0 for line in header for word in line.words):
            named.append(column)
        else:
            named[-1].right = column.right
    return named


def _has_rows(printed: list[Slots]) -> bool:
    """Whether a band is a group of rows: several of its lines begin afresh, in one column after another."""
    starts = [[slot[0].text[0] for slot in row if isinstance(slot, list) and slot] for row in printed]
    return sum(len(row) > 1 and not any(map(str.islower, row)) for row in starts) * 3 > 2 * len(printed) > 2


def _slots(lines: list[Line], columns: list[Box]) -> Slots:
    slots: Slots = []
    for column in columns:
        parts = ((line, [word for word in line.words if column.left <= word.centre <= column.right]) for line in lines)
        slots.append([line_of(words, line.order) for line, words in parts if words])
    return slots
