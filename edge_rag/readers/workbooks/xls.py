"""Excel's workbooks up to 2003, through xlrd."""

import io
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import xlrd

from edge_rag.readers import number_formats, symbols
from edge_rag.readers.document import Block
from edge_rag.readers.runs import Look, Runs
from edge_rag.readers.source import Source, Unreadable
from edge_rag.readers.workbooks.sheets import Area, Scattered, Sheet, Style

_VERY_HIDDEN = 2
_SHIFTS = {1: 1, 2: -1}
# Files define their own formats from this number on. xlrd gives those below in American forms, with dollar signs.
_FIRST_OWN_FORMAT = 50


def read(source: Source) -> Iterator[Block]:
    options = {"formatting_info": True, "on_demand": True, "ragged_rows": True, "ignore_workbook_corruption": True}
    try:
        book = xlrd.open_workbook(file_contents=source.whole(), logfile=io.StringIO(), **options)
    except xlrd.XLRDError as error:
        # An encrypted XLSX lies in the same kind of container.
        if "encrypted" in str(error) or "EncryptedPackage".encode("utf-16-le") in source.whole():
            raise Unreadable("is encrypted; save a copy without its password") from error
        raise
    styles = {index: _style(book, style) for index, style in enumerate(book.xf_list)}
    for index in range(book.nsheets):
        found = book.sheet_by_index(index)
        if found.visibility != _VERY_HIDDEN:
            sheet = Sheet(
                found.name,
                [Area(top + 1, left, bottom, right - 1) for top, bottom, left, right in found.merged_cells],
                {(row + 1, column): note.text for (row, column), note in found.cell_note_map.items()},
                {(row + 1, column): link.url_or_path or "" for (row, column), link in found.hyperlink_map.items()},
            )
            yield sheet.table(_rows(book, found, styles))
        book.unload_sheet(index)


def _style(book: Any, style: Any) -> Style:
    key, font = style.format_key, book.font_list[style.font_index] if style.font_index < len(book.font_list) else None
    code = book.format_map[key].format_str if key in book.format_map else None
    if not code or (key < _FIRST_OWN_FORMAT and code == xlrd.formatting.std_format_strings.get(key)):
        code = number_formats.BUILT_IN.get(key, "")
    return Style(code, bool(font and font.weight >= 700), bool(font and font.struck_out), font.name if font else "")


def _rows(book: Any, sheet: Any, styles: dict[int, Style]) -> Iterator[Scattered]:
    for number in range(sheet.nrows):
        row: Scattered = (number + 1, {})
        for column, cell in enumerate(sheet.row(number)):
            value, style = cell.value, styles.get(cell.xf_index, Style())
            if cell.ctype == xlrd.XL_CELL_BOOLEAN:
                value = bool(value)
            elif cell.ctype == xlrd.XL_CELL_ERROR:
                value = xlrd.error_text_from_code.get(value, "#N/A")
            elif runs := sheet.rich_text_runlist_map.get((number, column)):
                value, style = (
                    _rich(book, value, [(0, book.xf_list[cell.xf_index].font_index), *runs]),
                    style._replace(struck=False),
                )
            elif isinstance(value, str):
                value = symbols.shown(value, style.font)
            if value != "":
                row[1][column] = style.cell(value, bool(book.datemode))
        yield row


def _rich(book: Any, text: str, fonts: list[tuple[int, int]]) -> str:
    """`fonts` has the offset at which each begins, and its index."""
    runs = Runs()
    for (start, index), (end, _) in pairwise([*fonts, (len(text), 0)]):
        font = book.font_list[min(index, len(book.font_list) - 1)]
        runs.add(text[start:end], Look(font.name, struck=bool(font.struck_out), shift=_SHIFTS.get(font.escapement, 0)))
    return runs.take()
