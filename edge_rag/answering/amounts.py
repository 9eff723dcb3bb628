"""Amounts as documents write them, with their signs and units; and a computed one in the same way."""

from collections.abc import Iterable

from edge_rag.answering.words import FIGURE, Span, value_of

CURRENCIES = frozenset("$€£¥₹")
_MINUS = frozenset("-−")


def in_full(text: str, start: int, end: int) -> Span:
    """The figure at a span, with thousands set off by spaces, its currency or its code, and what makes it negative."""
    start = next(at for at in range(start, end) if text[at].isdigit())
    while text[start - 1 : start] == " " and _leading_digits(text[start : start + 4]) == 3:
        group = "".join(text[max(start - 5, 0) : start - 1].split()[-1:])
        if not (group.isdecimal() and len(group) <= 3 and text[start - 2].isdecimal()):
            break
        start -= len(group) + 1
    for marks in (_MINUS, CURRENCIES, _MINUS):
        start -= text[start - 1 : start] in marks and not text[max(start - 2, 0) : start - 1].isalnum()
    for word in (each.rstrip(".,;)") for each in text[end : end + 12].partition("\n")[0].split()[:2]):
        is_code = len(word) == 3 and word.isupper() and word.isalpha() and word != "VAT"
        if not (is_code or word in (*CURRENCIES, "CR")):
            break
        end = text.index(word, end) + len(word)
    if (text[start - 1 : start], text[end : end + 1]) == ("(", ")"):
        return start - 1, end + 1
    return start, end + (text[end : end + 1] == "-" and not text[end + 1 : end + 2].isalnum())


def _leading_digits(text: str) -> int:
    return len(text) - len(text.lstrip("0123456789"))


def value(text: str) -> float:
    """Of what `in_full` found. Euros have no three decimals, so "1.200 €" is twelve hundred."""
    figure = FIGURE.findall(text.replace(" ", "\xa0"))[0]
    is_grouped = figure[-4:-3] == "." and figure[0] != "0" and "," not in figure and "€" in text
    is_negative = text[0] == "(" or text.endswith("CR") or not _MINUS.isdisjoint(text)
    return value_of(figure.replace(".", "") if is_grouped else figure) * (-1 if is_negative else 1)


def unit_of(text: str) -> tuple[str, str]:
    """What stands before and after its figure, less any sign: "£" and "" for "-£1,200"."""
    figure = FIGURE.search(text.replace(" ", "\xa0"))
    before, after = (text[: figure.start()], text[figure.end() :]) if figure else ("", "")
    return before.lstrip("-+−–( ").rstrip("-−("), after.removesuffix("CR").rstrip(")- ")


def units_of(texts: Iterable[str]) -> set[tuple[str, str]]:
    """A figure with no unit is taken to have that of the others."""
    return {unit for text in texts if any(unit := unit_of(text))}


def written(value: float, like: Iterable[str] = ()) -> str:
    """To two decimals, or three digits if that is more; and with the unit that the figures in `like` share."""
    like = list(like)
    units = units_of(like)
    before, after = units.pop() if len(units) == 1 else ("", "")
    digits = f"{abs(value):,.2f}" if abs(value) >= 1 or round(value, 2) == value else f"{abs(value):.3g}"
    has_cents = any(text[-3:-2] == "." for text in like)
    if "." in digits and "e" not in digits and not has_cents:
        digits = digits.rstrip("0").rstrip(".")
    return f"{'-' * (value < 0)}{before}{digits}{after}"
