"""Mailboxes, one message at a time."""

import io
import re
from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers.document import Block, Part
from edge_rag.readers.formats import eml
from edge_rag.readers.source import Source, check_piece

# Not every program escapes a paragraph that begins with "From ", so a separator must have a time or one word.
_SEPARATOR = re.compile(rb"(?:\xef\xbb\xbf)?From (?:\S*\s*$|\S+ .*\d\d:\d\d.* \d{4})")
_ESCAPED = re.compile(rb">+From ")


def read(source: Source) -> Iterator[Block]:
    for number, message in enumerate(_messages(source), 1):
        try:
            blocks = list(eml.read_message(message, source))
        except MemoryError:
            raise
        except Exception as error:  # The mail parser meets damage with any exception at all.
            source.warn(f"message {number} could not be read: {error}")
            continue
        yield Part(blocks, Locator(part=f"message {number}"))


def _messages(source: Source) -> Iterator[bytes]:
    # Latin-1 keeps every byte, while line ends of any system are found.
    text = io.TextIOWrapper(source.stream, "latin-1")
    try:
        yield from _split(iter(lambda: text.readline(1 << 20).encode("latin-1"), b""))
    finally:
        text.detach()


def _split(lines: Iterator[bytes]) -> Iterator[bytes]:
    message = bytearray()
    for line in lines:
        if not _SEPARATOR.match(line, 0, 300):
            message += line[1:] if _ESCAPED.match(line) else line
            check_piece(len(message), "one of its messages")
        elif message:
            yield bytes(message)
            message.clear()
    yield bytes(message)
