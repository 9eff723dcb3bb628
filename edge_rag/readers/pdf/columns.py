"""A page, cut into regions that are read one after another: columns, and blocks that stand side by side.

A strip of white parts the columns of a table as it does those of prose. They are told apart by what stands on its two
sides, and by the order of painting: a table is mostly painted row by row, and each column of prose whole.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice, pairwise
from statistics import median

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.page import (
    Box,
    Line,
    bounds,
    by_top,
    is_right_to_left,
    rows_of,
    type_size,
    word_count,
)

_PROSE_WORDS = 4
# A map or a plan has labels in line everywhere, so the search is bounded.
_DEPTH = 12
_GUTTERS = 24
_LETTERS = re.compile(r"[^\W\d]{2}")


def regions(lines: list[Line], rules: list[Box], depth: int = 0) -> Iterator[list[Line]]:
    """A line without words stands for something that is already laid out, such as a ruled table."""
    lines = sorted(lines, key=by_top)
    gutter, columns = _tallest_gutter(lines, rules) if depth < _DEPTH else (0, [])
    if not columns:
        yield from [lines] if lines else []
        return
    taken, middle = set(columns), bounds(columns).middle
    sides = _sides(columns, gutter)
    above = [line for line in lines if line not in taken and line.middle < middle]
    below = [line for line in lines if line not in taken and line.middle >= middle]
    for part in (above, *(reversed(sides) if is_right_to_left(columns) else sides), below):
        yield from regions(part, rules, depth + 1)


def _tallest_gutter(lines: list[Line], rules: list[Box]) -> tuple[float, list[Line]]:
    """The gutter that parts the most lines which have nothing to do with each other, and those lines."""
    best: tuple[float, list[Line]] = 0, []

    def consider(gutter: float) -> None:
        nonlocal best
        for stretch in _stretches(lines, rules, gutter):
            for columns in _side_by_side(stretch, gutter) if len(stretch) > len(best[1]) else ():
                if len(columns) > len(best[1]) and not _is_part_of_a_table(columns, gutter, lines):
                    best = gutter, columns

    for gutter in _gutters(lines):
        consider(gutter)
    # A column's heading may stick out into the gutter, and leave its middle free.
    if best[1]:
        left, right = _sides(best[1], best[0])
        consider((bounds(left).right + bounds(right).left) / 2)
    return best


def _sides(lines: list[Line], gutter: float) -> tuple[list[Line], list[Line]]:
    return [line for line in lines if line.left < gutter], [line for line in lines if line.left >= gutter]


def _gutters(lines: list[Line]) -> list[float]:
    """Where a gutter may be: before text that starts in line, and after prose."""
    if len(lines) < 3:
        return []
    left, right = min(line.right for line in lines), max(line.left for line in lines)
    texts = [line for line in lines if _LETTERS.search(line.text) or not line.words or marks.is_mark(line.text)]
    starts = Counter(int(line.left // 3) for line in texts)
    ends = Counter(int(line.right // 3) for line in texts if word_count(line) >= _PROSE_WORDS)
    gutters = Counter({3 * edge - 1.0: count + starts[edge + 1] for edge, count in starts.items()})
    gutters.update({3 * edge + 4.0: count + ends[edge - 1] - 1 for edge, count in ends.items()})
    blocks: dict[int, list[float]] = {}
    for line in texts:
        blocks.setdefault(int(line.left // 3), []).extend([line.right] * (word_count(line) >= _PROSE_WORDS))
    gutters.update({3 * (max(rights) // 3) + 4: len(rights) - 1 for rights in blocks.values() if rights})
    gutters.update({line.left - 2: 3 for line in lines if not line.words})
    likely = (gutter for gutter, count in gutters.most_common() if count > 1 and left < gutter < right)
    return sorted(islice(likely, _GUTTERS if len(lines) < 500 else _GUTTERS // 4))


def _stretches(lines: list[Line], rules: list[Box], gutter: float) -> Iterator[list[Line]]:
    """The runs of lines, from the top down, through which a gutter passes with text on both of its sides."""
    crossing = [line.middle for line in lines if line.left < gutter < line.right]
    cuts = sorted(crossing + [rule.top for rule in rules if rule.left + 20 < gutter < rule.right - 20])
    runs: dict[int, list[Line]] = {}
    for line in lines:
        # What is level with a crossing line, such as its bullet, goes with that.
        quarter = (line.bottom - line.top) / 4 if line.words else 0
        above = bisect_left(cuts, line.middle - quarter)
        if above == bisect_right(cuts, line.middle + quarter):
            runs.setdefault(above, []).append(line)
    yield from (run for run in runs.values() if len(run) > 2 and _has_two_sides(run, gutter))


def _has_two_sides(lines: list[Line], gutter: float) -> bool:
    return len({line.left < gutter for line in lines}) == 2


def _side_by_side(stretch: list[Line], gutter: float) -> Iterator[list[Line]]:
    """The parts of a stretch in which the two sides have nothing to do with each other."""
    # A band is painted after all that lies above it, and before all that lies below.
    bottoms = list(accumulate((line.bottom for line in stretch), max))
    latest = list(accumulate((line.order for line in stretch), max))
    earliest = list(accumulate((line.order for line in reversed(stretch)), min))[::-1]
    groups = [[[stretch[0]]]]
    for index, line in enumerate(stretch[1:]):
        gap = (line.top - bottoms[index]) / min(line.height, 12)
        if gap > -0.2 and latest[index] <= earliest[index + 1]:
            if gap > 2:
                groups.append([])
            groups[-1].append([])
        groups[-1][-1].append(line)
    for bands in groups:
        shared = [band for band in bands if len(band) > 1 and _has_two_sides(band, gutter)]
        whole = [line for band in bands for line in band]
        if len(shared) == 1:
            if _are_apart(shared[0], gutter, whole):
                start = whole.index(shared[0][0])
                # What one side has more of, above and below, is its own.
                yield whole if len(shared[0]) > 3 or not start else whole[start:]
        elif shared and _is_prose_painted_across(whole, gutter):
            yield whole
        else:
            # Columns may be painted in a few frames each, taking turns.
            apart = [band for band in shared if len(band) >= 12 and _are_apart(band, gutter, band)]
            yield from (
                [whole]
                if len(apart) == len(shared) > 1
                and not any(all(len(side) < 12 for side in _sides(band, gutter)) for band in apart)
                else apart
            )


def _is_part_of_a_table(columns: list[Line], gutter: float, lines: list[Line]) -> bool:
    """A few lines are a table's header, or one of its rows, if a row of cells adjoins them."""
    box, taken = min(map(bounds, _sides(columns, gutter)), key=lambda side: side.height), set(columns)
    size = type_size(lines)
    if box.height > 8 * size:
        return False
    above = [line for line in lines if line not in taken and line.top < box.top < line.bottom + 2.2 * size]
    below = [line for line in lines if line not in taken and line.top - 2.2 * size < box.bottom < line.bottom]
    rows = (marks.attached(row) for row in rows_of(above + below))
    return any(
        len(row) > 2 and _has_two_sides(row, gutter) and min(map(word_count, row)) < _PROSE_WORDS for row in rows
    )


class _Side:
    """The lines on one side of a gutter: their rows, with marks joined to items, and the nearest line of each."""

    def __init__(self, lines: list[Line], gutter: float, is_left: bool) -> None:
        self.rows = [marks.attached(row) for row in rows_of(line for line in lines if (line.left < gutter) == is_left)]
        self.near = [row[-1 if is_left else 0] for row in self.rows]
        self.far = [row[0 if is_left else -1] for row in self.rows if len(row) > 1]
        self.words = median(map(word_count, self.near))
        self.measure = sorted(line.width for line in self.near)[-1 - len(self.near) // 10]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_figures(self) -> bool:
        return sum(not _LETTERS.search(line.text) for line in self.near) * 2 > len(self)

    @property
    def has_columns(self) -> bool:
        return len(self.far) * 2 > len(self)

    @property
    def is_painted_by_rows(self) -> bool:
        """Whether it has columns of its own, and so is a table by itself."""
        steps = [min(line.order for line in b) >= max(line.order for line in a) for a, b in pairwise(self.rows)]
        return self.has_columns and sum(steps) >= 0.9 * len(steps) > 0

    @property
    def is_list(self) -> bool:
        """From its first line on: in a table, a header would come first."""
        has_marks = [bool(marks.mark_of(line)) for line in self.near]
        return has_marks[0] and sum(has_marks) * 3 > len(self) > 1

    @property
    def share_full(self) -> float:
        return sum(line.width > 0.75 * self.measure for line in self.near) / len(self)

    @cached_property
    def is_prose(self) -> bool:
        """Long lines that carry on from each other, or else fill their column evenly. A table's cells seldom do."""
        lines = [line for line in self.near if line.words]
        if len(lines) < 2 or self.words < _PROSE_WORDS - (len(lines) > 5):
            return False
        carrying_on = sum(b.text[0].islower() and a.width > 0.7 * self.measure for a, b in pairwise(lines))
        is_caseless = all(line.text[0].lower() == line.text[0].upper() for line in lines[:3])
        is_even = (
            len(lines) > 2 and self.share_full > 0.66 and self.words >= (5 if is_caseless or len(lines) > 5 else 7)
        )
        return carrying_on * 3 >= len(lines) or (is_even and (carrying_on > 0 or is_caseless))

    def fresh_starts(self) -> list[Line]:
        return [
            line
            for before, line in pairwise(self.near)
            if not line.text[:1].islower() and (before.width < 0.75 * self.measure or marks.ends_sentence(before.text))
        ]

    def count_on_baselines(self, lines: list[Line], tolerance: float) -> int:
        """How many of the lines stand on one of this side's baselines, to within some ems."""
        bottoms = sorted(line.bottom for line in self.near)
        ranges = ((line.bottom - tolerance * line.height, line.bottom + tolerance * line.height) for line in lines)
        return sum(bisect_right(bottoms, high) > bisect_right(bottoms, low) for low, high in ranges)


def _are_apart(band: list[Line], gutter: float, whole: list[Line]) -> bool:
    """Whether two sides that are not painted row by row are still no table, nor labels and their values."""
    if max(line.bottom for line in band) - min(line.bottom for line in band) < 0.1 * band[0].height:
        return False
    left, right = sides = _Side(whole, gutter, is_left=True), _Side(whole, gutter, is_left=False)
    if sum(map(_is_mark, left.near)) * 2 > min(map(len, sides)) or all(map(_is_mark, right.near)):
        return False
    # Rows may be painted across the gutter although something else, such as a figure, is painted out of turn.
    by_order = {line.order: line for line in left.near}
    across = sum(
        any(order in by_order and by_order[order].is_level_with(line) for order in (line.order - 1, line.order))
        for line in right.near
    )
    if across > 2 and across * 3 > min(map(len, sides)) and not (left.is_prose and right.is_prose):
        return False
    if any(not line.words for line in band):
        return True
    is_a_column = left.is_prose and len(left) > 5
    if is_a_column and left.share_full > 0.75:
        return True
    # Figures with no label of their own have it on the other side.
    bare = [row[0] for row in right.rows if not any(_has_a_word(line) for line in row)]
    if left.count_on_baselines(bare, 0.1) * 3 >= len(bare) > len(right) / 8 and not is_a_column:
        return False
    fewer, more = sorted(sides, key=len)
    is_aligned = len(fewer) == 1 or more.count_on_baselines(fewer.near, 0.35) >= 0.7 * len(fewer)
    if not is_aligned and (
        left.is_prose or right.is_prose or left.is_painted_by_rows or not (left.is_figures or right.is_figures)
    ):
        return True
    if right.is_figures:
        return False
    if left.is_painted_by_rows and len(left) > 5 and len(left) != len(right) and len(bare) * 2 < len(right):
        return True
    # Prose beside more prose, a table, a caption or a few last lines.
    if left.is_prose and (right.is_prose or right.has_columns or right.words >= _PROSE_WORDS):
        return True
    if right.is_prose and (left.has_columns or left.words > _PROSE_WORDS):
        return True
    are_long = len(fewer) >= 15 and len(more) < 1.5 * len(fewer) and min(left.words, right.words) >= 3
    return (left.is_list and right.is_list) or are_long or _have_own_gaps(left, right) or _is_beside_fields(left, right)


def _is_mark(line: Line) -> bool:
    """A bullet or an item's number. "2.5" may be either a clause's number or an amount, and is not taken for one."""
    return marks.is_mark(line.text) and not line.text[-1].isdigit()


def _has_a_word(line: Line) -> bool:
    return bool(_LETTERS.search(line.text)) and not marks.is_figure(line.text)


def _have_own_gaps(left: _Side, right: _Side) -> bool:
    """Whether both sides are long, and each has lines where the other has none, as two columns of names do."""
    if min(len(left), len(right)) < 8 or sum(line.text.endswith(":") for line in left.near) * 3 > len(left):
        return False
    return all(
        len(one) - other.count_on_baselines(one.near, 0.35) >= max(2, len(one) / 10)
        for one, other in ((left, right), (right, left))
    )


def _is_beside_fields(left: _Side, right: _Side) -> bool:
    """Whether a block, such as an address, stands beside labels and values that are painted row by row."""
    if not right.is_painted_by_rows or (left.has_columns and len(left) == len(right)):
        return False
    return not right.rows[0][-1].bold or right.rows[1][-1].bold


def _is_prose_painted_across(lines: list[Line], gutter: float) -> bool:
    """A table's cells may be prose too, but then both sides start afresh together, row after row."""
    if len({line.left < gutter for line in lines if len(line.text) > 10}) < 2:
        return False
    left, right = sides = _Side(lines, gutter, is_left=True), _Side(lines, gutter, is_left=False)
    if all(side.is_list and not side.far for side in sides):
        return True
    if not all(side.is_prose and sum(word_count(line) < 3 for line in side.far) * 4 <= len(side) for side in sides):
        return False
    starts = right.fresh_starts()
    return sum(any(map(line.is_level_with, starts)) for line in left.fresh_starts()) <= min(map(len, sides)) // 12
