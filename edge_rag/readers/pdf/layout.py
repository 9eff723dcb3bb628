"""A page's lines in, its paragraphs and tables out, in reading order."""

from collections.abc import Iterator

from edge_rag.readers.pdf import banded, columns, paragraphs, ruled, unruled
from edge_rag.readers.pdf.grid import Grid
from edge_rag.readers.pdf.page import Box, Drawing, Line, Page, by_top, rows_of, turned, word_at
from edge_rag.readers.pdf.paragraphs import Passage

Piece = Passage | Grid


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
    orders = [
        min(line.order for row in grid.rows for slot in row if isinstance(slot, list) for line in slot)
        for grid in grids
    ]
    stand_ins = {Line(*grid.edges, [], "", False, order): grid for grid, order in zip(grids, orders, strict=True)}
    for region in columns.regions([*lines, *stand_ins], drawing.rules):
        own = [line for line in region if line not in stand_ins]
        for grid in sorted((stand_ins[line] for line in region if line in stand_ins), key=by_top):
            yield from _unruled([line for line in own if line.middle < grid.middle], drawing)
            own = [line for line in own if line.middle >= grid.middle]
            yield grid
        yield from _unruled(own, drawing)


def _unruled(lines: list[Line], drawing: Drawing) -> Iterator[Piece]:
    for found in unruled.tables(rows_of(lines), drawing):
        yield from [found] if isinstance(found, Grid) else paragraphs.passages(found)
