"""Rows of cells in, lines that carry their column names out."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice, zip_longest

from edge_rag.index.records import Locator
from edge_rag.readers import document
from edge_rag.readers.outline import one_line
from edge_rag.readers.source import Section

Row = list[str]

_SURVEYED_ROWS = 50
# A long sheet is yielded in parts, which shows that its parser has not hung.
_SECTION_ROWS = 5000
_NAME_CHARACTERS = 200
# An amount, a date or a time: what a column holds and is seldom called.
_FIGURE = re.compile(r"[^\w]{0,3}\d[\d\s.,:/'’%eET+-]*\W{0,2}")
_MISSING = {"", "-", "–", "?", "n/a", "na", "#n/a", "nan", "none", "null", "tbd", "unknown"}
_YEAR_OR_DATE = re.compile(r"(19|20)\d\d(-\d\d-\d\d)?")


def cell_text(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"  # A spreadsheet's own precision, which hides 0.30000000000000004.
        case datetime.datetime():
            with suppress(OverflowError):  # Databases write the last instant of the year 9999 for "no end".
                value += datetime.timedelta(milliseconds=500)
            return value.replace(microsecond=0).isoformat(" ").removesuffix(" 00:00:00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def sections(cells: Iterable[Sequence[str]], sheet: str | None = None) -> Iterator[Section]:
    """One line a row, blank ones included, so that lines count rows. Titles and headers stay as lines of their own."""
    rows: Iterator[Row] = map(_trimmed, cells)
    survey: list[Row] = []
    number = 1
    while survey := _surveyed(survey, rows):
        start, end, names = _header(survey)
        titles = (" ".join(filter(None, row))[:_NAME_CHARACTERS] for row in survey[:start] if row)
        headings = tuple(islice(titles, 1))
        rest = iter(survey[end:])
        next_table: list[Row] = []
        body = (_line(row, names) for row in _until_next_table(chain(rest, rows), next_table))
        lines = chain((_line(row, []) for row in survey[:end]), body)
        while batch := list(islice(lines, _SECTION_ROWS)):
            if sheet and (first := next((index for index, line in enumerate(batch) if line), None)) is not None:
                batch[first] = f"[{sheet}] {batch[first]}"
            yield Section("\n".join(batch).rstrip(), Locator(sheet=sheet, row=number, headings=headings))
            number += len(batch)
        survey = [*next_table, *rest]


def _until_next_table(rows: Iterator[Row], next_table: list[Row]) -> Iterator[Row]:
    """Stops at a gap followed by words where figures were, and figures below. Their rows go to `next_table`."""
    previous: Row = []
    for row in rows:
        if row and not next_table:
            previous = row
            yield row
            continue
        next_table.append(row)
        if _filled(row) > 1:
            if _is_header_over(row, previous):
                next_table += islice(rows, 1)
                if _is_header_over(row, next_table[-1]):
                    return
            previous = next_table[-1]
            yield from next_table
            next_table.clear()
    yield from next_table
    next_table.clear()


def _trimmed(cells: Sequence[str]) -> Row:
    row = [one_line(cell) for cell in cells]
    while row and not row[-1]:
        row.pop()
    return row


def _surveyed(survey: list[Row], rows: Iterator[Row]) -> list[Row]:
    """The survey, topped up to a number of rows that are not blank."""
    wanted = _SURVEYED_ROWS - sum(map(bool, survey))
    while wanted > 0 and (row := next(rows, None)) is not None:
        survey.append(row)
        wanted -= bool(row)
    return survey


def _filled(row: Row) -> int:
    return len(row) - row.count("")


def _header(survey: list[Row]) -> tuple[int, int, Row]:
    """The range of rows that name the columns, and the names. What lies above it is a title or notes."""
    widths = sorted(_filled(row) for row in survey if _filled(row) > 1)
    if not widths:
        # One column, whose first cell heads it.
        first = next((number for number, row in enumerate(survey, 1) if row), 0)
        return first, first, []
    usual = widths[len(widths) * 3 // 4]
    start = next(index for index, row in enumerate(survey) if _filled(row) > max(1, usual / 2))
    # "Exported on | 2024-05-01" above a table of three columns is a note, not a header.
    later = (index for index in range(start, min(start + 10, len(survey))) if _filled(survey[index]) >= usual)
    if (full := next(later, start)) > start and _names_columns(survey[full]) and _is_note(survey[start:full], usual):
        start = full
    # So is any row that a gap parts from words over figures.
    for index in range(start + 2, min(start + 10, len(survey) - 1)):
        if not survey[index - 1] and _filled(survey[index]) >= usual and _is_header_over(*survey[index : index + 2]):
            is_table = any(map(_is_header_over, survey[start:index], survey[start + 1 : index]))
            start = start if is_table else index
            break
    names = survey[start]
    if not _names_columns(names):
        return 0, 0, []
    end = start + 1
    above = survey[start - 1] if start else []
    below = survey[end] if end < len(survey) else []
    if _is_second_row(names, below, survey[end + 1 :]):
        names, end = _stacked(names, below), end + 1
    elif _filled(above) > 1 and "" in above[1:] and _names_columns(above):
        names, start = _stacked(above, names), start - 1
    return start, end, [name[:_NAME_CHARACTERS] for name in names]


def _is_note(rows: list[Row], usual: int) -> bool:
    return not rows[-1] or all(len(row) <= 2 < usual for row in rows)


def _names_columns(row: Row) -> bool:
    figures = [cell for cell in row if _FIGURE.fullmatch(cell)]
    if len(figures) > 1 and all(_YEAR_OR_DATE.fullmatch(cell) for cell in figures):
        return figures in (sorted(set(figures)), sorted(set(figures), reverse=True))
    return len(figures) * 4 < _filled(row) and not (row and _FIGURE.fullmatch(row[0]))


def _is_second_row(names: Row, row: Row, data: list[Row]) -> bool:
    """Whether a row holds the parts of merged names, or units: it has words where the rows below have figures."""
    first = next(filter(None, data), [])
    if not row or row[0] or not first or not first[0] or not _names_columns(row):
        return False
    is_merged = "" in names[1:] or len(row) > len(names)
    return is_merged or all(_FIGURE.fullmatch(cell) for name, cell in zip(row, first, strict=False) if name)


def _stacked(groups: Row, names: Row) -> Row:
    """A merged cell names every column beneath it."""
    stacked, current = [], ""
    for group, name in zip_longest(groups, names, fillvalue=""):
        current = group or current
        stacked.append(f"{current} {name}".strip() if name else group)
    return stacked


def _is_header_over(row: Row, data: Row) -> bool:
    over_figures = [name for name, cell in zip(row, data, strict=False) if _FIGURE.fullmatch(cell)]
    are_names = all(name.lower() not in _MISSING for name in over_figures)
    return bool(over_figures) and are_names and not any(character.isdigit() for character in "".join(over_figures))


def _line(row: Row, names: Row) -> str:
    pairs = zip_longest(names[: len(row)], row, fillvalue="")
    if row and row == names:
        return _line(row, [])
    return " | ".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell)


def worded(table: document.Table) -> Iterator[tuple[str, Locator]]:
    rows = list(_grid(table))
    texts = [_trimmed(cells) for cells, _ in rows]
    if table.header_rows is None:
        _, end, names = _header(texts[:_SURVEYED_ROWS])
    else:
        end = table.header_rows
        names = [" ".join(dict.fromkeys(filter(None, parts))) for parts in zip_longest(*texts[:end], fillvalue="")]
    for page, numbers in groupby(range(len(rows)), lambda number: rows[number][1]):
        lines = (_line(texts[number], names if number >= end else []) for number in numbers)
        yield "\n".join(filter(None, lines)), replace(table.place, page=page or table.place.page)


def _grid(table: document.Table) -> Iterator[tuple[Row, int | None]]:
    above: Row = []
    covered: dict[int, int] = {}
    for given in table.rows:
        row = given if isinstance(given, document.Row) else document.Row(given)
        texts: Row = []
        for cell in row.cells:
            while covered.get(len(texts)):
                covered[len(texts)] -= 1
                texts.append(above[len(texts)])
            if isinstance(cell, document.Merged):
                texts += (texts[-1:] if cell is document.Merged.LEFT else above[len(texts) :][:1]) or [""]
                continue
            cell = document.Cell(cell) if isinstance(cell, str) else cell
            for _ in range(min(cell.columns, 1000)):
                covered[len(texts)] = cell.rows - 1
                texts.append(cell.text)
        above = texts + above[len(texts) :]
        yield texts, row.page
