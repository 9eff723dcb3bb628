"""JSON, without its punctuation."""

from collections.abc import Iterator

from edge_rag.readers import json_text
from edge_rag.readers.decoding import open_text
from edge_rag.readers.document import Block
from edge_rag.readers.formats import jsonl, txt
from edge_rag.readers.source import Source, check_text


def read(source: Source) -> Iterator[Block]:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        if source.size <= json_text.WHOLE_BYTES:
            values = json_text.values(text.read())
        else:
            values = json_text.values(text.readline(json_text.WHOLE_BYTES) + text.readline(json_text.WHOLE_BYTES))
            if len(values or ()) < 2:
                text.seek(0)
                yield from json_text.blocks(json_text.walk(text))
                return
    if values is None:
        yield from txt.read(source)  # Cut short or mistyped, it is still text.
    elif len(values) > 1:
        yield from jsonl.read(source)
    elif values:
        yield from json_text.of_value(values[0])
