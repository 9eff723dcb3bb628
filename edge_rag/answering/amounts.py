"""Writes a computed figure as its documents write theirs."""

from collections.abc import Iterable

from edge_rag.answering.words import FIGURE


def unit_of(text: str) -> tuple[str, str]:
    """What stands before and after its figure, less any sign: "£" and "" for "-£1,200"."""
    figure = FIGURE.search(text)
    before, after = (text[: figure.start()], text[figure.end() :]) if figure else ("", "")
    return before.lstrip("-+−–( ").rstrip("-−("), after.rstrip(")- ")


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
