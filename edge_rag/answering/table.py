"""One table of a document, held in SQLite so that a query can be run on it."""

import datetime
import re
import sqlite3
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice

from edge_rag.answering.words import FIGURE, value_of
from edge_rag.index.terms import terms
from edge_rag.results import Row

MOST_CELLS = 5_000_000
_MOST_COLUMNS = 500  # SQLite allows 2,000, and each is held twice
_PATIENCE_S = 10.0
_STRING = "'(?:[^']|'')*'"
_TEST = re.compile(rf"(\w+) (=|!=|LIKE|NOT LIKE|IN) ({_STRING}|\({_STRING}(?:, {_STRING})*\))|{_STRING}")

Cell = float | str | None


class TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Column:
    name: str  # in SQL
    label: str  # in the document
    is_numeric: bool


class Table:
    """`t` has `id`, a row's place from 1, and for each column its value and, under a leading underscore, its text.

    Rows that only total the others are left out, and a merged cell's figure counts once.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self.texts: list[tuple[str, ...]] = []
        self.starts: list[int] = []  # of each row in its document's text
        self.has_totals = False
        self._values: list[list[Cell]] = []
        self._labels: Sequence[str] = ()
        for row in rows:
            if len(row.columns) > _MOST_COLUMNS or len(self.texts) * len(row.columns) > MOST_CELLS:
                raise TooLarge
            self.has_totals |= row.is_total
            if not row.is_total:
                self._labels = row.columns
                self.texts.append(row.texts)
                self.starts.append(row.hit.start)
                self._values.append([None if at in row.repeated else _cell(each) for at, each in enumerate(row.values)])

    @cached_property
    def columns(self) -> list[Column]:
        columns: dict[str, Column] = {}
        for at, label in enumerate(self._labels):
            words = "".join(one if one.isalnum() else " " for one in label.lower().replace("%", " percent ")).split()
            name = "_".join(words)[:40] or f"column_{at + 1}"
            name = name if _is_identifier(name) else f"the_{name}"
            while name in columns:
                name += f"_{at + 1}"
            filled = [(texts[at], values[at]) for texts, values in zip(self.texts, self._values, strict=True)]
            kinds = [isinstance(_value(*cell), float) for cell in filled if any(map(str.isalnum, cell[0]))]
            columns[name] = Column(name, label or name, 2 * sum(kinds) > len(kinds))
        return list(columns.values())

    def is_exact(self, row: int, column: int) -> bool:
        """Whether the cell is blank or a plain figure, unlike "none" or "3 (est.)"."""
        return self._values[row - 1][column] is not None or not any(map(str.isalnum, self.texts[row - 1][column]))

    def run(self, query: str) -> list[tuple[Cell, ...]]:
        """It raises sqlite3.Error if the query is faulty, would write, or takes too long."""
        deadline = time.monotonic() + _PATIENCE_S
        self._db.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        return list(islice(self._db.execute(_TEST.sub(self._loosened, query)), len(self.texts)))

    def close(self) -> None:
        self._db.close()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        db = sqlite3.connect(":memory:")
        db.execute("PRAGMA temp_store = MEMORY")
        names = [f"{column.name} {'REAL' if column.is_numeric else 'TEXT'}, _{column.name}" for column in self.columns]
        db.execute(f"CREATE TABLE t (id INTEGER PRIMARY KEY, {', '.join(names)})")
        db.executemany(f"INSERT INTO t VALUES (NULL{', ?, ?' * len(names)})", map(self._stored, range(len(self.texts))))
        db.execute("PRAGMA query_only = ON")
        return db

    def _stored(self, row: int) -> list[Cell]:
        cells: list[Cell] = []
        for column, text, value in zip(self.columns, self.texts[row], self._values[row], strict=True):
            if column.is_numeric:
                value = value if isinstance(value := _value(text, value), float) else None
            else:
                value = value if isinstance(value, str) else text or None
            cells += value, _plain(text)
        return cells

    def _loosened(self, test: re.Match[str]) -> str:
        """Words match whatever their case, accents and punctuation. Where no cell is just those words, any that has
        them will do: people write "Nixon" for "Richard Nixon". A date matches as it is written, or as 2025-03-05.
        """
        name, relation, quoted = test.groups()
        if name not in (column.name for column in self.columns):
            return test[0]
        matches: list[str] = []
        for text in re.findall(_STRING, quoted):
            words = _plain(text)
            is_whole = "%" not in text and self._db.execute(f"SELECT 1 FROM t WHERE _{name} = ?", [words]).fetchone()
            loose = f"_{name} = '{words}'" if is_whole or not words else f"' ' || _{name} LIKE '% {words}%'"
            if words[-1:].isdigit() and not is_whole:
                loose = f"' ' || _{name} || ' ' LIKE '% {words} %'"  # 1 is no part of 19
            matches += loose, f"coalesce({name} LIKE {text}, 0)"
        return f"{'NOT ' * (relation in ('!=', 'NOT LIKE'))}({' OR '.join(matches)})"


def _cell(value: object) -> Cell:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _value(text: str, value: Cell) -> Cell:
    """A percentage counts as people say it, and "6th" or "1903-04" by the figure that it opens with."""
    if isinstance(value, float):
        return round(value * 100, 10) if "%" in text else value
    opening = None if value else FIGURE.match(text)
    return value_of(opening[0]) if opening and text[opening.end() :].strip() and ":" not in text else value


def _plain(text: str) -> str:
    return " ".join(terms("".join(one if one.isalnum() else " " for one in text.lower())))


@cache
def _is_identifier(name: str) -> bool:
    """Whether SQLite takes it for a column without quotes."""
    with closing(sqlite3.connect(":memory:")) as db:
        try:
            return (
                bool(db.execute(f"SELECT {name} FROM (SELECT 7 AS {name}, 0 AS id)").fetchone() == (7,))
                and name != "id"
            )
        except sqlite3.Error:
            return False
