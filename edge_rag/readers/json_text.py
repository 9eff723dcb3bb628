"""JSON values as blocks: a field for each value, named by its path, and a table for a list of like records."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from edge_rag.readers.document import Block, Field, Paragraph, Table, Verbatim
from edge_rag.readers.source import check_piece

# Numbers stay as they were written, however long.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_BETWEEN = re.compile(r"[\s,\x00\x1a\x1e\ufeff]*")
_BETWEEN_MEMBERS = re.compile(r"[\s,:\ufeff]*")
# What people add by hand: comments, trailing commas and Markdown fences. Strings and unclosed comments stay.
_LIBERTIES = re.compile(
    r"""/\*.*?\*/|("(?:[^"\\]++|\\.)*+"?|/\*.*)|//[^\n]*|,(?=\s*+(?://[^\n]*+\s*+)?[]}])|^```\w*$""", re.S | re.M
)
_PATH_CHARACTERS = 200
_CELL_CHARACTERS = 300
# A file up to this size is parsed whole. A larger one is walked, with about this much at hand.
WHOLE_BYTES = 1 << 21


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


def blocks(members: Iterator[tuple[str, Any]]) -> Iterator[Block]:
    """`members` are values with their paths. Flat records that follow each other are a table, while no key is new."""
    waiting = [member] if (member := next(members, None)) else []

    def rows(path: str, keys: list[str]) -> Iterator[list[str]]:
        yield [_joined(path, key) for key in keys]
        while waiting and _fits(waiting[0], path, keys):
            record = waiting.pop(0)[1]
            yield [_scalar(record.get(key)) for key in keys]
            if not waiting and (member := next(members, None)):
                waiting.append(member)

    while waiting:
        if len(waiting) < 2 and (member := next(members, None)):
            waiting.append(member)
        (path, value), *following = waiting
        if (keys := _columns(value)) and following and _fits(following[0], path, keys):
            yield Table(rows(path, keys), header_rows=1)
        else:
            yield from _blocks(value, path)
            del waiting[0]


def of_value(value: Any, path: str = "") -> Iterator[Block]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from of_value(item, _joined(path, key))
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        yield from blocks((path, item) for item in value)
    elif text := ", ".join(filter(None, map(_scalar, value if isinstance(value, list) else [value]))):
        yield Field(path, text)


def _blocks(value: Any, path: str) -> Iterator[Block]:
    """A record in a list is a paragraph, so that it stands apart from the next."""
    if isinstance(value, Verbatim):
        yield value
        return
    lines: list[str] = []
    for block in of_value(value, path):
        if isinstance(block, Field) and isinstance(value, dict):
            lines.append(f"{block.label}: {block.value}")
        else:
            yield from (Paragraph("\n".join(lines)), block)
            lines.clear()
    yield Paragraph("\n".join(lines))


def _fits(member: tuple[str, Any], path: str, keys: list[str]) -> bool:
    return member[0] == path and bool(own := _columns(member[1])) and set(own) <= set(keys)


def _columns(record: Any) -> list[str]:
    is_flat = isinstance(record, dict) and all(
        len(value) < _CELL_CHARACTERS if isinstance(value, str) else not isinstance(value, dict | list)
        for value in record.values()
    )
    return list(record) if is_flat and len(record) > 1 else []


def _scalar(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _joined(path: str, key: str) -> str:
    return f"{path[-_PATH_CHARACTERS:]}.{key}" if path else key


def walk(text: TextIO) -> Iterator[tuple[str, Any]]:
    """The members of a large file with their paths: each value that is small enough, and else the members of that.

    From where it stops being JSON, they are pieces of its text.
    """
    held, at, is_all = "", 0, False
    within: list[tuple[str, bool]] = []  # the path of each open container, and whether it is an object
    key: str | None = None
    while True:
        if not is_all and len(held) - at < WHOLE_BYTES // 2:
            more = text.read(WHOLE_BYTES // 2)
            held, at, is_all = held[at:] + more, 0, not more
            continue
        if (between := _BETWEEN_MEMBERS.match(held, at)) and between.end() > at:
            at = between.end()
            continue
        if at == len(held):
            return
        if held[at] in "]}" and within:
            within.pop()
            at += 1
            continue
        outer, is_object = within[-1] if within else ("", False)
        path = outer if key is None else _joined(outer, key)
        try:
            value, at = _DECODER.raw_decode(held, at)
        except (ValueError, RecursionError):
            if held[at] in "[{" and len(within) < _PATH_CHARACTERS:
                within.append((path, held[at] == "{"))
                at, key = at + 1, None
            elif held[at] == '"' and not is_all:
                check_piece(len(held), "one of its strings")
                more = text.read(len(held))
                held, is_all = held + more, not more
            else:
                yield "", Verbatim(held[at:])
                yield from (
                    ("", Verbatim(piece + text.readline(1000))) for piece in iter(lambda: text.read(1 << 16), "")
                )
                return
        else:
            if is_object and key is None:
                key = _scalar(value)
            else:
                yield path, value
                key = None
