"""Tables whose cells are drawn: rules and bars that cross, and the lines between them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

from edge_rag.readers.document import Merged
from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.grid import Grid, Slot, Slots, header_of, lines_in, text_in
from edge_rag.readers.pdf.page import Box, Drawing, Line, bounds, by_top, line_of, rows_of
from edge_rag.readers.pdf.rows import unwrapped

# In points: how far a stroke may stop short of another, and the narrowest row or column.
_REACH = 3.0
_NARROWEST = 4.0
# More strokes than this are a plan or a map.
_STROKES = 3000
_DIGIT = re.compile(r"\d")
_SHAPE = re.compile(r"\w+")


def tables(lines: list[Line], drawing: Drawing) -> tuple[list[Grid], list[Line]]:
    """The ruled tables, and the lines that are outside them."""
    grids = []
    for rules, bars in _lattices(drawing):
        box = bounds([*rules, *bars])
        inside = [line for line in lines if box.holds(line)]
        if (
            len(inside) > 2
            and not _has_labels_outside(box, inside, lines)
            and (grid := _table(inside, rules, bars, box, drawing))
        ):
            grids.append(grid)
            taken = {*inside, *_take_header_above(grid, lines)}
            lines = [line for line in lines if line not in taken]
    return grids, lines


def _has_labels_outside(box: Box, inside: list[Line], lines: list[Line]) -> bool:
    """Whether strokes frame only the figures of a wider table, which is then better read by its alignment."""
    firsts = [row[0] for row in rows_of(inside)]
    if sum(marks.is_figure(line.text) or not any(map(str.isalpha, line.text)) for line in firsts) * 3 < len(firsts) * 2:
        return False
    beside = [line for line in lines if line.right < box.left and box.top < line.middle < box.bottom]
    labels = [row[0] for row in rows_of(beside)]
    level = sum(any(abs(label.bottom - line.bottom) < 0.15 * line.height for label in labels) for line in firsts)
    return level * 4 >= len(firsts) * 3 and sum(label.text[0].islower() for label in labels) * 3 < len(labels)


def _take_header_above(grid: Grid, lines: list[Line]) -> list[Line]:
    """The names of the columns may stand just outside the frame, each over its own. Gives the lines that it took."""
    if grid.header_rows and not grid.is_guessed:
        return []
    above = [line for line in lines if 0 < grid.top - line.middle < 1.5 * line.height and line.overlap(grid) > 0]
    slots: Slots = [
        [line for line in above if column.left - 2 < line.left and line.right < column.right + 2]
        for column in grid.columns
    ]
    if (
        len(lines_in(slots)) != len(above)
        or len(slots) < 3
        or not all(slots[1:])
        or any(marks.is_amount(line.text) for line in above)
    ):
        return []
    grid.rows.insert(0, slots)
    grid.top, grid.header_rows, grid.is_guessed = bounds(above).top, 1, False
    return above


def _lattices(drawing: Drawing) -> list[tuple[list[Box], list[Box]]]:
    """The groups of strokes that touch, the smallest first, since a table may lie within a frame."""
    rules = drawing.rules
    if not drawing.bars or len(rules) + len(drawing.bars) > _STROKES:
        return []
    leaders = list(range(len(rules)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = index = leaders[leaders[index]]
        return index

    # Bars stop at a double rule, and begin again below it.
    for index, (a, b) in enumerate(pairwise(rules)):
        if b.top - a.top < 2 * _REACH and abs(a.left - b.left) + abs(a.right - b.right) < _REACH:
            leaders[leader(index + 1)] = leader(index)
    touched: list[tuple[Box, int]] = []
    for bar in drawing.bars:
        near = range(
            bisect_left(rules, bar.top - _REACH, key=by_top), bisect_right(rules, bar.bottom + _REACH, key=by_top)
        )
        met = [index for index in near if rules[index].left - _REACH <= bar.left <= rules[index].right + _REACH]
        for index in met[1:]:
            leaders[leader(index)] = leader(met[0])
        touched += [(bar, index) for index in met[:1]]
    groups: dict[int, tuple[list[Box], list[Box]]] = {}
    for bar, index in touched:
        groups.setdefault(leader(index), ([], []))[1].append(bar)
    for index, rule in enumerate(rules):
        if leader(index) in groups:
            groups[leader(index)][0].append(rule)
    return sorted((group for group in groups.values() if len(group[0]) > 1), key=lambda group: bounds(group[1]).height)


def _edges(places: Iterable[float]) -> list[float]:
    edges: list[float] = []
    for place in sorted(places):
        if not edges or place - edges[-1] > _NARROWEST:
            edges.append(place)
    return edges


def _index(edges: list[float], place: float) -> int:
    return min(max(bisect_right(edges, place) - 1, 0), len(edges) - 2)


def _table(lines: list[Line], rules: list[Box], bars: list[Box], box: Box, drawing: Drawing) -> Grid | None:
    xs = _edges([box.left, box.right, *(bar.left for bar in bars)])
    ys = _edges(
        [box.top, box.bottom, *(rule.top for rule in rules), *(end for bar in bars for end in (bar.top, bar.bottom))]
    )
    if len(xs) < 3 or len(ys) < 3 or len(xs) * len(ys) > 40 * len(lines):
        return None
    owners = _owners(xs, ys, rules, bars)
    cells: dict[tuple[int, int], list[Line]] = {}
    for line in lines:
        row = owners[_index(ys, line.middle)]
        places = [row[_index(xs, word.centre)] for word in line.words]
        for place in dict.fromkeys(places):
            words = [word for word, own in zip(line.words, places, strict=True) if own == place]
            cells.setdefault(place, []).append(line if len(words) == len(places) else line_of(words, line.order))
    # Where one cell holds figures side by side, the bars part groups of columns, or are a chart's.
    crowded = [
        row for cell in cells.values() for row in rows_of(cell) if sum(marks.is_figure(line.text) for line in row) > 1
    ]
    if sum(map(len, crowded)) * 6 > len(lines):
        return None
    # Padding and double borders make rows and columns in which no cell begins.
    kept_rows, kept_columns = (sorted({place[axis] for place in cells}) for axis in (0, 1))
    if len(kept_columns) < 2 or len(cells) * 5 < len(kept_rows) * len(kept_columns):
        return None
    rows = [_slots(owners, cells, row, kept_columns) for row in kept_rows]
    # A chart has figures scattered over a grid with few crossings.
    is_merged = [isinstance(slot, Merged) for row in rows for slot in row]
    figures = sum(marks.is_figure(line.text) for line in lines)
    if sum(is_merged) * 3 > len(is_merged) and figures * 3 > len(lines) * 2 and len(cells) * 1.5 < len(lines):
        return None
    ends = [start + min(owners[row].count((row, own)) for row, own in cells if own == start) for start in kept_columns]
    columns = [Box(xs[start], box.top, xs[end], box.bottom) for start, end in zip(kept_columns, ends, strict=True)]
    is_shaded = (
        _is_shaded(rows[0], drawing)
        and not _is_shaded(rows[-1], drawing)
        and not _is_shaded(rows[min(2, len(rows) - 1)], drawing)
    )
    rows = [part for row in rows for part in _parted(row, columns)]
    if sum(sum(isinstance(slot, list) and bool(slot) for slot in row) > 1 for row in rows) < 1 + (len(rows) > 3):
        return None
    titles = next(index for index, row in enumerate(rows) if any(slot is not Merged.LEFT for slot in row[1:]))
    count, is_guessed = header_of(rows[titles:], is_shaded and not titles)
    return Grid(*box.edges, rows, columns, titles + count if count else 0, is_guessed)


def _owners(xs: list[float], ys: list[float], rules: list[Box], bars: list[Box]) -> list[list[tuple[int, int]]]:
    """For each place of the lattice, the row and column at which its cell begins."""
    centres, middles = ([(a + b) / 2 for a, b in pairwise(edges)] for edges in (xs, ys))
    walls = {
        (row, bisect_right(xs, bar.left) - 1)
        for bar in bars
        for row in range(bisect_left(middles, bar.top), bisect_right(middles, bar.bottom))
    }
    ceilings = {
        (bisect_right(ys, rule.top) - 1, column)
        for rule in rules
        for column in range(bisect_left(centres, rule.left), bisect_right(centres, rule.right))
    }
    owners: list[list[tuple[int, int]]] = []
    above: list[tuple[int, int]] = []
    for row in range(len(middles)):
        starts = [column for column in range(len(centres)) if not column or (row, column) in walls]
        spans = list(pairwise([*starts, len(centres)]))
        owners.append([])
        for start, end in spans:
            is_open = (start, end) in above and not any((row, column) in ceilings for column in range(start, end))
            owners[-1] += [owners[-2][start] if is_open else (row, start)] * (end - start)
        above = spans
    return owners


def _slots(
    owners: list[list[tuple[int, int]]], cells: dict[tuple[int, int], list[Line]], row: int, columns: list[int]
) -> Slots:
    def slot(column: int) -> Slot:
        owner = owners[row][column]
        if owner not in cells:
            return []
        return cells[owner] if owner == (row, column) else Merged.LEFT if owner[1] != column else Merged.ABOVE

    return [slot(column) for column in columns]


def _is_shaded(row: Slots, drawing: Drawing) -> bool:
    lines = lines_in(row)
    fills = [fill for fill in drawing.fills if fill.colour and min(fill.colour) < 245]
    return all(any(fill.holds(line) for fill in fills) for line in (lines[0], lines[-1]))


def _parted(row: Slots, columns: list[Box]) -> Iterator[Slots]:
    """A row of the lattice is several where figures stand one under another, as in a statement with no rules."""
    figures = [sum(marks.is_amount(line.text) for line in slot) if isinstance(slot, list) else 0 for slot in row]
    printed = rows_of(lines_in(row))
    columns_of = {line: column for column, slot in enumerate(row) if isinstance(slot, list) for line in slot}
    full = sum(
        len({columns_of[line] for line in lines}) > 1 and any(marks.is_amount(line.text) for line in lines)
        for lines in printed
    )
    has_amounts = full > 1 and any(
        count > 1 and count * 2 > len(slot) for count, slot in zip(figures, row, strict=True) if isinstance(slot, list)
    )
    # Dates, times or codes, one under another, have their figures in the same places.
    shapes = [
        {_SHAPE.sub("", line.text) for line in slot}
        for slot in row
        if isinstance(slot, list) and len(slot) > 1 and all(_DIGIT.search(line.text) for line in slot)
    ]
    if not has_amounts and sum(len(shape) == 1 for shape in shapes) < 2:
        yield row
        return
    # A cell that holds one text, where its neighbours hold several rows, names them all.
    shared = [isinstance(slot, Merged) or (column == 0 and len(slot) == 1) for column, slot in enumerate(row)]
    parts: list[Slots] = [
        [[line for line in lines if columns_of[line] == column and not shared[column]] for column in range(len(row))]
        for lines in printed
    ]
    for index, part in enumerate(unwrapped([part for part in parts if lines_in(part)], columns, [])):
        yield [
            (Merged.ABOVE if index and text_in(slot) else slot) if is_shared else own
            for own, slot, is_shared in zip(part, row, shared, strict=True)
        ]
