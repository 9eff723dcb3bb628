"""A number as a spreadsheet shows it, given its format code (ECMA-376 part 1, 18.8.31).

Dates and times are the exception. Their codes follow the reader's locale, so they are written as in ISO 8601.
"""

import datetime
import math
import operator
import re
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from edge_rag.readers.document import Cell, Value

# The formats that files name by number alone. Those of currencies (5-8, 42, 44) leave the symbol to the locale.
BUILT_IN = {
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    **dict.fromkeys((5, 6, 37, 38, 41, 42), "#,##0;(#,##0)"),
    **dict.fromkeys((7, 8, 39, 40, 43, 44), "#,##0.00;(#,##0.00)"),
    **dict.fromkeys((14, 15, 16, *range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd"),
    **dict.fromkeys((18, 19, 20, 21, 32, 33, 34, 35), "h:mm:ss"),
    17: "mmm-yy",
    22: "yyyy-mm-dd h:mm",
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
}
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905

_TOKEN = re.compile(r'"[^"]*"?|\\.|[_*].|\[[^]]*]|general|[eE][+-]|.', re.I | re.S)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)]")
_TESTS = {"<": operator.lt, ">": operator.gt, "=": operator.eq, "<=": operator.le, ">=": operator.ge, "<>": operator.ne}
_ELAPSED = re.compile(r"\[(h+|m+|s+)]", re.I)
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=700, rounding=ROUND_HALF_UP)


class _Section(NamedTuple):
    """One of a code's parts between semicolons. `clock` holds its letters for dates and times, "[" if elapsed, and
    a "0" for each decimal of a second."""

    tokens: tuple[str, ...]
    condition: tuple[str, float] | None
    clock: str


def shown(number: float, code: str = "General", from_1904: bool = False) -> Cell:
    """`from_1904` is for the workbooks that count their days from that year."""
    sections = _sections(code)
    if not math.isfinite(number):
        return Cell(str(number))
    section, is_signed = _section_for(number, sections)
    if section.clock:
        with suppress(OverflowError):
            return _moment(number, section.clock, from_1904)
        return Cell(text_of(number), number)
    text = " ".join(_number(abs(number), section.tokens).split())
    if is_signed and number < 0 and any(digit in text for digit in "123456789"):
        text = f"-{text}"
    return Cell(text, number if text else None)


def text_of(value: Value) -> str:
    """A value that has no format."""
    match value:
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


@lru_cache(1024)
def _sections(code: str) -> list[_Section]:
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(code[:255] or "General"):
        parts.append([]) if token == ";" else parts[-1].append(token)
    sections = []
    for tokens in parts[:3]:
        condition = next(((m[1], float(m[2])) for m in map(_CONDITION.fullmatch, tokens) if m), None)
        clock = "".join(token.lower() for token in tokens if token in tuple("ymdhsYMDHS"))
        clock = "" if "general" in map(str.lower, tokens) or (len(clock) < 3 and "#" in tokens) else clock
        clock += "0" * tokens.count("0") if "s" in clock else ""
        sections.append(_Section(tuple(tokens), condition, clock + "[" * any(map(_ELAPSED.fullmatch, tokens))))
    return [section for section in sections if "@" not in section.tokens] or _sections("General")


def _section_for(number: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """Also whether a minus sign is to be added. One that only a colour would show is added too."""
    if any(section.condition for section in sections):
        met = (one for one in sections if not one.condition or _TESTS[one.condition[0]](number, one.condition[1]))
        section = next(met, sections[-1])
    else:
        section = sections[min(1 if number < 0 else 2, len(sections) - 1)] if number <= 0 else sections[0]
        section = sections[0] if number == 0 and len(sections) < 3 else section
    literals = "".join(map(_literal, section.tokens))
    return section, section is sections[0] or literals == "".join(map(_literal, sections[0].tokens))


def _literal(token: str) -> str:
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if token[0] in "[*" or token in (*_DIGITS, ",", "."):
        return ""
    return " " if token[0] == "_" else token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _moment(days: float, clock: str, from_1904: bool) -> Cell:
    if (decimals := clock.count("0")) and "d" not in clock:
        seconds, fraction = divmod(round(abs(days) * 86400 * 10**decimals), 10**decimals)
        text = f"{'-' * (days < 0)}{text_of(datetime.timedelta(seconds=seconds))}.{fraction:0{decimals}}"
        return Cell(text, datetime.timedelta(days))
    span = datetime.timedelta(seconds=round(days * 86400))
    if "[" in clock or ("y" not in clock and "d" not in clock and clock.strip("m")):
        if "[" in clock or not 0 <= days < 1:
            return Cell(text_of(span), span)
        time = (datetime.datetime.min + span).time()
        return Cell(time.isoformat("seconds" if "s" in clock and time.second else "minutes"), time)
    # Spreadsheets count a 29 February 1900, which there never was.
    epoch = datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 30 + (days < 60))
    moment = epoch + min(span, datetime.datetime.max.replace(microsecond=0) - epoch) if days < 2958467 else epoch + span
    if "h" in clock:
        return Cell(text_of(moment), moment)
    if "d" not in clock:
        words = [MONTHS[moment.month - 1]] * ("m" in clock) + [str(moment.year)] * ("y" in clock)
        return Cell(" ".join(words), moment.date())
    return Cell(moment.date().isoformat(), moment.date())


def _number(number: float, tokens: tuple[str, ...]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(text_of(float(number)) if token.lower() == "general" else _literal(token) for token in tokens)
    first, last = places[0] - (tokens[places[0] - 1 : places[0]] == (".",)), places[-1] + 1
    if slash := re.search(r"([#?0]+)/([#?0]+|\d+)", "".join(token if len(token) == 1 else " " for token in tokens)):
        body = _fraction(number, slash[2], has_whole=slash.start() > first)
        return "".join((*map(_literal, tokens[:first]), body, *map(_literal, tokens[slash.end() :])))
    amount = Decimal(f"{number:.15g}").scaleb(2 * tokens.count("%"))
    while tokens[last : last + 1] == (",",):
        amount, last = amount.scaleb(-3), last + 1
    pattern, exponent = tokens[first:last], ""
    if mark := next((index for index, token in enumerate(pattern) if token.upper() in ("E+", "E-")), 0):
        digits = _decimals(pattern[:mark])
        mantissa, _, power = f"{Context(digits + 1, ROUND_HALF_UP).plus(amount):.{digits}E}".partition("E")
        amount, pattern, exponent = Decimal(mantissa), pattern[:mark], f"E{int(power) if amount else 0:+03}"
    return "".join((*map(_literal, tokens[:first]), _digits(amount, pattern), exponent, *map(_literal, tokens[last:])))


def _decimals(pattern: tuple[str, ...]) -> int:
    return sum(token in _DIGITS for token in pattern[pattern.index(".") :]) if "." in pattern else 0


def _digits(amount: Decimal, pattern: tuple[str, ...]) -> str:
    point = pattern.index(".") if "." in pattern else len(pattern)
    whole, _, fraction = f"{amount.quantize(Decimal(1).scaleb(-_decimals(pattern)), context=_EXACT):f}".partition(".")
    fraction = fraction.rstrip("0").ljust(pattern[point:].count("0"), "0")
    whole = whole.lstrip("0").zfill(pattern[:point].count("0") or bool(fraction))
    if "," in pattern[:point]:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    elif any(token not in _DIGITS for token in pattern[:point]):
        # Literals stand among the digits, as in a telephone number.
        digits, pieces = list(whole), []
        for token in reversed(pattern[1:point]):
            pieces.append(_literal(token) if token not in _DIGITS else digits.pop() if digits else "")
        whole = "".join((*digits, *reversed(pieces)))
    return f"{whole}.{fraction}" if fraction else whole


def _fraction(number: float, denominator: str, has_whole: bool) -> str:
    if denominator.isdecimal() and int(denominator):
        below = int(denominator)
        above = round(number * below)
    else:
        above, below = Fraction(number).limit_denominator(10 ** len(denominator) - 1).as_integer_ratio()
    whole, above = divmod(above, below) if has_whole else (0, above)
    return " ".join([str(whole)] * bool(whole or not above) + [f"{above}/{below}"] * bool(above))
