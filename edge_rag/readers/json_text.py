"""JSON values as lines of "key: value"."""

import json
import re
from collections.abc import Iterator
from typing import Any

# Numbers stay as they were written, however long.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_BETWEEN = re.compile(r"[\s,\x00\x1a\x1e\ufeff]*")
# What people add by hand: comments, trailing commas and Markdown fences. Strings and unclosed comments stay.
_LIBERTIES = re.compile(
    r"""/\*.*?\*/|("(?:[^"\\]++|\\.)*+"?|/\*.*)|//[^\n]*|,(?=\s*+(?://[^\n]*+\s*+)?[]}])|^```\w*$""", re.S | re.M
)
_PATH_CHARACTERS = 200


def values(text: str) -> list[Any] | None:
    """The JSON values that follow each other in the text, or None if it holds anything else."""
    if (found := _strict_values(text)) is None:
        found = _strict_values(_LIBERTIES.sub(lambda match: match[1] or "", text))
    return found


def _strict_values(text: str) -> list[Any] | None:
    found, at = [], 0
    try:
        while (between := _BETWEEN.match(text, at)) and between.end() < len(text):
            value, at = _DECODER.raw_decode(text, between.end())
            found.append(value)
    except (ValueError, RecursionError):
        return None
    return found


def flatten(value: Any, path: str = "") -> Iterator[str]:
    """An array of objects gives one paragraph an object."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{path[-_PATH_CHARACTERS:]}.{key}" if path else key)
        return
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        for item in items:
            yield from flatten(item, path)
            if isinstance(item, dict):
                yield ""
    elif text := ", ".join(item if isinstance(item, str) else json.dumps(item) for item in items if item is not None):
        yield f"{path}: {text}" if path else text
