"""JSON Lines: one section a record, with its `title`, its `text` and then its other fields."""

from collections.abc import Iterator
from typing import Any

from edge_rag.index.records import Locator
from edge_rag.readers import json_text, limits
from edge_rag.readers.decoding import open_text
from edge_rag.readers.source import Section, Source, check_text


def read(source: Source) -> Iterator[Section]:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        if not json_text.values(next(filter(str.strip, text), "")) and source.size <= limits.PIECE_BYTES:
            text.seek(0)
            if spread_over_lines := json_text.values(text.read()):
                yield from _records(spread_over_lines, 0)
                return
        text.seek(0)
        count = 0
        for number, line in enumerate(text, 1):
            if (values := json_text.values(line)) is None:
                yield Section(line.strip(), Locator(part=f"line {number}"))
            else:
                yield from _records(values, count)
                count += len(values)


def _records(values: list[Any], before: int) -> Iterator[Section]:
    for number, value in enumerate(values, before + 1):
        for record in value if isinstance(value, list) and value and isinstance(value[0], dict) else [value]:
            fields = record if isinstance(record, dict) else {"": record}
            key = _take(fields, "_id") or _take(fields, "id")
            title, body = _take(fields, "title"), _take(fields, "text")
            text = "\n".join(filter(None, [title, body, *json_text.flatten(fields)]))
            yield Section(text, Locator(id=key) if key else Locator(part=f"record {number}"), title)


def _take(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, dict) and list(value) == ["$oid"]:  # As MongoDB exports its ids.
        value = value["$oid"]
    if not isinstance(value, str):
        return ""
    del fields[name]
    return value
