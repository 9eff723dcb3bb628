"""The tables of pages as the document's: continued from one page to the next, and told from labels with values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat

from edge_rag.index.records import Locator
from edge_rag.readers.document import Block, Field, Merged, Paragraph, Row, Table
from edge_rag.readers.pdf import marks
from edge_rag.readers.pdf.grid import Grid, Slot, is_bold, text_in
from edge_rag.readers.pdf.page import Box, bounds, joined, rows_of
from edge_rag.readers.pdf.wrapping import Wrapping

Texts = list[str | Merged]

_SENTENCE_END = re.compile(r"[.!?](?=\s+[^a-z\d])|。|\n")
# A form may have each label in brackets under its value.
_CAPTION_OF_A_BLANK = re.compile(r"\([^\W\d][^()]+\)")


@dataclass
class OpenTable:
    """A table that the next page may go on with. It holds text alone, so that a long one takes little memory."""

    columns: list[Box]
    header: list[Texts]
    caption: str
    page: int | None
    is_form: bool
    rows: list[tuple[Texts, int | None]] = field(default_factory=list)

    @classmethod
    def of(cls, grid: Grid, page: int | None, wrapping: Wrapping) -> "OpenTable":
        rows = _texts(grid, wrapping)
        is_form = _is_form(grid, rows)
        count = 0 if is_form else grid.header_rows
        titles = 0
        while titles < count - 1 and all(cell is Merged.LEFT for cell in rows[titles][1:]):
            titles += 1
        caption = "\n".join(str(row[0]) for row in rows[:titles])
        return cls(grid.columns, rows[titles:count], caption, page, is_form, [(row, page) for row in rows[count:]])

    def extend(self, grid: Grid, page: int | None, wrapping: Wrapping) -> bool:
        """Adds a grid's rows, if it has the same columns and no other header."""
        is_alike = self.header and len(grid.columns) * 2 > len(self.columns)
        if not (is_alike or page != self.last_page) or (places := self._places(grid)) is None:
            return False
        # Totals under a table are set in its last columns, but are not its rows.
        if (
            page == self.last_page
            and places[0]
            and not all(marks.is_figure(text_in(row[0])) or not row[0] for row in grid.rows)
        ):
            return False
        rows = [self._spread(row, places) for row in _texts(grid, wrapping)]
        count = len(self.header)
        if count and _words(rows[:count]) == _words(self.header):
            rows = rows[count:]
        elif grid.header_rows and not (grid.is_guessed and page != self.last_page):
            return False
        if rows and self.rows and page != self.last_page and _is_rest_of_a_row(rows[0]):
            rows[:1] = _finish(self.rows[-1][0], rows[0])
        self.rows += [(row, page) for row in rows]
        return True

    def resumed(self, grid: Grid, page: int | None, wrapping: Wrapping) -> "OpenTable | None":
        """A grid that goes on after a line or two of text, as a table with this one's header."""
        table = OpenTable(self.columns, self.header, "", page, False)
        return (
            table
            if self.header
            and not grid.header_rows
            and len(grid.columns) * 2 > len(self.columns)
            and table.extend(grid, page, wrapping)
            else None
        )

    @property
    def last_page(self) -> int | None:
        return self.rows[-1][1] if self.rows else self.page

    def blocks(self) -> Iterator[Block]:
        if len(self.header) == len(self.rows) == 1 and all(
            _CAPTION_OF_A_BLANK.fullmatch(str(cell)) for cell in self.rows[0][0]
        ):
            for value, label in zip(self.header[0], self.rows[0][0], strict=True):
                yield Field(str(label)[1:-1], value if isinstance(value, str) else "", Locator(page=self.page))
            return
        if self.header or not (self.is_form or len(self.columns) == 2 or len(self.rows) == 1):
            rows = [*(Row(row, self.page) for row in self.header), *(Row(row, page) for row, page in self.rows)]
            yield Table(rows, len(self.header), self.caption, Locator(page=self.page))
            return
        label = ""
        for row, page in self.rows:
            place = Locator(page=page)
            texts = [cell if isinstance(cell, str) else "" for cell in row]
            if len(texts) % 2 or (len(texts) > 2 and not self.is_form):
                yield Paragraph(" ".join(filter(None, texts)), place)
                continue
            for cell, own, value in zip(row[::2], texts[::2], texts[1::2], strict=True):
                label = label if cell is Merged.ABOVE else own
                if label and value:
                    yield Field(label, value.removeprefix(": "), place)
                elif own or value:
                    yield Field("", own or value, place)

    def _places(self, grid: Grid) -> list[int] | None:
        """Which of this table's columns each of a grid's is. Facing pages may have different margins."""
        shifts = [0.0]
        if len(grid.columns) == len(self.columns):
            shifts += [self.columns[0].left - grid.columns[0].left]
        for shift in shifts:
            places = []
            for column in grid.columns:
                moved = Box(column.left + shift, 0, column.right + shift, 0)
                place = max(range(len(self.columns)), key=lambda index: self.columns[index].overlap(moved))
                own = self.columns[place]
                is_astride = sum(other.overlap(moved) > 0.5 * other.width for other in self.columns) > 1
                places.append(place if own.overlap(moved) > -4 and not is_astride else -1)
            if min(places) >= 0 and places == sorted(set(places)):
                return places
        return None

    def _spread(self, row: Texts, places: list[int]) -> Texts:
        cells = dict(zip(places, row, strict=True))
        return [cells.get(index, "") for index in range(len(self.columns))]


def _texts(grid: Grid, wrapping: Wrapping) -> list[Texts]:
    def text(slot: Slot, column: Box) -> str | Merged:
        if isinstance(slot, Merged):
            return slot
        if len(slot) < 2:
            return slot[0].text if slot else ""
        lines = [joined(row) for row in rows_of(slot)]
        text = "".join(wrapping.pieces(lines, repeat(bounds(lines))))
        return text if column.width > 150 or any(map(marks.mark_of, lines)) else text.replace("\n", " ")

    return [[text(slot, column) for slot, column in zip(row, grid.columns, strict=True)] for row in grid.rows]


def _words(rows: list[Texts]) -> list[str]:
    return sorted(word for row in rows for cell in row if isinstance(cell, str) for word in cell.split())


def _is_rest_of_a_row(row: Texts) -> bool:
    texts = [cell for cell in row if cell and isinstance(cell, str)]
    if any(map(marks.is_figure, texts)):
        return False
    return (not row[0] and (len(texts) == 1 or any(text[0].islower() for text in texts))) or (
        len(texts) < len(row) and all(text[0].islower() for text in texts)
    )


def _finish(cut: Texts, rest: Texts) -> list[Texts]:
    """Gives a row that a page cut the ends of its sentences. What is left stays on its page, under the same labels."""
    left: Texts = []
    for index, cell in enumerate(rest):
        text = cell if isinstance(cell, str) else ""
        end = _SENTENCE_END.search(text)
        ending, more = (text[: end.end()], text[end.end() :].strip()) if end else (text, "")
        if ending:
            cut[index] = f"{cut[index]} {ending}".strip() if isinstance(cut[index], str) else ending
        left.append(more or (Merged.ABOVE if not any(isinstance(own, str) for own in left) else ""))
    return [left] if any(isinstance(cell, str) for cell in left) else []


def _is_form(grid: Grid, rows: list[Texts]) -> bool:
    """Whether labels and their values take turns across the rows."""
    if len(grid.columns) % 2:
        return False
    pairs = [
        (str(row[index]), slots[index : index + 2])
        for row, slots in zip(rows, grid.rows, strict=True)
        for index in range(0, len(row), 2)
        if row[index] and isinstance(row[index], str)
    ]
    labels = sum(
        label.endswith((":", "：")) or (is_bold(slots[:1]) and not is_bold(slots[1:])) for label, slots in pairs
    )
    return labels > 0.8 * len(pairs) and not (len(grid.columns) == 2 and grid.header_rows and not grid.is_guessed)
