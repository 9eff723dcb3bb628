"""A document's tables in a database of their own, in memory, for a caller's SQL: read-only, and bounded in time."""

import datetime
import math
import re
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from edge_rag import InputError, Row

MOST_CELLS = 2_000_000
MOST_ROWS, MOST_CHARACTERS, PATIENCE_S = 200, 20_000, 5.0  # of a query's result, and its time
_LONGEST_VALUE = 200_000
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_QUOTED = re.compile(r"""'[^']*'|`[^`]*`|\[[^\]]*\]|--.*|/\*(?s:.*?)\*/|"((?:[^"]|"")*)\"""")

Cell = int | float | str | None


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    columns: list[str]
    rows: int
    first_rows: list[list[str]]  # as the document shows them


@dataclass(frozen=True)
class Result:
    columns: list[str]
    rows: list[list[Cell]]
    is_cut: bool


class Tables:
    """The tables t1, t2 and so on. Rows that hold totals are apart, in t1_totals, so that no sum counts them."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.described: list[Table] = []
        self._db = sqlite3.connect(":memory:")
        room = MOST_CELLS
        try:
            for number, group in groupby(rows, lambda row: row.table):
                table: list[tuple[list[Cell], list[str], str, bool]] = []
                for row in group:
                    if (room := room - len(row.texts)) < 0:
                        raise InputError(f"This document's tables have over {MOST_CELLS:,} cells. Search it instead.")
                    values = [_value(row, at) for at in range(len(row.texts))]
                    table.append((values, list(row.texts), row.hit.location, row.is_total))
                self._add(f"t{number}", row.caption, row.columns, table)
        except BaseException:
            self.close()
            raise
        self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
        self._db.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 1000)
        self._db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY)

    def close(self) -> None:
        self._db.close()

    def query(self, sql: str) -> Result:
        deadline = time.monotonic() + PATIENCE_S
        self._db.set_progress_handler(lambda: time.monotonic() > deadline, 100)
        # SQLite takes a misspelt name in double quotes for a string, whose sum is 0. In backticks it is an error.
        sql = _QUOTED.sub(lambda match: match[0] if match[1] is None else _name(match[1].replace('""', '"')), sql)
        rows: list[list[Cell]] = []
        try:
            cursor, room = self._db.execute(sql), MOST_CHARACTERS
            columns = [column[0] for column in cursor.description or ()]
            for row in cursor:
                if len(rows) == MOST_ROWS or (room := room - len(str(row))) < 0:
                    return Result(columns, rows, True)
                rows.append([*map(_plain, row)])
        except (sqlite3.Error, ValueError) as error:
            if time.monotonic() > deadline:
                raise InputError(f"The query took over {PATIENCE_S:g} seconds. Simplify it.") from error
            remedy = "Send one SELECT, with strings in single quotes. With no sql, the columns are listed."
            raise InputError(f"The query failed: {str(error).rstrip('.')}. {remedy}") from error
        return Result(columns, rows, False)

    def _add(
        self, name: str, caption: str, headers: Sequence[str], rows: list[tuple[list[Cell], list[str], str, bool]]
    ) -> None:
        """A column holds values if most of its cells are values, with any words in a second: they would spoil a max."""
        columns: dict[str, list[Cell]] = {}
        taken = {"_place"}

        def add(wanted: str, cells: list[Cell]) -> str:
            names = (wanted, *(f"{wanted} {number}" for number in range(2, len(taken) + 3)))
            taken.add((free := next(each for each in names if each.lower() not in taken)).lower())
            columns[free] = cells
            return free

        for values, texts, *_ in rows:  # a later row may be longer than the earlier ones
            values += [None] * (len(headers) - len(values))
            texts += [""] * (len(headers) - len(texts))
        body = [row for row in rows if not row[3]] or rows
        for at, header in enumerate(headers):
            header = " ".join(header.replace("\0", "").split()) or f"column {at + 1}"
            if 2 * sum(values[at] is not None for values, *_ in body) < max(sum(bool(row[1][at]) for row in body), 1):
                add(header, [texts[at] or None for _, texts, *_ in rows])
                continue
            header = add(header, [None if values[at] is _REPEATED else values[at] for values, *_ in rows])
            words: list[Cell] = [(values[at] is None and texts[at]) or None for values, texts, *_ in rows]
            if any(words):
                add(f"{header} (text)", words)
        columns["_place"] = [place for _, _, place, _ in rows]
        if len(columns) > (most := self._db.getlimit(sqlite3.SQLITE_LIMIT_COLUMN)):
            raise InputError(f"This document has a table of over {most:,} columns. Search it instead.")
        for table, of_totals in (name, False), (f"{name}_totals", True):
            if shown := [texts for _, texts, _, is_total in rows if is_total == of_totals]:
                cells = zip(rows, zip(*columns.values(), strict=True), strict=True)
                self._db.execute(f"CREATE TABLE {table} ({', '.join(map(_name, columns))})")
                insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
                self._db.executemany(insert, (values for row, values in cells if row[3] == of_totals))
                first = [[text[:80] for text in texts] for texts in islice(shown, 2)]
                self.described.append(Table(table, caption, list(columns), len(shown), first))
        self._db.commit()


_REPEATED = "repeated"  # stands for the value of a merged cell in its later rows, where no sum may count it again


def _value(row: Row, at: int) -> Cell:
    """Dates sort as text, and a duration is in seconds."""
    match value := row.values[at]:
        case datetime.date():
            return str(value)
        case _ if value is not None and at in row.repeated:
            return _REPEATED
        case datetime.timedelta():
            return value.total_seconds()
        case int() if abs(value) >= 2**63:
            return None
    return value


def _plain(cell: Cell | bytes) -> Cell:
    """As JSON can hold it."""
    if isinstance(cell, bytes):
        return cell.hex()
    return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell


def _name(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"
