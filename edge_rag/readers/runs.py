"""Runs of styled text in, a paragraph's text out. Every format with styles passes through here."""

import re
from itertools import groupby
from typing import NamedTuple

from edge_rag.readers import inline, symbols

# Noncharacters, which Unicode sets aside for a program's own use. They mark raised and lowered runs.
_RAISED, _LOWERED, _END = "\ufdd0", "\ufdd1", "\ufdd2"
_FRACTION = re.compile(rf"(\d?){_RAISED}(\d+){_END}[/⁄]{_LOWERED}(\d+){_END}")
# 10 to the sixth, and "2019." with a footnote's number. "4th" and "m2" are clear as they are.
_POWER = re.compile(rf"(?:(?<=\d)|(?<=\d[.,])){_RAISED}(?=[-+−–\d]|[knx]{_END})")
_BASE = re.compile(rf"(?<=\d){_LOWERED}(?=\d)")
_BEFORE_A_FIGURE = re.compile(rf"(?<=\d){_END}(?=\d)")
_MARK = re.compile(f"[{_RAISED}{_LOWERED}{_END}]")


class Look(NamedTuple):
    """What a run's style does to its meaning. `shift` is 1 for a superscript, and -1 for a subscript."""

    font: str = ""
    hidden: bool = False
    struck: bool = False
    bold: bool = False
    shift: int = 0
    link: str = ""


PLAIN = Look()


class Runs:
    """A paragraph's runs, as they are met. Programs split them anywhere, so they are worded only at the end."""

    def __init__(self) -> None:
        self._runs: list[tuple[str, Look]] = []
        self.has_light_type = False

    def add(self, text: str, look: Look = PLAIN) -> None:
        if text and not look.hidden:
            self._runs.append((symbols.shown(text, look.font), look))
            self.has_light_type |= not look.bold and not text.isspace()

    def add_worded(self, text: str, look: Look) -> None:
        """Adds what is not set in the run's font, such as an equation or a box."""
        self.add(text, look._replace(font="", shift=0))

    def take(self) -> str:
        """The text so far, which is then forgotten."""
        runs, self._runs, self.has_light_type = self._runs, [], False
        pieces: list[str] = []
        for is_struck, alike in groupby(runs, lambda run: run[1].struck):
            links = groupby(alike, lambda run: run[1].link)
            text = "".join(inline.linked(_shifted(list(linked)), link) for link, linked in links)
            if is_struck and text.strip():
                before, text = pieces.pop().rstrip(" \xa0") if pieces else "", inline.struck(_resolved(text))
                pieces += [before, text]
            else:
                pieces.append(text.lstrip(" \xa0") if pieces and pieces[-1].endswith(" ") else text)
        return _resolved("".join(pieces))


def _shifted(runs: list[tuple[str, Look]]) -> str:
    texts = ((shift, "".join(text for text, _ in alike)) for shift, alike in groupby(runs, lambda run: run[1].shift))
    return "".join(f"{_RAISED if shift > 0 else _LOWERED}{text}{_END}" if shift else text for shift, text in texts)


def _resolved(text: str) -> str:
    """Keeps a raised or lowered figure apart from the number beside it, since together they are another number."""
    if _END not in text:
        return text
    text = _FRACTION.sub(lambda match: f"{match[1]} {match[2]}/{match[3]}".lstrip(), text)
    return _MARK.sub("", _BEFORE_A_FIGURE.sub(" ", _BASE.sub("_", _POWER.sub("^", text))))
