"""OpenDocument spreadsheets, streamed. The file holds each cell's text as shown, beside its value."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import IO

from edge_rag.index.records import Locator
from edge_rag.readers import number_formats, symbols
from edge_rag.readers.document import Block, Cell, Note
from edge_rag.readers.package import Element, attribute, name_of
from edge_rag.readers.runs import Look, Runs
from edge_rag.readers.workbooks import sheets
from edge_rag.readers.workbooks.sheets import COLUMNS, Area, Scattered, Sheet, Style

_ROWS = 1 << 20
_CHARACTERS = {"s": " ", "tab": " ", "line-break": "\n"}
_MONTH_AND_YEAR = re.compile(r"[^\W\d]+\W*\d+")
_RAISED, _LOWERED = re.compile("super|[1-9]"), re.compile("sub|-[1-9]")
# A font that is declared twice is named "Symbol", and then "Symbol1".
_FONT_NUMBER = re.compile(r"(?<=\S)\d$")
_UNSIGNED = re.compile(r"[^\w(−–▲△▼-]*[\d\s.,'’]*[1-9][\d\s.,'’]*[^\w)-]*")


def read(content: IO[bytes]) -> Iterator[Block]:
    book = _Book()
    elements = sheets.streamed(content, "automatic-styles", "table-row")
    for table, group in groupby(elements, lambda element: next(element.iterancestors("{*}table"), None)):
        if table is None:
            for styles in group:
                book.add_styles(styles)
            continue
        sheet, boxes = Sheet(attribute(table, "name")), list(map(book.paragraphs, table.iterfind("{*}shapes/*")))
        yield sheet.table(book.rows(sheet, table, group, boxes))
        yield from (Note(text, "text box", Locator(sheet=sheet.name)) for text in boxes)


class _Book:
    def __init__(self) -> None:
        self._styles: dict[str, Style] = {}
        self._shifts: dict[str, int] = {}

    def add_styles(self, styles: Element) -> None:
        for style in styles:
            name, font = attribute(style, "name"), style.find("{*}text-properties")
            is_struck = any(
                attribute(font, f"text-line-through-{way}") not in ("", "none") for way in ("style", "type")
            )
            family = attribute(font, "font-family") or _FONT_NUMBER.sub("", attribute(font, "font-name"))
            self._styles[name] = Style(bold=attribute(font, "font-weight") == "bold", struck=is_struck, font=family)
            position = attribute(font, "text-position")
            self._shifts[name] = bool(_RAISED.match(position)) - bool(_LOWERED.match(position))

    def rows(self, sheet: Sheet, table: Element, rows: Iterator[Element], boxes: list[str]) -> Iterator[Scattered]:
        """Adds the sheet's merges and its text `boxes` as it meets them."""
        usual: list[str] = []
        for column in table.iter("{*}table-column"):
            count = min(int(attribute(column, "number-columns-repeated") or 1), COLUMNS - len(usual))
            usual += [attribute(column, "default-cell-style-name")] * count
        number = 1
        for row in rows:
            cells: dict[int, Cell | str] = {}
            place = 0
            for element in row:
                given = {key.rpartition("}")[2]: value for key, value in element.items()}
                count = int(given.get("number-columns-repeated", 1))
                boxes += (self.paragraphs(shape) for shape in element if "drawing" in str(shape.tag))
                style = self._styles.get(given.get("style-name") or "".join(usual[place : place + 1]), Style())
                if name_of(element) == "table-cell" and (cell := self._cell(element, given, style)):
                    cells |= dict.fromkeys(range(place, min(place + count, COLUMNS)), cell)
                    down, across = (int(given.get(f"number-{way}-spanned", 1)) - 1 for way in ("rows", "columns"))
                    if down or across:
                        sheet.merges.append(Area(number, place, number + down, place + across))
                place += count
            count = int(attribute(row, "number-rows-repeated") or 1)
            if cells:
                yield from ((each, cells) for each in range(number, min(number + count, _ROWS + 1)))
            number += count

    def _cell(self, element: Element, given: dict[str, str], style: Style) -> Cell | str:
        paragraphs = element.findall("{*}p")
        font = style.font if given.get("value-type", "string") == "string" else ""
        text = "\n".join(self._text(paragraph, font) for paragraph in paragraphs)
        value: Cell | str | float = text
        with suppress(ValueError):
            if "date-value" in given:
                moment = datetime.datetime.fromisoformat(given["date-value"]).replace(tzinfo=None)
                month = f"{number_formats.MONTHS[moment.month - 1]} {moment.year}"
                value = Cell(month if _MONTH_AND_YEAR.fullmatch(text) else number_formats.text_of(moment), moment)
            elif "boolean-value" in given:
                value = given["boolean-value"] == "true"
            elif "value" in given and not text.startswith(("#", "Err:")):
                number = float(given["value"])
                # Some formats show a minus only by a colour.
                sign = "-" if number < 0 and len(text) < 40 and _UNSIGNED.fullmatch(text) else ""
                value = Cell(sign + text, number) if paragraphs else number
        if "formula" in given and not paragraphs and value in ("", 0):
            value = sheets.unsaved(re.sub(r"^\w+:|\[\$?\.?|]|(?<=:)\.", "", given["formula"]))
        cell = style.cell(value)
        note = "\n".join(map(self.paragraphs, element.iterfind("{*}annotation")))
        return replace(sheets.as_cell(cell), note=note) if note else cell

    def paragraphs(self, holder: Element) -> str:
        return "\n".join(map(self._text, holder.iter("{*}p")))

    def _text(self, paragraph: Element, font: str = "") -> str:
        if not len(paragraph):
            return symbols.shown(paragraph.text or "", font)
        self._add(paragraph, runs := Runs(), Look(font))
        return runs.take()

    def _add(self, element: Element, runs: Runs, look: Look) -> None:
        name, style = name_of(element), attribute(element, "style-name")
        if name == "span":
            own = self._styles.get(style, Style())
            look = look._replace(font=own.font or look.font, struck=own.struck, shift=self._shifts.get(style, 0))
        elif name == "a":
            look = look._replace(link=attribute(element, "href"))
        runs.add(_CHARACTERS.get(name) or element.text or "", look)
        for child in element:
            self._add(child, runs, look)
            runs.add(child.tail or "", look)
