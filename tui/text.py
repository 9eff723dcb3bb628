"""Text from outside the app, made fit to draw. Textual reads a string as markup and lets escape sequences through."""

import os
import time
from pathlib import Path

from textual.content import Content

# One character stands for one, so that offsets into an answer or a passage still hold.
_STAND_INS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"},  # Unicode's pictures of control codes
    **dict.fromkeys(range(0x7F, 0xA0), 0xFFFD),
    **dict.fromkeys((*range(0x202A, 0x202F), *range(0x2066, 0x206A)), 0xFFFD),  # the marks that reorder a line
    **dict.fromkeys(range(0xD800, 0xE000), 0xFFFD),  # lone surrogates, which cannot be encoded
    **dict.fromkeys(map(ord, "\r\f\x85\u2028\u2029"), ord(" ")),
}


def inert(text: str) -> str:
    return text.translate(_STAND_INS)


def plain(text: str, style: str = "") -> Content:
    """Text that is drawn as it is. Whatever a document, a file's name, a model or the user wrote goes through here."""
    return Content.styled(inert(text), style) if style else Content(inert(text))


def one_line(text: str, style: str = "") -> Content:
    return plain(" ".join(inert(text).split()), style)


def wrapped(
    content: Content, width: int, first: Content | str = "", rest: Content | str | None = None
) -> list[Content]:
    """Lines of at most `width` cells. `first` leads the first of them, and `rest` (by default, spaces) the others."""
    first = Content(first) if isinstance(first, str) else first
    rest = " " * first.cell_length if rest is None else rest
    lines = content.expand_tabs(4).wrap(max(width - first.cell_length, 2))
    return [(rest if number else first) + line.rstrip() for number, line in enumerate(lines)]


def short_path(path: str | Path) -> str:
    path, home = os.fspath(path), os.path.expanduser("~")
    return "~" + path[len(home) :] if path.startswith(home + os.sep) else path


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(number: float) -> str:
    return f"{number / 1e9:.1f} GB" if number >= 999.5e6 else f"{number / 1e6:.0f} MB"


def age(moment: float) -> str:
    seconds = time.time() - moment
    for length, unit in ((86_400, "day"), (3600, "hour"), (60, "minute")):
        if length <= seconds < 30 * 86_400:
            return f"{count(int(seconds // length), unit)} ago"
    return "just now" if seconds < 60 else time.strftime("%Y-%m-%d", time.localtime(moment))
