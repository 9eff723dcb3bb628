"""The numbers of Word's lists and clauses, which the file does not store but people ask about."""

import re
import string

from edge_rag.readers.package import Element, attribute, name_of

_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


class Numbering:
    def __init__(self, definitions: list[Element]) -> None:
        self._schemes = {attribute(item, "abstractNumId"): item for item in definitions if name_of(item) != "num"}
        self._lists = {attribute(item, "numId"): item for item in definitions if name_of(item) == "num"}
        self._counts: dict[str, dict[int, int]] = {}
        self._begun: set[tuple[str, int]] = set()

    def next_label(self, formats: list[Element]) -> str:
        """Counts a paragraph, given with its styles, and returns what Word prints before it."""
        list_id = _first(formats, "numId")
        if list_id not in self._lists:
            return ""
        scheme_id = _value(self._lists[list_id], "abstractNumId")
        overrides = list(self._lists[list_id].iterfind("{*}lvlOverride"))
        holders = [self._schemes[scheme_id], *overrides] if scheme_id in self._schemes else overrides
        levels = {_depth(level): level for holder in holders for level in holder.iterfind("{*}lvl")}
        depth = _integer(_first(formats, "ilvl"), 0)
        if depth not in levels:
            return ""

        # Lists of one scheme count on from each other, unless one restarts at its first item.
        counts = self._counts.get(scheme_id, {})
        count = counts[depth] + 1 if depth in counts else _start(levels[depth])
        if (list_id, depth) not in self._begun:
            self._begun.add((list_id, depth))
            restart = next((_value(item, "startOverride") for item in overrides if _depth(item) == depth), "")
            count = _integer(restart, count)
        counts = self._counts[scheme_id] = {above: n for above, n in counts.items() if above < depth} | {depth: count}
        if _value(levels[depth], "numFmt") == "bullet":
            return "- "

        def number(placeholder: re.Match[str]) -> str:
            at = int(placeholder[1]) - 1
            if at not in levels:
                return ""
            style = "decimal" if levels[depth].find("{*}isLgl") is not None else _value(levels[at], "numFmt")
            return _spell(counts.setdefault(at, _start(levels[at])), style)

        label = re.sub(r"%([1-9])", number, _value(levels[depth], "lvlText")).strip()
        return f"{label} " if label else ""


def _spell(number: int, style: str) -> str:
    text = "" if style == "none" else str(number)
    if style.endswith("Letter") and 0 < number < 4000:
        text = string.ascii_lowercase[(number - 1) % 26] * ((number + 25) // 26)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    elif style == "decimalZero":
        text = text.zfill(2)
    return text.upper() if style.startswith("upper") else text


def _first(formats: list[Element], name: str) -> str:
    return next(filter(None, (_value(holder, f"pPr/{{*}}numPr/{{*}}{name}") for holder in formats)), "")


def _value(parent: Element, path: str) -> str:
    return attribute(parent.find("{*}" + path), "val")


def _integer(text: str, default: int) -> int:
    return int(text) if text.isdecimal() else default


def _depth(level: Element) -> int:
    return _integer(attribute(level, "ilvl"), 0)


def _start(level: Element) -> int:
    return _integer(_value(level, "start"), 1)
