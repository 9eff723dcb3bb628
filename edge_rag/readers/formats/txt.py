"""Plain text and source code."""

from collections.abc import Iterator
from typing import TextIO

from edge_rag.index.records import Locator
from edge_rag.readers.decoding import open_text
from edge_rag.readers.document import Block, Verbatim
from edge_rag.readers.source import Source, check_text

_PIECE_CHARACTERS = 1 << 16


def read(source: Source) -> Iterator[Block]:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        line = 1
        for piece in pieces(text):
            yield Verbatim(piece, Locator(line=line))
            line += piece.count("\n")


def pieces(text: TextIO) -> Iterator[str]:
    """Each ends with a line, unless that line is very long."""
    while piece := text.read(_PIECE_CHARACTERS):
        yield piece if piece.endswith("\n") else piece + text.readline(_PIECE_CHARACTERS)
