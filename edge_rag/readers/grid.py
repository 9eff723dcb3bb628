"""A table's rows as a grid: clean text in every place, with merged cells spread over the places that they cover."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from edge_rag.readers.cleaning import clean
from edge_rag.readers.document import Cell, Cells, Merged, Row, Table
from edge_rag.readers.inline import one_line

# A span is cut short here. It costs the file nothing to claim a larger one.
_WIDEST_SPAN = 256


@dataclass(slots=True)
class GridRow:
    """A row that is not blank, without its trailing blanks.

    `cells` has the reader's own cells, by column, where they say more than the text. The columns in `from_left` and
    `from_above` go on with a merged cell.
    """

    texts: list[str]
    number: int
    page: int | None = None
    follows_gap: bool = False
    emphasised: bool = False
    cells: dict[int, Cell] = field(default_factory=dict)
    from_left: set[int] = field(default_factory=set)
    from_above: set[int] = field(default_factory=set)

    @property
    def filled(self) -> list[int]:
        """The first column of each cell that has text."""
        return [column for column, text in enumerate(self.texts) if text and column not in self.from_left]

    def text(self, column: int) -> str:
        return self.texts[column] if column < len(self.texts) else ""

    def note(self, column: int) -> str:
        cell = self.cells.get(column)
        return one_line(clean(cell.note)) if cell and cell.note else ""

    def name(self, column: int) -> str:
        """A cell as a column's name, in which a line break is only a wrap."""
        return one_line(clean(self.cells[column].text)) if column in self.cells else self.text(column)


def grid(table: Table) -> Iterator[GridRow]:
    number = last = (table.place.row or table.place.line or 1) - 1
    above = GridRow([], number)
    covered: dict[int, int] = {}  # the last row that a merged cell covers in each column
    for given in table.rows:
        source = given if isinstance(given, Row) else Row(given)
        number = source.number or number + 1
        row = GridRow([], number, source.page, number > last + 1 and table.place.line is None)
        _fill(row, source.cells, above, covered)
        while row.texts and not row.texts[-1] and not row.note(len(row.texts) - 1):
            row.texts.pop()
        above = row
        # A row that only goes on with the cells above it says nothing.
        if row.texts and not row.from_above.issuperset(row.filled or [-1]):
            bold = bool(row.cells) and all(column in row.cells and row.cells[column].bold for column in row.filled)
            row.emphasised, last = source.emphasised or bold, number
            yield row
        elif row.texts:
            last = number


def _fill(row: GridRow, cells: Cells, above: GridRow, covered: dict[int, int]) -> None:
    texts = row.texts

    def copy(source: GridRow, column: int) -> None:
        if column in source.cells:
            row.cells[len(texts)] = source.cells[column]
        # Where merges overlap, the place to the left may belong to another cell.
        is_same = texts[-1:] == [source.text(column)] and row.cells.get(column - 1) is source.cells.get(column)
        if source is row or (column in source.from_left and is_same):
            row.from_left.add(len(texts))
        if source is above or column in source.from_above:
            row.from_above.add(len(texts))
        texts.append(source.text(column))

    for cell in cells:
        while covered and covered.get(len(texts), 0) >= row.number:
            copy(above, len(texts))
        if isinstance(cell, str):
            if "\n" in cell:
                row.cells[len(texts)] = Cell(cell)
            texts.append(cell and _text(cell))
        elif cell is Merged.ABOVE:
            copy(above, len(texts))
        elif cell is Merged.LEFT:
            copy(row, len(texts) - 1) if texts else texts.append("")
        else:
            first = len(texts)
            row.cells[first] = cell
            texts.append(_text(cell.text))
            for _ in range(min(cell.columns, _WIDEST_SPAN) - 1):
                copy(row, first)
            if cell.rows > 1:
                covered.update(dict.fromkeys(range(first, len(texts)), row.number + cell.rows - 1))
    for column in [column for column, last in covered.items() if last < row.number]:
        del covered[column]
    for column in range(len(texts), max(covered, default=-1) + 1):
        copy(above, column) if column in covered else texts.append("")


def _text(text: str) -> str:
    """On one line. A semicolon keeps the cell's own lines apart, unless the words plainly run on."""
    text = clean(text)
    if "\n" not in text:
        return one_line(text)
    pieces: list[str] = []
    for line in filter(None, map(one_line, text.split("\n"))):
        if pieces:
            pieces.append(" " if pieces[-1][-1] in ".,;:!?/-–&(" or line[0].islower() or line[0] in "([" else "; ")
        pieces.append(line)
    return "".join(pieces)
