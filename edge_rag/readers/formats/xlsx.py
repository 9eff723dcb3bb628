"""Excel workbooks, streamed: dates as dates, and percentages, currencies and leading zeros as they are shown."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import openpyxl

from edge_rag.readers import tables
from edge_rag.readers.formats import xls
from edge_rag.readers.package import Package
from edge_rag.readers.source import Section, Source

_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^]]*]|[_*].')
_CURRENCY = re.compile(r"\[\$([^]-]+)|(?<!\[)([$€£¥₹₩])")


def read(source: Source) -> Iterator[Section]:
    Package(source)  # Refuses what is encrypted or unpacks to too much.
    try:
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(source.stream, read_only=True, data_only=True, keep_links=False)
        sheets = book.worksheets
    except (TypeError, ValueError, LookupError, OSError):
        sheets = []
    if not sheets:
        # openpyxl does not know strict OOXML, and refuses the styles that some exporters write.
        yield from xls.read(source)
    for sheet in sheets:
        sheet.reset_dimensions()  # Exporters often declare a sheet to be one cell.
        yield from tables.sections(([_shown(cell) for cell in row] for row in sheet.rows), sheet.title)


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return str(openpyxl.utils.escape.unescape(value))
    if type(value) not in (int, float):
        return tables.cell_text(value)
    pattern = cell.number_format.partition(";")[0]
    digits = _LITERALS.sub("", pattern)
    if "%" in digits:
        return tables.cell_text(value * 100.0) + "%"
    if digits and not digits.strip("0") and value == int(value):
        return str(int(value)).zfill(len(digits))
    currency = _CURRENCY.search(pattern)
    return tables.cell_text(value) + (f" {currency[1] or currency[2]}" if currency else "")
