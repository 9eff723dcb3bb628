"""Excel 2003's XML spreadsheets, which many programs still export. They are streamed."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import IO

from edge_rag.readers import inline, symbols
from edge_rag.readers.document import Block, Cell
from edge_rag.readers.package import Element, attribute, name_of
from edge_rag.readers.runs import Look, Runs
from edge_rag.readers.workbooks import sheets
from edge_rag.readers.workbooks.sheets import COLUMNS, Area, Scattered, Sheet, Style

_NAMED_CODES = {
    **dict.fromkeys(("General Date", "Long Date", "Medium Date", "Short Date"), "yyyy-mm-dd h:mm"),
    **dict.fromkeys(("Long Time", "Medium Time", "Short Time"), "h:mm:ss"),
    **dict.fromkeys(("Standard", "Currency"), "#,##0.00"),
    "Euro Currency": "€#,##0.00",
    "Fixed": "0.00",
    "Percent": "0.00%",
    "Scientific": "0.00E+00",
    **{f"{yes}/{no}": f'"{yes}";"{yes}";"{no}"' for yes, no in (("Yes", "No"), ("True", "False"), ("On", "Off"))},
    "General Number": "General",
}


def read(stream: IO[bytes]) -> Iterator[Block]:
    styles: dict[str, Style] = {}
    elements = sheets.streamed(stream, "Style", "Row")
    for worksheet, group in groupby(elements, lambda element: next(element.iterancestors("{*}Worksheet"), None)):
        if worksheet is None:
            for style in group:
                styles[attribute(style, "ID")] = _style(style, styles.get(attribute(style, "Parent"), Style()))
        else:
            sheet = Sheet(attribute(worksheet, "Name"))
            yield sheet.table(_rows(sheet, group, styles, _column_styles(worksheet)))


def _style(style: Element, parent: Style) -> Style:
    code, font = attribute(style.find("{*}NumberFormat"), "Format"), style.find("{*}Font")
    is_bold, is_struck = (attribute(font, name) == "1" for name in ("Bold", "StrikeThrough"))
    code, name = _NAMED_CODES.get(code, code) or parent.code, attribute(font, "FontName") or parent.font
    return Style(code, is_bold or parent.bold, is_struck or parent.struck, name)


def _column_styles(worksheet: Element) -> dict[int, str]:
    styles, end = dict[int, str](), 0
    for column in worksheet.iter("{*}Column"):
        start = int(attribute(column, "Index") or end + 1) - 1
        end = start + 1 + int(attribute(column, "Span") or 0)
        styles |= dict.fromkeys(range(max(start, 0), min(end, COLUMNS)), attribute(column, "StyleID"))
    return styles


def _rows(
    sheet: Sheet, rows: Iterator[Element], styles: dict[str, Style], usual: dict[int, str]
) -> Iterator[Scattered]:
    number = 0
    for row in rows:
        number, column, cells = int(attribute(row, "Index") or number + 1), -1, {}
        for element in row.iterchildren("{*}Cell"):
            column = int(attribute(element, "Index") or column + 2) - 1
            name = attribute(element, "StyleID") or attribute(row, "StyleID") or usual.get(column, "")
            cells[column] = _cell(element, styles.get(name, Style()))
            down, across = (int(attribute(element, f"Merge{way}") or 0) for way in ("Down", "Across"))
            if down or across:
                sheet.merges.append(Area(number, column, number + down, column + across))
            column += across
        yield number, cells
        number += int(attribute(row, "Span") or 0)


def _cell(element: Element, style: Style) -> Cell | str:
    data = element.find("{*}Data")
    kind = attribute(data, "Type")
    text = "" if data is None else _text(data, style.font if kind == "String" else "")
    value: str | float = inline.linked(text, attribute(element, "HRef"))
    with suppress(ValueError):
        if kind == "Number":
            value = float(text)
        elif kind == "Boolean":
            value = text == "1"
        elif kind == "DateTime":
            # A time alone is written on the last day of 1899.
            moment = datetime.datetime.fromisoformat(text).replace(tzinfo=None)
            value = (moment - datetime.datetime(1899, 12, 30 + (moment.year < 1900))) / datetime.timedelta(days=1)
            style = style._replace(code="yyyy-mm-dd h:mm") if style.code == "General" else style
    if not text and kind != "String" and (formula := attribute(element, "Formula")):
        value = sheets.unsaved(formula)
    cell, note = style.cell(value), "".join(map(_text, element.iterfind("{*}Comment/{*}Data")))
    return replace(sheets.as_cell(cell), note=note) if note else cell


def _text(data: Element, font: str = "") -> str:
    """Rich text is written in HTML's tags."""
    if not len(data):
        return symbols.shown(data.text or "", font)
    runs = Runs()

    def add(element: Element, names: set[str], font: str) -> None:
        look = Look(font, struck="S" in names, shift=("Sup" in names) - ("Sub" in names))
        runs.add(element.text or "", look)
        for child in element:
            add(child, names | {name_of(child)}, attribute(child, "Face") or font)
            runs.add(child.tail or "", look)

    add(data, set(), font)
    return runs.take()
