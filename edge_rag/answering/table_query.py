"""Answers from a whole table: the model writes a query that a grammar holds to its columns, and SQLite computes it."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from heapq import nlargest
from itertools import dropwhile, islice, takewhile

from edge_rag.answering import amounts, intent
from edge_rag.answering.request import Request
from edge_rag.answering.results import Computed, Line
from edge_rag.answering.table import Cell, Table
from edge_rag.answering.words import names, stems
from edge_rag.library import Library
from edge_rag.results import Hit, Row
from edge_rag.runtime import Message

_QUERY_TOKENS = 120
_SHOWN_CHARACTERS = 40  # of a cell or a column's name
_MOST_LISTED, _MOST_QUOTED = 50, 5
_LEAST_ROWS_OF_A_LIST = 15
_OVER_ALL_ROWS = {"count", "highest", "lowest"}
_FROM = " FROM t"
_SYSTEM = """You write one SQLite query on the table t that answers the question. id is a row's place in the table.

Examples for t(id, day, shop, item, price):
What did I spend at Lidl? SELECT SUM(price) FROM t WHERE shop = 'Lidl';
How many items cost over 20? SELECT COUNT(*) FROM t WHERE price > 20;
Which item was the cheapest? SELECT item FROM t ORDER BY price ASC LIMIT 1;
Which shop appears most often? SELECT shop FROM t GROUP BY shop ORDER BY COUNT(*) DESC LIMIT 1;
What is the last item? SELECT item FROM t ORDER BY id DESC LIMIT 1;
What comes after the lamp? SELECT item FROM t WHERE id = (SELECT id FROM t WHERE item = 'lamp') + 1;
How much more was the lamp than the mug? SELECT (SELECT price FROM t WHERE item = 'lamp') - (SELECT price FROM t WHERE item = 'mug');"""  # noqa: E501

# All of it is one terminal, and so one regular expression: no name can be mistaken for a keyword.
_GRAMMAR = r"""
start: QUERY
QUERY: ("SELECT " (CHOSEN | "DISTINCT "? COLUMN (", " COLUMN)? (", " COLUMN)?) " FROM t" WHERE? TAIL | DIFFERENCE) ";"
DIFFERENCE: "SELECT " INNER " - " INNER
INNER: "(SELECT " (CHOSEN | COLUMN) " FROM t" (" WHERE " TEST (" AND " TEST)?)? ORDER? ")"
CHOSEN: TOTAL | "MAX(" NUMERIC ") - MIN(" NUMERIC ")"
TOTAL: "COUNT(*)" | "COUNT(" "DISTINCT "? COLUMN ")" | ("SUM(" | "AVG(") NUMERIC ")" | ("MAX(" | "MIN(") COLUMN ")"
WHERE: " WHERE " OUTER_TEST (JOIN OUTER_TEST)? (JOIN TEST)?
JOIN: " AND " | " OR "
OUTER_TEST: TEST | COLUMN RELATION INNER (" + 1" | " - 1")?
TEST: COLUMN (RELATION VALUE | " NOT"? " LIKE " STRING | " IS " "NOT "? "NULL" | RANGE | AMONG)
RANGE: " BETWEEN " VALUE " AND " VALUE
AMONG: " IN (" (STRING (", " STRING)* | NUMBER (", " NUMBER)*) ")"
RELATION: " = " | " != " | " < " | " <= " | " > " | " >= "
TAIL: (" GROUP BY " COLUMN (" HAVING " TOTAL RELATION NUMBER)? (" ORDER BY " TOTAL DIRECTION)? | ORDER)?
ORDER: " ORDER BY " (COLUMN | NUMERIC " - " NUMERIC) DIRECTION
DIRECTION: (" ASC" | " DESC")? (" LIMIT " /[1-9][0-9]?/ (" OFFSET " /[1-9]/)?)?
VALUE: STRING | NUMBER
STRING: /'([^'\n]|'')*'/
NUMBER: /-?[0-9]+(\.[0-9]+)?/
"""


@dataclass(frozen=True)
class _Result:
    figure: float | None  # if it is one number
    text: str
    rows: list[int]  # the ids of those that went into it
    column: int | None = None  # whose figures were computed with


class Survey:
    """The table that the best passage is part of, and how much of it the model would see in the passages."""

    def __init__(self, library: Library, read: Sequence[Hit], question: str) -> None:
        self._library, self._hit, self._question = library, read[0], question
        self._asked = intent.operations(question).keys() - {"compare"}
        is_sheet = self._hit.row is not None
        is_wanted = is_sheet or (" | " in self._hit.text and self._asked & _OVER_ALL_ROWS)
        self.table = table = Table(_rows_at(library, self._hit) if is_wanted else ())
        spans = [range(hit.start, hit.end) for hit in read if hit.path == self._hit.path]
        self._unread = {row for row, start in enumerate(table.starts) if not any(start in span for span in spans)}
        if not is_sheet:  # the small tables of a report are for reading: their rows are of many kinds
            self.needs_query = bool(self._unread) and len(table.texts) >= _LEAST_ROWS_OF_A_LIST
        elif self._asked == {"total"} and table.has_totals and len(table.texts) < _LEAST_ROWS_OF_A_LIST:
            self.needs_query = False
        elif self._unread:
            self.needs_query = bool(self._asked or self._unread & self._best_rows())
        else:
            is_of_several = 1 < len(self._best_rows()) < len(table.texts)
            self.needs_query = bool(table.texts[1:] and (is_of_several or self._asked - {"list", "newest", "order"}))

    def notices(self) -> list[str]:
        """For an answer from the passages alone."""
        count = len(self.table.texts)
        notice = f"Only {count - len(self._unread):,} of the {count:,} rows in {self._hit.name} were read."
        return [notice] if self.needs_query and self._unread else []

    def compute(self, request: Request) -> Computed | None:
        """None where the query finds nothing."""
        table, hit = self.table, self._hit
        with closing(table):
            query = request.write(_messages(table, hit, self._question), _QUERY_TOKENS, _grammar(table))[:-1]
            try:
                result = _result(table, query) if query else None
            except sqlite3.Error:
                return None
        if not result:
            return None
        used = {table.starts[row - 1]: table.texts[row - 1] for row in result.rows}
        starts = set(islice(used, _MOST_LISTED))
        rows = (row.hit for row in self._library.rows(hit.path) if row.hit.start in starts)
        sources = tuple(islice(rows, len(starts))) or (hit,)
        how = f"Computed from {len(used):,} of the {len(table.texts):,} rows in {hit.name}: {query}"
        shown = sources[: min(len(used), _MOST_QUOTED)]
        quoted = [Line(f"- {_short(', '.join(filter(None, used[row.start])), 2)}", row) for row in shown]
        more = [Line(f"- and {len(used) - len(quoted):,} more")] * (len(used) > len(quoted))
        lines = Line(result.text, sources[0]), Line(how), *(quoted + more if sources[1:] else ())
        doubts = tuple(_doubts(table, result, query))
        return Computed(lines, sources, doubts, not doubts and _uses_all_words(table, hit, self._question, query))

    def _best_rows(self) -> set[int]:
        """Those with most of the question's words."""
        known = stems(" ".join((self._hit.name, *(column.label for column in self.table.columns))))
        words = intent.topic(self._question) - known
        counts = [sum(stem in text for stem in words) for text in (" ".join(row).lower() for row in self.table.texts)]
        most = max(counts, default=0)
        return {row for row, count in enumerate(counts) if count == most}


def _rows_at(library: Library, hit: Hit) -> Iterator[Row]:
    """All the rows of the table that has most of them in this passage."""
    near = dropwhile(lambda row: row.hit.end <= hit.start, library.rows(hit.path))
    tables = [row.table for row in takewhile(lambda row: row.hit.start < hit.end, near)]
    if tables:
        number = max(tables, key=tables.count)
        yield from (row for row in library.rows(hit.path) if row.table == number)


def _grammar(table: Table) -> str:
    every = ["id", *(column.name for column in table.columns)]
    numeric = [column.name for column in table.columns if column.is_numeric] or ["id"]
    choices = (" | ".join(json.dumps(name, ensure_ascii=False) for name in some) for some in (every, numeric))
    return "{}COLUMN: {}\nNUMERIC: {}\n".format(_GRAMMAR, *choices)


def _messages(table: Table, hit: Hit, question: str) -> list[Message]:
    """The first two rows, the last, and the two that best show how the question's words are spelt."""
    asked, last = stems(question) - stems(hit.name), len(table.texts) - 1

    def shared(row: int) -> int:
        text = " ".join(table.texts[row]).lower()
        return sum(stem in text for stem in asked)

    shown = sorted({0, 1, last, *(row for row in nlargest(2, range(last), key=shared) if shared(row))})
    rows = (" | ".join((str(row + 1), *(_short(text) for text in table.texts[row]))) for row in shown)
    names = ", ".join(column.name for column in table.columns)
    about = f"{os.path.splitext(hit.name)[0]}\nt(id, {names}) has {last + 1} rows, such as:"
    return [Message("system", _SYSTEM), Message("user", "\n".join((about, *rows, "", question)))]


def _short(text: str, cells: int = 1) -> str:
    return " ".join(text.split())[: cells * _SHOWN_CHARACTERS]


def _result(table: Table, query: str) -> _Result | None:
    if not query.startswith("SELECT ("):
        return _selected(table, query)
    one, other = (
        _selected(table, f"SELECT {part}") for part in query[len("SELECT (SELECT ") : -1].partition(") - (SELECT ")[::2]
    )
    if not (one and other) or one.figure is None or other.figure is None:
        return None
    text = amounts.written(one.figure - other.figure, (one.text, other.text) if one.column is not None else ())
    return _Result(
        one.figure - other.figure, f"{text} ({one.text} less {other.text})", one.rows + other.rows, one.column
    )


def _selected(table: Table, query: str) -> _Result | None:
    """The query is run with the ids of its rows beside what it selects. Blanks are put last, whatever the order."""
    head, _, tail = query.removeprefix("SELECT ").partition(_FROM)
    places = {column.name: at for at, column in enumerate(table.columns)}
    function, _, argument = head.partition("(")
    is_plain = function in ("MAX", "MIN") and " - " not in head  # SQLite then gives the very row's id
    ids = "group_concat(id)" if " GROUP BY " in tail or (argument and not is_plain) else "id"
    rank = "0"
    if (
        (ordered := tail.rpartition(" ORDER BY "))[1]
        and "'" not in ordered[2]
        and ordered[2].count(")") == ordered[2].count("(")
    ):
        key = ordered[2].partition(" LIMIT")[0].removesuffix(" ASC").removesuffix(" DESC")
        tail = f"{ordered[0]} ORDER BY {key} IS NULL, {ordered[2].removesuffix(' LIMIT 1')}"
        rank = key if ordered[2].endswith(" LIMIT 1") else rank  # all that tie for first place are kept
    found = table.run(f"SELECT {head.removeprefix('DISTINCT ')}, {rank}, {ids}{_FROM}{tail}")
    found = [row for row in found if row[-2] == found[0][-2]]
    groups = [(cells, [*map(int, str(ids).split(","))]) for *cells, _, ids in found if ids and cells[0] is not None]
    if not groups:
        is_none = function == "COUNT" and "'" not in tail  # words that match nothing may only be misspelt
        return _Result(0, "0", []) if is_none else None
    grouped = places.get("".join(tail.partition(" GROUP BY ")[2].split()[:1]))
    names = [argument.partition(")")[0]] if argument else head.removeprefix("DISTINCT ").split(", ")
    column = None if function == "COUNT" else places.get(names[0])

    def worded(cells: Sequence[Cell], rows: Sequence[int]) -> str:
        if argument and not is_plain and isinstance(cells[0], int | float):
            figure = amounts.written(cells[0], [table.texts[row - 1][column] for row in rows if column is not None])
            return figure if grouped is None else f"{table.texts[rows[0] - 1][grouped]}: {figure}"
        texts = (table.texts[rows[0] - 1][places[name]] if name in places else str(rows[0]) for name in names)
        return ", ".join(" ".join(text.split()) for text in texts if text)

    texts = list(dict.fromkeys(worded(*group) for group in groups))
    more = f", and {len(texts) - _MOST_LISTED:,} more" * (len(texts) > _MOST_LISTED)
    figure = value if isinstance(value := groups[0][0][0], int | float) and not texts[1:] else None
    rows = [row for _, some in groups for row in some]
    return _Result(figure, "; ".join(texts[:_MOST_LISTED]) + more, rows, column if argument or figure else None)


def _doubts(table: Table, result: _Result, query: str) -> Iterator[str]:
    for at, each in enumerate(table.columns):
        orders = f"BY {each.name} ", f"MAX({each.name})", f"MIN({each.name})", f" {each.name} <", f" {each.name} >"
        if any(words in f"{query} ".replace("GROUP BY", "") for words in orders) and not table.is_ordered(at):
            yield f"The cells under {each.label} were compared as text, which may not be their order."
    if (column := result.column) is None or not result.rows[1:]:
        return
    label = table.columns[column].label
    if odd := [table.texts[row - 1][column] for row in result.rows if not table.is_exact(row, column)]:
        yield f"{len(odd):,} of the cells under {label} are not plain figures, such as {_short(odd[0])!r}. Check them."
    elif len(amounts.units_of(table.texts[row - 1][column] for row in result.rows)) > 1:
        yield f"The figures under {label} have different units, and were not converted."


def _uses_all_words(table: Table, hit: Hit, question: str, query: str) -> bool:
    """A word of the question that the table holds in some rows, but that the query lacks, is a condition left out."""
    known = stems(" ".join((hit.name, query.replace("_", " "), *(column.label for column in table.columns))))
    unused = intent.topic(question) - known
    if unused & stems(" ".join(names(question))) and " WHERE " not in query:  # a name or a month that no row has
        return False
    rows = (" ".join(texts).lower() for texts in table.texts)
    held = [unused & stems(row) if any(stem in row for stem in unused) else set() for row in rows]
    return set().union(*held) == set.intersection(*held)
