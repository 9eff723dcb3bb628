"""Records as CSV, in which nothing that a document says can act as a formula."""

import csv
import io
import re
from collections.abc import Iterable

from edge_rag.extraction.records import Record

# Where a spreadsheet may start a cell: many of Europe's split a line at semicolons, quoted or not.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@＝＋－＠])""")
_NEGATIVE_AMOUNT = re.compile(r"-[$€£¥₹]?\d[\d.,]*")


def heading(fields: Iterable[str]) -> str:
    """The values stand together, and their places follow."""
    fields = list(fields)
    return _line(["file", *fields, *(f"{name} (place)" for name in fields)])


def row(record: Record, file: str) -> str:
    cells = record.cells.values()
    values, places = ([getattr(cell, part) if cell else "" for cell in cells] for part in ("text", "location"))
    return _line([file, *values, *places])


def _line(cells: Iterable[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(map(_as_text, cells))
    return line.getvalue()


def _as_text(cell: str) -> str:
    cell = re.sub(r"[\t\r\n]", " ", cell)
    return cell if _NEGATIVE_AMOUNT.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)
