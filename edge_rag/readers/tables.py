"""Words a table of any format: one line a row, with each cell after its column's name.

Titles and headers stay as lines of their own, so a wrong guess about them loses no text.
"""

import datetime
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from edge_rag.index import cells
from edge_rag.index.records import RowSpan, TableHead
from edge_rag.readers import headers, inline
from edge_rag.readers.cleaning import clean
from edge_rag.readers.document import Table, Value
from edge_rag.readers.grid import GridRow, grid
from edge_rag.readers.headers import SURVEYED_ROWS, Layout

_TITLE_CHARACTERS = 200
_MOST_BLANKS_SHOWN = 6
_BAR = " | "


class Line(NamedTuple):
    """A row in words. Unless it is a title or a header, `span` gives its cells, counted from the line's start.

    `title` is set on the first line of each table that the rows turn out to hold, to "" if it has none.
    """

    text: str
    number: int
    page: int | None
    span: RowSpan | None = None
    title: str | None = None


def lines(table: Table, numbers: Iterator[int]) -> Iterator[Line]:
    """`numbers` gives each table its number in the document."""
    rows = grid(table)
    ahead = deque(islice(rows, SURVEYED_ROWS))
    if not ahead:
        return
    layout: Layout | None
    if table.header_rows is None:
        layout = headers.found(list(ahead), is_export=table.place.row is not None and table.place.sheet is None)
    else:
        end = (table.place.row or table.place.line or 1) + table.header_rows
        layout = headers.declared(list(ahead), min(sum(row.number < end for row in ahead), len(ahead) - 1))
    caption, head = inline.one_line(clean(table.caption)), None
    while layout:
        opening = list(ahead)[: layout.end]
        header, body = opening[layout.start :], deque[GridRow](maxlen=SURVEYED_ROWS)
        titles = (row.texts[row.filled[0]] for row in opening[: layout.start] if len(row.filled) == 1)
        title: str | None = next(titles, "")[:_TITLE_CHARACTERS]
        if head is None or title or not layout.names or head.columns != layout.names:
            columns = layout.names or ("",) * max(len(row.texts) for row in ahead)
            head = TableHead(next(numbers), title or caption, columns)
        current, layout, count = layout, None, 0
        while ahead:
            if ahead[0].follows_gap and count > current.end and table.header_rows is None:  # noqa: SIM102
                if layout := headers.after_gap(list(ahead), current, header[-1] if header else None, body):
                    break
            row = ahead.popleft()
            ahead.extend(islice(rows, 1))
            count += 1
            is_repeat = count > current.end and any(row.texts == one.texts for one in header)
            if is_repeat and row.page is not None:
                continue
            is_band = len(row.filled) == 1 and len(row.from_left) >= max(len(head.columns) - 1, 1)
            if count <= current.end or is_repeat or is_band:
                yield Line(_worded(row, head, ())[0], row.number, row.page, None, title)
            else:
                if len(row.texts) > len(head.columns):
                    head = head._replace(columns=head.columns + ("",) * (len(row.texts) - len(head.columns)))
                text, span = _worded(row, head, current.names, current.is_pairs)
                yield Line(text, row.number, row.page, span, title)
                body.append(row)
            title = None


def _worded(row: GridRow, head: TableHead, names: Sequence[str], is_pair: bool = False) -> tuple[str, RowSpan]:
    pieces: list[str] = []
    places: list[int] = []
    values: list[tuple[int, float | str]] = []
    gap, before = 0, ""  # the length of the line since the last cell's text, and that text
    blanks = 0
    for column, text in enumerate(row.texts):
        cell = row.cells.get(column)
        if cell and cell.value is not None and (value := _unshown(cell.value, text)) is not None:
            values.append((column, value))
        note = inline.aside("note", row.note(column)) if cell else ""
        if column in row.from_left:
            places += (-len(text), len(text))
            continue
        if not text and not note:
            places += (0, 0)
            blanks += 1
            continue
        name = _name(row, column, names)
        if not pieces:
            opening = ""
        elif not names and before.endswith((":", "：")):
            opening = " "
        elif not names and not is_pair and blanks <= _MOST_BLANKS_SHOWN:
            opening = " |" * blanks + _BAR  # Without names, only its place says which column a cell is in.
        else:
            opening = ": " if is_pair and len(pieces) == 1 else _BAR
        opening += f"{name}: " if name else ""
        note = f" {note}" if note and text else note
        pieces.append(f"{opening}{text}{note}")
        places += (gap + len(opening), len(text))
        gap, before, blanks = len(note), text, 0
    line = "".join(pieces)
    repeated = sorted(row.from_left | row.from_above) if row.from_left or row.from_above else ()
    return line, RowSpan(head, 0, len(line), places, values or (), repeated)


def _name(row: GridRow, column: int, names: Sequence[str]) -> str:
    """A cell that is merged across columns has all their names."""
    end = column + 1
    if end not in row.from_left:
        return names[column] if column < len(names) else ""
    while end in row.from_left:
        end += 1
    return ", ".join(dict.fromkeys(filter(None, names[column:end])))


def _unshown(value: Value, text: str) -> float | str | None:
    """A value in the form in which it is stored, unless its text gives it."""
    if isinstance(value, datetime.time | datetime.timedelta) or cells.parse(text) == value:
        return None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return _unshown(value.date(), text)
    return value.isoformat() if isinstance(value, datetime.date) else value
