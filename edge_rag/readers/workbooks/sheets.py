"""What all workbooks share: a sheet's scattered cells as a table, and how a cell looks."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import IO, NamedTuple

from lxml import etree

from edge_rag.index.records import Locator
from edge_rag.readers import inline, number_formats
from edge_rag.readers.document import Cell, Merged, Row, Table
from edge_rag.readers.package import Element

# A row's number, from 1, and its cells by their column, from 0.
Scattered = tuple[int, dict[int, Cell | str]]

COLUMNS = 1 << 14
_WIDEST_MERGE = 256
_UNSAVED = "[formula with no saved result]"
_REFERENCE = re.compile(r"\$?([A-Za-z]{1,3})\$?(\d+)")


class Area(NamedTuple):
    row: int
    column: int
    last_row: int
    last_column: int


class Style(NamedTuple):
    code: str = "General"
    bold: bool = False
    struck: bool = False
    # That of the cell's text, apart from the runs that name their own.
    font: str = ""

    def cell(self, value: str | float | Cell, from_1904: bool = False) -> Cell | str:
        if isinstance(value, bool):
            value = Cell(number_formats.text_of(value), value)
        elif isinstance(value, int | float):
            value = number_formats.shown(value, self.code, from_1904)
        if self.struck:
            return inline.struck(value if isinstance(value, str) else value.text)
        return replace(as_cell(value), bold=True) if self.bold else value


@dataclass
class Sheet:
    """What a file keeps apart from the cells. Notes and links are by row and column."""

    name: str
    merges: list[Area] = field(default_factory=list)
    notes: dict[tuple[int, int], str] = field(default_factory=dict)
    links: dict[tuple[int, int], str] = field(default_factory=dict)

    def table(self, rows: Iterable[Scattered]) -> Table:
        return Table(self._rows(rows), place=Locator(sheet=self.name, row=1))

    def _rows(self, rows: Iterable[Scattered]) -> Iterator[Row]:
        """A reader may add the merges that begin in a row just before it gives that row."""
        noted: list[Scattered] = [(row, {column: ""}) for row, column in sorted(self.notes)]
        starting: defaultdict[int, list[Area]] = defaultdict(list)
        active: list[Area] = []
        for number, parts in groupby(heapq.merge(noted, rows, key=itemgetter(0)), itemgetter(0)):
            cells = {column: cell for _, part in parts for column, cell in part.items() if column < COLUMNS}
            while self.merges:
                area = self.merges.pop()
                starting[area.row].append(area)
            for column, cell in cells.items() if self.notes or self.links else ():
                if link := self.links.get((number, column)):
                    cells[column] = cell = replace(as_cell(cell), text=inline.linked(as_cell(cell).text, link))
                if note := self.notes.get((number, column)):
                    cells[column] = replace(as_cell(cell), note=note)
            active = [area for area in active if area.last_row >= number]
            active += (area for area in starting.pop(number, ()) if cells.get(area.column))
            placed: dict[int, Cell | Merged | str] = {column: cell for column, cell in cells.items() if cell}
            for area in active:
                columns = range(area.column + 1, min(area.last_column + 1, area.column + _WIDEST_MERGE))
                placed |= dict.fromkeys(columns, Merged.LEFT)
                if number > area.row:
                    placed[area.column] = Merged.ABOVE
            yield Row([placed.get(column, "") for column in range(max(placed, default=-1) + 1)], number=number)


def as_cell(cell: Cell | str) -> Cell:
    return Cell(cell) if isinstance(cell, str) else cell


def unsaved(formula: str) -> str:
    """A formula that has no result in the file, since no spreadsheet has opened it."""
    return inline.aside("formula with no saved result", f"={formula.lstrip('=')}") if formula else _UNSAVED


def area_of(reference: str) -> Area | None:
    """Of "B2" or "B2:D7"."""
    corners = [(int(row), column_of(letters)) for letters, row in _REFERENCE.findall(reference)]
    return Area(*corners[0], *corners[-1]) if corners else None


def column_of(letters: str) -> int:
    column = 0
    for letter in letters.upper():
        column = column * 26 + ord(letter) - ord("@")
    return column - 1


def streamed(stream: IO[bytes], *names: str) -> Iterator[Element]:
    """Each element of these names once it is whole. It is emptied when the next is taken, unless it lies within one."""
    tags = [f"{{*}}{name}" for name in names]
    options = {"resolve_entities": False, "no_network": True, "huge_tree": True, "remove_comments": True}
    for _, element in etree.iterparse(stream, tag=tags, **options):  # type: ignore[call-overload]
        if next(element.iterancestors(element.tag), None) is None:
            yield element
            element.clear()
            while (before := element.getprevious()) is not None and before.tag == element.tag:
                element.getparent().remove(before)
