"""JSON, without its punctuation."""

from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers import json_text, limits
from edge_rag.readers.decoding import text_of
from edge_rag.readers.formats import jsonl
from edge_rag.readers.source import Section, Source


def read(source: Source) -> Iterator[Section]:
    text = text_of(source)
    values = json_text.values(text) if source.size <= limits.PIECE_BYTES else None
    if values is None:
        # Cut short or mistyped, it is still text.
        yield Section(text, Locator(line=1))
    elif len(values) > 1:
        yield from jsonl.read(source)
    else:
        yield Section("\n".join(json_text.flatten(values)).rstrip())
