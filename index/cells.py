"""The typed value of a table's cell, from its text.

A library stores a value only where the file's own differs from what `parse` makes of the text, as when a figure is
shown rounded. So `parse` must go on giving the same value for whatever it parses today.
"""

import datetime
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from edge_rag.index import dates
from edge_rag.index.records import Document, Section, TableRow, Value

_SIGN, _CURRENCY = "[-+−–]", "[$€£¥₹₩₽₺₪฿₫¢]"
_AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>{_SIGN})? ?(?:[A-Z]{{0,2}}{_CURRENCY} ?|[A-Z]{{3}} )?(?P<inner_open>\()? ?"
    rf"(?P<inner_sign>{_SIGN})?(?P<digits>\.?[0-9](?:[0-9.,'’ ]{{0,28}}[0-9])?)(?P<power>[eE][-+]?[0-9]{{1,2}})?"
    rf"(?P<last_sign>-)? ?\)?(?P<unit> ?%| ?{_CURRENCY}| ?°[CF]?| [^\W\d][^\s\d]{{0,3}})? ?\)?"
)
_WITH_POINT = re.compile(r"(?:(?:0|[1-9]\d*)?|[1-9]\d{0,2}(?:[,'’ ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d+)?")
_WITH_COMMA = re.compile(r"(?:0|[1-9]\d*|[1-9]\d{0,2}(?:[.'’ ]\d{3})+)(?:,\d+)?")
_CLOCK = re.compile(r"(-?)(\d{1,6}):([0-5]\d)(?::([0-5]\d))?")
_ISO_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.+Z-]*")
_TRUTHS = {"true": True, "false": False, "[x]": True, "[ ]": False}
_NOT_UNITS = {"k", "mn", "bn", "tn", "mio", "mrd", "mil", "lakh", "am", "pm", "bc", "bce"}
# Full-width, Arabic and Indian digits, and their signs.
_PLAIN_DIGITS = {zero + digit: str(digit) for zero in (0xFF10, 0x660, 0x6F0, 0x966) for digit in range(10)}
_PLAIN_DIGITS |= dict(zip(map(ord, "．，－％￥٫٬"), ".,-%¥.,", strict=True))
_TOTAL = re.compile(r"\W*(?:grand |sub-?)?(?:tota+l|sum|gesamt|zwischensumme|итого|合计|合計|总计)", re.I)
_LONGEST = 40
# A longer run of digits is a card's or an account's number.
_MOST_DIGITS = 15


def parse(text: str, decimal_comma: bool = False, day_first: bool | None = None) -> Value | None:
    """None for words and codes. A percentage is a fraction, and a time of day is the time since midnight.

    `decimal_comma` decides "1,250" and "1.250". `day_first` decides "03/04/2024", which has no value without it.
    """
    if len(text) > _LONGEST:
        return None
    text = text if text.isascii() else text.translate(_PLAIN_DIGITS)
    if (amount := _AMOUNT.fullmatch(text)) and _is_unit((amount["unit"] or "").strip()):  # noqa: SIM102
        if (number := _number(amount, decimal_comma)) is not None:
            return number
    if clock := _CLOCK.fullmatch(text):
        span = datetime.timedelta(hours=int(clock[2]), minutes=int(clock[3]), seconds=int(clock[4] or 0))
        return -span if clock[1] else span
    if _ISO_MOMENT.fullmatch(text):
        with suppress(ValueError):
            return datetime.datetime.fromisoformat(text)
    return dates.parse(text, day_first) or _TRUTHS.get(text.lower())


def _is_unit(word: str) -> bool:
    return word.lower().rstrip(".") not in _NOT_UNITS and not dates.month_of(word)


def _number(amount: re.Match[str], decimal_comma: bool) -> int | float | None:
    digits = amount["digits"]
    with_point, with_comma = _WITH_POINT.fullmatch(digits), _WITH_COMMA.fullmatch(digits)
    if not (with_point or with_comma) or (digits.isdigit() and len(digits) > _MOST_DIGITS):
        return None
    point = "," if with_comma and (decimal_comma or not with_point) else "."
    plain = "".join("." if one == point else one for one in digits if one == point or one.isdigit())
    sign = amount["sign"] or amount["inner_sign"] or amount["last_sign"] or "+"
    if sign != "+" or amount["open"] or amount["inner_open"]:
        plain = f"-{plain}"
    power = int((amount["power"] or "e0")[1:]) - 2 * ("%" in (amount["unit"] or ""))
    return float(f"{plain}e{power}") if power or "." in plain else int(plain)


def rows_of(document: Document) -> Iterator[TableRow]:
    """The cells that leave no doubt show how each table writes its decimals, and each column its dates."""
    commas: Counter[int] = Counter()
    orders: defaultdict[tuple[int, int], set[bool]] = defaultdict(set)
    for row in document.rows:
        for column, span in enumerate(row.cell_spans()):
            text = document.text[span] if span.stop - span.start <= _LONGEST else ""
            if amount := _AMOUNT.fullmatch(text):
                digits = amount["digits"]
                commas[row.table.number] += bool(_WITH_COMMA.fullmatch(digits)) - bool(_WITH_POINT.fullmatch(digits))
            if (order := dates.is_day_first(text)) is not None:
                orders[row.table.number, column].add(order)
    day_first = {place: found.pop() for place, found in orders.items() if len(found) == 1}

    sections, sums = iter(document.sections), defaultdict[int, _Sums](_Sums)
    section, counted, lines = Section(0, 0), 0, 0
    for row in document.rows:
        while section.end <= row.start:
            section = next(sections, Section(row.start, len(document.text)))
            counted, lines = section.start, 0
        lines += _line_breaks(document, range(counted, row.start))
        counted, number = row.start, row.table.number
        texts = tuple(document.text[span] for span in row.cell_spans())
        values = [parse(text, commas[number] > 0, day_first.get((number, at))) for at, text in enumerate(texts)]
        for column, value in row.values:
            values[column] = parse(value) if isinstance(value, str) else value
        blanks = len(row.table.columns) - len(texts)
        yield TableRow(
            row.table,
            texts + ("",) * blanks,
            (*values, *[None] * blanks),
            row.repeated,
            sums[number].is_total(texts, values, row.repeated),
            row.start,
            row.end,
            section.locator.narrowed(lines, lines),
        )


class _Sums:
    """Each column's sum, over a table's rows so far and over those since its last total."""

    def __init__(self) -> None:
        self._all: defaultdict[int, float] = defaultdict(float)
        self._latest: defaultdict[int, float] = defaultdict(float)

    def is_total(self, texts: Sequence[str], values: Sequence[Value | None], repeated: Sequence[int]) -> bool:
        """Whether the next row is called a total, or has no label, and adds up the rows above. If not, it is added."""
        numbers = {
            at: value for at, value in enumerate(values) if isinstance(value, int | float) and at not in repeated
        }
        is_called = any(_TOTAL.match(text) for text in texts)
        for sums in (self._latest, self._all) if is_called or not texts[0] else ():
            agree = [at in sums and math.isclose(sums[at], value, rel_tol=1e-3) for at, value in numbers.items()]
            if any(agree) and (is_called or (all(agree) and len(numbers) == sum(map(bool, texts)))):
                self._latest.clear()
                return True
        for at, value in numbers.items():
            self._all[at] += value
            self._latest[at] += value
        return False


def _line_breaks(document: Document, span: range) -> int:
    return sum(document.text[start : min(start + (1 << 16), span.stop)].count("\n") for start in span[:: 1 << 16])
