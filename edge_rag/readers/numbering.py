"""The numbers of lists and clauses, which files do not store but people ask about. Styles have Word's names."""

import re
import string
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from edge_rag.readers import symbols
from edge_rag.readers.document import Block, Heading, Item, Paragraph

# The styles that HTML and OpenDocument name by their first number.
STYLES = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman", "01": "decimalZero"}
STYLES |= {"а": "russianLower", "А": "russianUpper", "α": "lowerGreek", "一": "chineseCounting", "①": "circled"}

_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
_ALPHABETS = {
    "letter": string.ascii_lowercase,
    "russian": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "greek": "αβγδεζηθικλμνξοπρστυφχψω",
    "circle": "".join(map(chr, range(0x2460, 0x2474))),
}
_CHINESE_DIGITS = ["", *"一二三四五六七八九"]
_PLACEHOLDER = re.compile(r"%(10|[1-9])")


class Level(NamedTuple):
    """`pattern` is as in "%1.%2", or a bullet's character. The first `restarted_by` levels restart this one."""

    pattern: str
    style: str = "decimal"
    start: int = 1
    is_legal: bool = False
    restarted_by: int = 10


class Numbering:
    def __init__(self) -> None:
        self._counts: dict[Hashable, dict[int, int]] = {}

    def label(self, key: Hashable, levels: Mapping[int, Level], depth: int, restart: int | None = None) -> str | None:
        """Counts an item of the list `key`. Returns its number, "" for a bullet, or None if it has neither."""
        if depth not in levels:
            return None
        own, counts = levels[depth], self._counts.setdefault(key, {})
        counts[depth] = restart if restart is not None else counts[depth] + 1 if depth in counts else own.start
        for below in [at for at in counts if at > depth and (at not in levels or depth < levels[at].restarted_by)]:
            del counts[below]
        if own.style == "bullet":
            return own.pattern

        def number(placeholder: re.Match[str]) -> str:
            if (at := int(placeholder[1]) - 1) not in levels:
                return ""
            count = counts.setdefault(at, levels[at].start) if at <= depth else levels[at].start
            return spelled(count, "decimal" if own.is_legal else levels[at].style)

        return _PLACEHOLDER.sub(number, own.pattern[:200]).strip() or None


def bullet(character: str, font: str = "") -> Level:
    """A bullet is kept only if it says yes or no, as in a checklist."""
    seen = symbols.shown(character, font).strip()
    return Level(seen if seen in ("☐", "☑", "☒", "✓", "✔", "✗", "✘") else "", "bullet")


def labelled(text: str, label: str | None, depth: int = 0, heading_level: int = 0) -> Block:
    """A paragraph, as what its number and style make it."""
    if heading_level and text.strip():
        return Heading(f"{label or ''} {text.strip()}".lstrip(), heading_level)
    return Paragraph(text.strip()) if label is None else Item(text.strip(), label, depth)


def spelled(number: int, style: str) -> str:
    style, text = style.lower(), str(number)
    if style in ("none", "bullet"):
        return ""
    if not 0 < number < 4000:
        return text
    if alphabet := next((letters for name, letters in _ALPHABETS.items() if name in style), None):
        rounds, index = divmod(number - 1, len(alphabet))
        text = text if rounds and "circle" in style else alphabet[index] * (rounds + 1)
    elif "roman" in style:
        text = ""
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    elif "counting" in style and number < 100:
        tens, units = divmod(number, 10)
        text = _CHINESE_DIGITS[tens if tens > 1 else 0] + "十" * bool(tens) + _CHINESE_DIGITS[units]
    elif style == "decimalzero":
        text = text.zfill(2)
    return text.upper() if "upper" in style else text
