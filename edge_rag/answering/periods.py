"""The months that a question speaks of: "in March", "from November to February 2024", "since April", "last year"."""

import datetime
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from edge_rag.answering.words import is_year, months

_RANGE = {"to", "through", "until", "till", "between", "bis", "zwischen", "à", "entre", "hasta", "-", "–"}
_VAGUE = {"week", "weeks", "quarter", "half", "past", "spring", "summer", "autumn", "winter", "fiscal", "financial"}


@dataclass(frozen=True)
class Period:
    holds: Callable[[int, int], bool]  # a year and a month, which is 0 if a document has none
    is_one_month: bool = False
    is_exact: bool = True  # False if the question has days, or words for a time that are not understood


@dataclass
class _Point:
    """Without months it is a whole year."""

    word: int
    first: int = 1
    last: int = 12
    year: int | None = None


def named_in(question: str, today: datetime.date | None = None) -> Period | None:
    """One day, such as "18 April", is no period."""
    cased = [word.strip(",.?!") for word in question.replace("–", " – ").replace("-", " - ").split()]
    words = [word.lower() for word in cased]
    today = today or datetime.date.today()
    points = [*_points(cased, today)]
    has_days = any(_is_day(word) for point in points for word in words[max(point.word - 1, 0) : point.word + 2])
    is_vague = not _VAGUE.isdisjoint(words) or ("last" in words and "months" in words)
    if not points or (has_days and not points[1:]):
        return Period(lambda year, month: True, is_exact=False) if is_vague and not points else None
    first, last, is_exact = points[0], points[-1], not (has_days or is_vague)
    leading = set(words[max(first.word - 2, 0) : first.word])

    def is_among(year: int, month: int) -> bool:
        whole = ((one, one.last - one.first == 11) for one in points)
        return any(one.year in (None, year) and (is_all or one.first <= month <= one.last) for one, is_all in whole)

    if len(points) == 2 and not _RANGE.isdisjoint(words[max(first.word - 1, 0) : last.word]):
        return Period(_between(first, last), is_exact=is_exact)
    for point, later in zip(points[-2::-1], points[::-1], strict=False):
        point.year = point.year or later.year
    if leading & {"excluding", "except", "without", "besides"}:
        return Period(lambda year, month: not is_among(year, month), is_exact=is_exact)
    if relation := leading & {"before", "until", "since", "after"}:
        edge = first.year or today.year, first.last if relation & {"until", "after"} else first.first
        is_exact = is_exact and bool(first.year)
        if relation & {"before", "until"}:
            return Period(lambda *at: at < edge or ("until" in relation and at == edge), is_exact=is_exact)
        return Period(lambda *at: at > edge or ("since" in relation and at == edge), is_exact=is_exact)
    return Period(is_among, len(points) == 1 and first.first == first.last, is_exact)


def _points(words: list[str], today: datetime.date) -> Iterator[_Point]:
    """A year belongs to the month just before it."""
    point = None
    for at, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        ago = {"this": 0, "last": 1}.get(before.lower())
        if len(word) == 4 and word.isdecimal() and is_year(float(word)):
            if point and point.year is None and at - point.word <= 2:
                point.year = int(word)
                continue
            point = _Point(at, year=int(word))
        elif named := months("in " * bool(at) + word):
            point = _Point(at, named[0], named[0])
        elif word.upper() in ("Q1", "Q2", "Q3", "Q4"):
            point = _Point(at, 3 * int(word[1]) - 2, 3 * int(word[1]))
        elif ago is not None and word == "year":
            point = _Point(at - 1, year=today.year - ago)
        elif ago is not None and word == "month":
            year, month = divmod(12 * today.year + today.month - 1 - ago, 12)
            point = _Point(at - 1, month + 1, month + 1, year)
        else:
            continue
        yield point


def _between(first: _Point, last: _Point) -> Callable[[int, int], bool]:
    wraps = first.first > last.last
    if not (first.year or last.year):
        return lambda year, month: bool(month) and (month - first.first) % 12 <= (last.last - first.first) % 12
    start = first.year or (last.year or 0) - wraps
    return lambda year, month: (start, first.first) <= (year, month or 1) <= (last.year or start + wraps, last.last)


def _is_day(word: str) -> bool:
    return len(digits := word.rstrip("stndrh")) <= 2 and digits.isdecimal()
