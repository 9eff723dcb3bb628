"""A raised figure after a number is written as in 10^6, since run together they would be another number.

Readers mark raised runs as they meet them. The marks are resolved once the text around them is known.
"""

import re

# Noncharacters, which Unicode sets aside for a program's own use.
_START, _END = "\ufdd0", "\ufdd1"
_FIGURE = re.compile(r"[-+−–\d]")
_AFTER_A_DIGIT = re.compile(rf"(?<=\d){_START}")


def marked(run: str) -> str:
    return f"{_START}{run}{_END}" if _FIGURE.match(run) else run


def resolved(text: str) -> str:
    if _START not in text and _END not in text:
        return text
    return _AFTER_A_DIGIT.sub("^", text.replace(_END + _START, "")).replace(_START, "").replace(_END, "")
