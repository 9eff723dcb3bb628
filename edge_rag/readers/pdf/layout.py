"""A page's lines in, its paragraphs and tables out, in reading order."""

from collections.abc import Iterator

from edge_rag.readers.pdf import banded, columns, paragraphs, ruled, unruled
from edge_rag.readers.pdf.grid import Grid, lines_in
from edge_rag.readers.pdf.page import Box, Drawing, Fill, Line, Page, bounds, by_top, rows_of, turned, word_at
from edge_rag.readers.pdf.paragraphs import Passage

Piece = Passage | Grid

# The shortest side of a panel, and how many of the largest tinted areas are tried.
_PANEL_POINTS = 70
_PANELS = 12


def arranged(page: Page) -> tuple[list[Piece], list[Piece]]:
    """The pieces of the page's text, and those outside its flow: a table within a cell, or a stamp up the margin."""
    # A name that is turned to fit a narrow column belongs to its cell.
    upright = {_upright(line, turns): (turns, line) for turns, lines in page.sideways.items() for line in lines}
    grids, rest = ruled.tables([*page.lines, *upright], page.drawing)
    nested = [grid for grid in grids if any(outer.holds(grid) and outer.height > grid.height for outer in grids)]
    grids = [grid for grid in grids if grid not in nested]
    rules = [rule for rule in page.drawing.rules if not any(grid.holds(rule) for grid in grids)]
    more, level = banded.tables([line for line in rest if line not in upright], rules)
    pieces = list(_pieces(level, grids + more, page.drawing))
    sideways: dict[int, list[Line]] = {}
    for turns, line in (upright[line] for line in rest if line in upright):
        sideways.setdefault(turns, []).append(line)
    return pieces, [*nested, *(piece for lines in sideways.values() for piece in _pieces(lines, [], Drawing()))]


def _upright(line: Line, turns: int) -> Line:
    """A turned line, as a level one at its centre. Those that follow it come just below."""
    box = Box(*turned(*line.edges, turns))
    top = box.middle - line.height / 2
    word = word_at(box.left, top, box.right, top + line.height, line.text)
    return Line(*word.edges, [word], line.text, line.bold, line.order)


def _pieces(lines: list[Line], grids: list[Grid], drawing: Drawing) -> Iterator[Piece]:
    # What is laid out by itself has a line without words to stand for it among the rest.
    settled: dict[Line, list[Piece]] = {}
    for grid in grids:
        order = min(line.order for row in grid.rows for line in lines_in(row))
        settled[Line(*grid.edges, [], "", False, order)] = [grid]
    for inside in _panels(lines, drawing.fills):
        taken = set(inside)
        lines = [line for line in lines if line not in taken]
        stand_in = Line(*bounds(inside).edges, [], "", False, min(line.order for line in inside))
        settled[stand_in] = [
            piece for region in columns.regions(inside, drawing.rules) for piece in _unruled(region, drawing)
        ]
    for region in columns.regions([*lines, *settled], drawing.rules):
        own = [line for line in region if line not in settled]
        for stand_in in sorted((line for line in region if line in settled), key=by_top):
            yield from _unruled([line for line in own if line.middle < stand_in.middle], drawing)
            own = [line for line in own if line.middle >= stand_in.middle]
            yield from settled[stand_in]
        yield from _unruled(own, drawing)


def _panels(lines: list[Line], fills: list[Fill]) -> Iterator[list[Line]]:
    """The lines of each tinted area with text of its own, such as a sidebar or a map."""
    tinted = [fill for fill in fills if fill.colour and min(fill.colour) < 250]
    large = [fill for fill in tinted if min(fill.width, fill.height) > _PANEL_POINTS]
    for fill in sorted(large, key=lambda fill: -fill.width * fill.height)[:_PANELS]:
        inside = [line for line in lines if fill.holds(line)]
        outside = [line for line in lines if not fill.holds(line)]
        is_ground = len(outside) * 4 < len(inside)
        if len(inside) > 2 and not is_ground and not _is_shading(fill, inside, outside, tinted):
            yield inside
            lines = outside


def _is_shading(fill: Fill, inside: list[Line], outside: list[Line], tinted: list[Fill]) -> bool:
    """Whether a tinted area is only part of a table: its lines stick out or share baselines, or it is one stripe."""
    beside = [line.bottom for line in outside if fill.top < line.middle < fill.bottom]
    in_rows = sum(any(abs(line.bottom - baseline) < 0.3 for baseline in beside) for line in inside)
    is_a_stripe = any(
        abs(other.left - fill.left) + abs(other.right - fill.right) < 2
        and -2 < max(other.top - fill.bottom, fill.top - other.bottom) < _PANEL_POINTS
        for other in tinted
    )
    box = bounds(inside)
    return fill.overlap(box) < box.width - 2 or in_rows * 4 > len(inside) or is_a_stripe


def _unruled(lines: list[Line], drawing: Drawing) -> Iterator[Piece]:
    for found in unruled.tables(rows_of(lines), drawing):
        yield from [found] if isinstance(found, Grid) else paragraphs.passages(found)
