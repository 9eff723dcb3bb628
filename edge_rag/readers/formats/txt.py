"""Plain text and source code."""

from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers.decoding import text_of
from edge_rag.readers.source import Section, Source


def read(source: Source) -> Iterator[Section]:
    yield Section(text_of(source), Locator(line=1))
