"""A slide's shapes in reading order. Files list them in the order in which they were made."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from edge_rag.index.records import Locator
from edge_rag.readers import inline, wording
from edge_rag.readers.document import Block, Heading, Item, Note, Paragraph, Part
from edge_rag.readers.numbering import Level, Numbering

# Beyond this, a slide is a map or a plan, and its shapes are just sorted.
_MOST_SHAPES = 200
# Boxes are larger than their text, so neighbours may overlap by this share of their size.
_MARGIN = 0.15


class Shape(NamedTuple):
    """`bounds` are left, top, right and bottom, in any unit."""

    blocks: Sequence[Block]
    bounds: Sequence[float] = (0, 0, 0, 0)
    is_title: bool = False


def slide(
    number: int, shapes: Sequence[Shape], notes: Iterable[Block], comments: Iterable[Block], is_hidden: bool
) -> Part:
    title = inline.one_line(wording.plain(block for shape in shapes if shape.is_title for block in shape.blocks))
    blocks = [Heading(title), *grouped(shape for shape in shapes if not shape.is_title).blocks]
    blocks += [Note(wording.plain(notes), "speaker notes"), *comments]
    if is_hidden:
        blocks.insert(1, Note("This slide is hidden in the show."))
    return Part(blocks, Locator(slide=number))


def grouped(shapes: Iterable[Shape]) -> Shape:
    """The shapes as one, with their blocks in reading order."""
    kept = [shape for shape in shapes if any(map(_has_content, shape.blocks))]
    if not kept:
        return Shape(())
    kept.sort(key=lambda shape: (shape.bounds[1], shape.bounds[0]))
    lefts, tops, rights, bottoms = zip(*(shape.bounds for shape in kept), strict=True)
    ordered = _ordered(kept) if len(kept) <= _MOST_SHAPES else kept
    blocks = [block for shape in ordered for block in shape.blocks]
    return Shape(blocks, (min(lefts), min(tops), max(rights), max(bottoms)))


class Numbers:
    """Numbers the paragraphs of one shape as PowerPoint does: a list ends at a paragraph of its depth that differs."""

    def __init__(self) -> None:
        self._numbering = Numbering()
        self._open: dict[int, Level | None] = {}

    def label(self, level: Level | None, depth: int) -> str | None:
        goes_on = self._open.get(depth) == level
        self._open = {above: one for above, one in self._open.items() if above < depth} | {depth: level}
        return level and self._numbering.label(depth, {0: level}, 0, None if goes_on else level.start)


def automatic(scheme: str, start: int) -> Level:
    """One of PowerPoint's schemes of numbering, such as "alphaLcParenR"."""
    case = "upper" if "Uc" in scheme else "lower"
    style = f"{case}Letter" if "alpha" in scheme else f"{case}Roman" if "roman" in scheme else "decimal"
    pattern = "(%1)" if "ParenBoth" in scheme else "%1)" if "ParenR" in scheme else "%1" if "Plain" in scheme else "%1."
    return Level(pattern, style, start)


def _has_content(block: Block) -> bool:
    return not isinstance(block, Paragraph | Item) or bool(block.text.strip())


def _ordered(shapes: list[Shape]) -> Iterator[Shape]:
    """Cuts the slide at its widest gap, again and again: what stands close together is read together."""
    if len(shapes) < 2:
        yield from shapes
        return
    (column_gap, columns), (row_gap, rows) = _bands(shapes, 0), _bands(shapes, 1)
    if len(columns) == len(rows) == 1:
        parts = [shapes[:1], shapes[1:]]
    elif len(columns) == 1 or _is_a_list(rows):
        parts = rows if _is_a_list(rows) else _cut(rows, row_gap)
    else:
        parts = _cut(rows, row_gap) if len(rows) > 1 and row_gap[0] >= column_gap[0] else _cut(columns, column_gap)
    for part in parts:
        yield from _ordered(sorted(part, key=lambda shape: (shape.bounds[1], shape.bounds[0])))


def _bands(shapes: list[Shape], axis: int) -> tuple[tuple[float, int], list[list[Shape]]]:
    """The widest gap along an axis, with the number of bands before it; and the bands that gaps set apart."""

    def inner(shape: Shape) -> tuple[float, float]:
        start, end = shape.bounds[axis], shape.bounds[axis + 2]
        return start + _MARGIN * (end - start), end - _MARGIN * (end - start)

    bands: list[list[Shape]] = []
    gaps: list[tuple[float, int]] = []
    reach = edge = float("-inf")
    for shape in sorted(shapes, key=inner):
        start, end = inner(shape)
        if start > reach:
            gaps += [(shape.bounds[axis] - edge, len(bands))] if bands else []
            bands.append([])
        bands[-1].append(shape)
        reach, edge = max(reach, end), max(edge, shape.bounds[axis + 2])
    return max(gaps, key=lambda gap: gap[0], default=(0, 0)), bands


def _cut(bands: list[list[Shape]], gap: tuple[float, int]) -> list[list[Shape]]:
    return [[shape for band in half for shape in band] for half in (bands[: gap[1]], bands[gap[1] :])]


def _is_a_list(rows: list[list[Shape]]) -> bool:
    """Evenly spaced rows of one height, such as labels with their values, are read across however wide the gap."""
    if len(rows) < 3 or any(len(row) < 2 for row in rows):
        return False
    heights = [max(shape.bounds[3] - shape.bounds[1] for shape in row) for row in rows]
    steps = [below[0].bounds[1] - above[0].bounds[1] for above, below in pairwise(rows)]
    return max(heights) <= 1.3 * min(heights) and max(steps) <= 1.3 * min(steps)
