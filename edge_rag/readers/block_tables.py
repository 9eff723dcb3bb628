"""The tables of documents, whose cells hold blocks. Many only lay out a page, and give their blocks back."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from edge_rag.readers import wording
from edge_rag.readers.document import Block, Cell, Heading, Item, Merged, Note, Paragraph, Part, Row, Table

# Word allows 63 columns, and browsers a span of 1,000.
WIDEST = 1000
_LONGEST_CELL = 2000
_MOST_HEADER_ROWS = 4


class Box(NamedTuple):
    """A cell with its spans, as in `Cell`."""

    blocks: Sequence[Block]
    columns: int = 1
    rows: int = 1


class Line(NamedTuple):
    """A row. `is_header` is what the file says; `emphasised` is as in `Row`."""

    boxes: Sequence[Box | Merged]
    is_header: bool = False
    emphasised: bool = False


def table(lines: Sequence[Line], caption: str = "") -> Iterator[Block]:
    """One table, if the rows hold data. Otherwise the blocks of its frames, and a table for each run of other rows."""
    filled = [[box.blocks for box in line.boxes if isinstance(box, Box) and _has_content(box.blocks)] for line in lines]
    is_frame = [any(map(_is_frame, cells)) for cells in filled]
    wide = [frame for cells, frame in zip(filled, is_frame, strict=True) if len(cells) > 1]
    if len(wide) > 1 and (lines[0].is_header or sum(wide) * 2 < len(wide)) and sum(is_frame) * 2 <= len(lines):
        yield _table(lines, caption)
        return
    if caption:
        yield Paragraph(caption)
    for are_frames, group in groupby(range(len(lines)), is_frame.__getitem__):
        numbers = list(group)
        if are_frames or all(len(filled[number]) < 2 for number in numbers):
            yield from (block for number in numbers for blocks in filled[number] for block in blocks)
        else:
            yield _table([lines[number] for number in numbers], "")


def aligned(rows: Sequence[tuple[Sequence[int], Line]]) -> list[Line]:
    """Word's rows on one grid. Each comes with the edges of its cells, one more than they are, and has no spans.

    Edges that were dragged a little do not make columns: the row with the most cells sets them, where the others fit.
    """
    fullest = max((edges for edges, _ in rows), key=len, default=[])
    places = [range(len(edges)) if len(edges) == len(fullest) else _nearest(edges, fullest) for edges, _ in rows]
    if any(left >= right for row in places for left, right in pairwise(row)):
        every = sorted({edge for edges, _ in rows for edge in edges})
        places = [_nearest(edges, every) if len(every) <= WIDEST else range(len(edges)) for edges, _ in rows]
    lines = []
    for row, (_, line) in zip(places, rows, strict=True):
        boxes: list[Box | Merged] = [Box(())] * row[0]
        for (left, right), box in zip(pairwise(row), line.boxes, strict=True):
            boxes += [box, *[box if box is Merged.ABOVE else Merged.LEFT] * (right - left - 1)]
        lines.append(line._replace(boxes=boxes))
    return lines


def squared(lines: Sequence[Line]) -> Sequence[Line]:
    """HTML's rows, with spans that are no wider than the table can be.

    Word saves a dragged edge as a sliver of a column. So if all rows have as many cells, they are simply in line.
    """
    rows = [[box for box in line.boxes if isinstance(box, Box)] for line in lines]
    width = max(map(len, rows), default=0)
    if all(box.rows == 1 for row in rows for box in row) and all(len(row) in (1, width) for row in rows):
        widest, least = width, [width // len(row) for row in rows]
    else:
        widest, least = min(WIDEST, sum(map(len, rows))), [0] * len(rows)
    squared = []
    for line, row, columns in zip(lines, rows, least, strict=True):
        boxes, room = [], widest
        for box in row:
            boxes.append(box._replace(columns=max(1, min(box.columns, columns or room))))
            room -= boxes[-1].columns
        squared.append(line._replace(boxes=boxes))
    return squared


def _nearest(edges: Sequence[int], grid: Sequence[int]) -> Sequence[int]:
    after = (min(bisect_left(grid, edge), len(grid) - 1) for edge in edges)
    return [at - (at > 0 and edge - grid[at - 1] < grid[at] - edge) for edge, at in zip(edges, after, strict=True)]


def _has_content(blocks: Sequence[Block]) -> bool:
    return any(not isinstance(block, Paragraph | Item) or block.text.strip() for block in blocks)


def _is_frame(blocks: Sequence[Block]) -> bool:
    """Whether a cell holds a part of the page, rather than a value."""
    texts = [block.text for block in blocks if isinstance(block, Paragraph | Item) and block.text.strip()]
    if any(isinstance(block, Table | Part) or (texts and isinstance(block, Heading)) for block in blocks):
        return True
    return sum(map(len, texts)) > _LONGEST_CELL


def _table(lines: Sequence[Line], caption: str) -> Table:
    header = list(takewhile(lambda line: line.is_header, lines))
    # People also mark titles and rows of data as headers, to have them repeated on each page.
    is_sure = len(header) < min(len(lines), _MOST_HEADER_ROWS + 1)
    is_sure &= all(sum(isinstance(box, Box) for box in line.boxes) > 1 for line in header)
    is_sure &= all(any(isinstance(box, Merged) or box.columns > 1 for box in line.boxes) for line in header[:-1])
    rows = [
        Row([_cell(box) for box in line.boxes], emphasised=line.emphasised or (line.is_header and not number))
        for number, line in enumerate(lines)
    ]
    return Table(rows, len(header) if header and is_sure else None, caption)


def _cell(box: Box | Merged) -> Cell | Merged:
    if isinstance(box, Merged):
        return box
    text = wording.plain(block for block in box.blocks if not isinstance(block, Note))
    note = " ".join(block.text for block in box.blocks if isinstance(block, Note))
    return Cell(text, None, max(1, min(box.columns, WIDEST)), max(1, box.rows), note)
