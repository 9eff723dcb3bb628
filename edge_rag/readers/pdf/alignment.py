"""The columns of a table that has no bars, from how its lines are aligned; and the column of each line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.grid import Slots
from edge_rag.readers.pdf.page import Box, Line, Row, by_left, line_of, word_count


@dataclass(slots=True, eq=False)
class _Column(Box):
    """`rows` are the numbers of the rows that have a cell in it."""

    rows: set[int]
    cells: list[Line]

    def absorb(self, other: "_Column") -> None:
        self.left, self.right = min(self.left, other.left), max(self.right, other.right)
        self.rows |= other.rows
        self.cells += other.cells

    @property
    def has_amounts(self) -> bool:
        return any(marks.is_amount(cell.text) for cell in self.cells)


def columns_of(body: list[Row], header: list[Row]) -> list[Box]:
    columns = _laid_out(body)
    # The words of one justified line may have passed for columns, which other lines then lie across.
    wordy = [line for row in body + header[-3:] for line in row if word_count(line) > 4]
    for index in reversed(range(1, len(columns))):
        before, column = columns[index - 1 : index + 1]
        if len(before.rows & column.rows) == 1 and any(
            line.overlap(before) > 0 < line.overlap(column) for line in wordy
        ):
            before.absorb(columns.pop(index))
    # The numbers of a list belong to its items, unless the header names them.
    are_marks = sum(marks.is_mark(cell.text) and cell.text[-1] in ".)" for cell in columns[0].cells) * 3 > len(body) * 2
    if are_marks and len(columns) > 2 and any(len(covered(row[0], columns[:2])) == 2 for row in header + body[:1]):
        columns[0].absorb(columns.pop(1))
    merged = columns[:1]
    for column in columns[1:]:
        is_label_and_amount = len(merged) == 1 and marks.is_amount(column.cells[0].text)
        if not is_label_and_amount and _are_one(merged[-1], column, header):
            merged[-1].absorb(column)
        else:
            merged.append(column)
    return _with_blank_columns([Box(*column.edges) for column in merged], header)


def _laid_out(body: list[Row]) -> list[_Column]:
    """The fullest rows lay out the columns, and the others widen them or add to them."""
    columns: list[_Column] = []
    for number, row in sorted(enumerate(body), key=lambda item: (-len(item[1]), item[1][0].width)):
        touched = [covered(line, columns) for line in row]
        for line, indices in zip(row, touched, strict=True):
            own = _Column(*line.edges, {number}, [line])
            if not indices:
                columns.append(own)
            elif len(indices) == 1 and touched.count(indices) == 1:
                columns[indices[0]].absorb(own)
    return sorted(columns, key=by_left)


def _are_one(left: _Column, right: _Column, header: list[Row]) -> bool:
    """Neighbours that no row has both of are one column, aligned in two ways.

    They are not if the header names each, or if both hold amounts, which may be money in and money out.
    """
    names = [[{line for line in row if line.overlap(own) > -line.height} for own in (left, right)] for row in header]
    if left.rows & right.rows or any(one - other and other - one for one, other in names):
        return False
    share_a_name = any(one & other for one, other in names[-1:])
    return share_a_name or right.left - left.right < right.height or not (left.has_amounts and right.has_amounts)


def _with_blank_columns(columns: list[Box], header: list[Row]) -> list[Box]:
    """A column may have only its name. A name that is merely set apart from its figures is not such a one."""
    for row in header[-3:]:
        if len(row) > len(columns):
            spare = [line for line in row if not covered(line, columns)]
            for column in columns:
                if spare and not any(line.overlap(column) > 0 for line in row):
                    spare.remove(max(spare, key=column.overlap))
            columns = sorted([*columns, *(Box(*line.edges) for line in spare)], key=by_left)
    return columns


def covered(line: Box, columns: Sequence[Box]) -> list[int]:
    return [index for index, column in enumerate(columns) if column.left < line.right and line.left < column.right]


def nearest(line: Line, columns: list[Box]) -> int:
    return max(range(len(columns)), key=lambda index: columns[index].overlap(line))


def parted(line: Line, columns: list[Box]) -> Iterator[Line]:
    """A line that lies across columns, cut where a gap wider than its spaces falls between two of them."""
    start = 0
    if len(line.words) > 1 and len(touched := covered(line, columns)) > 1:
        gaps = [b.left - a.right for a, b in pairwise(line.words)]
        for a, b in pairwise(columns[index] for index in touched):
            between = [
                index
                for index in range(start, len(gaps))
                if line.words[index].right < b.left + 0.3 * b.width + 1
                and line.words[index + 1].left > a.right - 0.3 * a.width - 1
            ]
            index = max(between, key=gaps.__getitem__, default=-1)
            if index >= 0:
                word = line.words[index + 1]
                is_wide = gaps[index] > 0.36 * line.height and (
                    len(gaps) == len(touched) - 1 or gaps[index] > 1.3 * min(gaps)
                )
                is_flush = abs(word.left - b.left) < 0.3 or (
                    word is line.words[-1] and marks.is_amount(word.text) and abs(word.right - b.right) < 1
                )
                if is_wide or is_flush:
                    yield line_of(line.words[start : index + 1], line.order)
                    start = index + 1
    yield line_of(line.words[start:], line.order) if start else line


def places(row: Row, columns: list[Box], above: Slots) -> Iterator[int]:
    """The column of each line in a row of the body."""
    touched = [covered(line, columns) for line in row]
    taken: list[int] = []
    for line, span in zip(row, touched, strict=True):
        free = [column for column in span if column not in taken and [column] not in touched] or span
        flush = [
            column
            for column, slot in enumerate(above)
            if column in free and isinstance(slot, list) and slot and abs(slot[0].left - line.left) < 1
        ]
        if len(span) == 1:
            taken += span
        elif span and marks.is_figure(line.text):
            taken.append(free[nearest(line, [columns[column] for column in free])])
        elif span:
            taken.append((flush or free)[0])
        else:
            is_title = len(row) == 1 and (line.bold or line.text.isupper())
            taken.append(0 if is_title else nearest(line, columns))
        yield taken[-1]
