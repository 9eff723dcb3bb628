"""JSON Lines: one part a record, with its `title`, its `text` and then its other fields."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from edge_rag.index import dates
from edge_rag.index.records import Locator
from edge_rag.readers import json_text, limits
from edge_rag.readers.decoding import open_text
from edge_rag.readers.document import About, Block, Field, Part, Verbatim
from edge_rag.readers.source import Source, check_piece, check_text


def read(source: Source) -> Iterator[Block]:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        starts = filter(str.strip, iter(lambda: text.readline(json_text.WHOLE_BYTES), ""))
        first, second = next(starts, ""), next(starts, "")
        text.seek(0)
        if not json_text.values(first):
            # The records may be spread over lines.
            if source.size > json_text.WHOLE_BYTES and not json_text.values(second):
                for number, (path, value) in enumerate(json_text.walk(text)):
                    yield from _records([value if not path else {path: value}], number)
                return
            if source.size <= json_text.WHOLE_BYTES and (values := json_text.values(text.read())):
                yield from _records(values, 0)
                return
            text.seek(0)
        count = 0
        for number, line in enumerate(iter(lambda: text.readline(limits.PIECE_BYTES + 1), ""), 1):
            check_piece(len(line), "one of its records")
            if (values := json_text.values(line)) is None:
                yield Verbatim(line.strip(), Locator(part=f"line {number}"))
            else:
                yield from _records(values, count)
                count += len(values)


def _records(values: list[Any], before: int) -> Iterator[Block]:
    for number, value in enumerate(values, before + 1):
        if isinstance(value, Verbatim):
            yield value
            continue
        for record in value if isinstance(value, list) and value and isinstance(value[0], dict) else [value]:
            fields = record if isinstance(record, dict) else {"": record}
            key = _take(fields, "_id") or _take(fields, "id")
            title, body = _take(fields, "title"), _take(fields, "text")
            about = About(title, dates.parse(str(fields.get("date"))[:10]))
            blocks = chain[Block]([about, Field("", title), Field("", body)], json_text.of_value(fields))
            yield Part(blocks, Locator(id=key) if key else Locator(part=f"record {number}"))


def _take(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, dict) and list(value) == ["$oid"]:  # As MongoDB exports its ids.
        value = value["$oid"]
    if not isinstance(value, str):
        return ""
    del fields[name]
    return value
