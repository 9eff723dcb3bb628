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

from edge_rag.answering import amounts
from edge_rag.answering.words import FIGURE, value_of
from edge_rag.index.terms import terms
from edge_rag.results import Row

MOST_CELLS = 5_000_000
_MOST_COLUMNS = 500  # SQLite allows 2,000, and each is held twice
_PATIENCE_S = 10.0
_STRING = "'(?:[^']|'')*'"
_TEST = re.compile(rf"(\w+) ([<>!]?=|<|>|LIKE|NOT LIKE|IN) ({_STRING}|\({_STRING}(?:, {_STRING})*\))|{_STRING}")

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
                self._labels = max(row.columns, self._labels, key=len)
                self.texts.append(row.texts)
                self.starts.append(row.hit.start)
                self._values.append([None if at in row.repeated else _cell(each) for at, each in enumerate(row.values)])

        for at, texts in enumerate(self.texts):  # a later row may be longer than the header
            if short := len(self._labels) - len(texts):
                self.texts[at], self._values[at] = texts + ("",) * short, self._values[at] + [None] * short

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
            columns[name] = Column(name, label or name, 2 * sum(kinds) >= max(len(kinds), 1))
        return list(columns.values())

    def is_ordered(self, column: int) -> bool:
        """Whether its cells sort as they mean: figures or dates, or words; and not dates of unknown order, or times."""
        cells = zip((texts[column] for texts in self.texts), (values[column] for values in self._values), strict=True)
        return self.columns[column].is_numeric or all(value or not text[:1].isdigit() for text, value in cells)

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
        if not (column := next((one for one in self.columns if one.name == name), None)):
            return test[0]
        texts = re.findall(_STRING, quoted)
        if column.is_numeric and "LIKE" not in relation and all(_is_amount(text[1:-1]) for text in texts):
            return f"{name} {relation} ({', '.join(str(amounts.value(text[1:-1])) for text in texts)})"
        if relation[0] in "<>":
            return test[0]
        matches = [self._closest(name, text) for text in texts]
        return f"{'NOT ' * (relation in ('!=', 'NOT LIKE'))}({' OR '.join(matches)})"

    def _closest(self, name: str, quoted: str) -> str:
        """The strictest test that any row passes."""
        words, exact = _plain(quoted), f"coalesce({name} LIKE {quoted}, 0)"
        tests = [exact, f"_{name} = '{words}'", f"' ' || _{name} || ' ' LIKE '% {words} %'"]
        if "%" in quoted:
            return f"{exact} OR {tests[-1]}" if words else exact
        if not words[-1:].isdigit():  # 1 is no part of 19
            tests.append(f"' ' || _{name} LIKE '% {words}%'")
        tests = tests if words else tests[:2]
        return next((test for test in tests if self._db.execute(f"SELECT 1 FROM t WHERE {test}").fetchone()), exact)


def _is_amount(text: str) -> bool:
    return FIGURE.fullmatch(text.strip("-−$€£¥₹% ")) is not None


def _cell(value: object) -> Cell:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _value(text: str, value: Cell) -> Cell:
    """A percentage counts as people say it, and "6th" or "1903-04" by the figure that it opens with."""
    if isinstance(value, float) and "€" in text and _is_amount(text) and text.strip("-−€ ")[-4:-3] == ".":
        return amounts.value(text)
    if isinstance(value, float):
        return round(value * 100, 10) if "%" in text else value
    is_date = any(text.count(mark) == 2 for mark in "/.-")  # of which the reader could not tell the order
    opening = None if value or is_date else FIGURE.match(text)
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
