"""What a reader is given, what it yields, and how it declines."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO

from edge_rag.index.records import Locator, RowSpan
from edge_rag.readers import limits
from edge_rag.runtime import format_size

# How old Office files begin, and new ones that are encrypted.
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
ENCRYPTED = "is encrypted; save a copy without its password"


class Unreadable(Exception):
    """A document that cannot be read. The message follows the file's name, and gives the remedy if there is one."""


class Skipped(Exception):
    """A file that is not a document. The message is its kind, such as "binary file"."""


def check_text(size: int) -> None:
    if size > limits.TEXT_BYTES:
        raise Unreadable(f"holds more than the limit of {format_size(limits.TEXT_BYTES)} of text; split it")


def check_piece(size: int, what: str) -> None:
    if size > limits.PIECE_BYTES:
        raise Unreadable(f"{what} is larger than the limit of {format_size(limits.PIECE_BYTES)} for one piece")


@dataclass(frozen=True, slots=True)
class Section:
    """Text from one place. Each line break in it advances the locator's `line` or `row`.

    The spans of its tables' `rows` count from its start. A long section comes in pieces, and each that `continues`
    follows the one before directly.
    """

    text: str
    locator: Locator = field(default_factory=Locator)
    title: str = ""
    date: datetime.date | None = None
    rows: Sequence[RowSpan] = ()
    continues: bool = False


@dataclass
class Reading:
    """What a file shares with everything inside it. `sign_of_life` is called for each block and row."""

    passwords: Sequence[str] = ()
    named: str = ""  # the file's name, if the user gave it outright
    warnings: list[str] = field(default_factory=list)
    unpacked_bytes: int = 0
    sign_of_life: Callable[[], None] = lambda: None


@dataclass
class Source:
    """A file, or a file within one. `charset` is the encoding that its container claims for it."""

    name: str
    stream: IO[bytes]
    size: int
    reading: Reading = field(default_factory=Reading)
    depth: int = 0
    charset: str | None = None

    def head(self, size: int = 1024) -> bytes:
        self.stream.seek(0)
        start = self.stream.read(size)
        self.stream.seek(0)
        return start

    def whole(self) -> bytes:
        check_piece(self.size, "it")
        self.stream.seek(0)
        return self.stream.read()

    def warn(self, message: str) -> None:
        """Report a part that could not be read, while the rest could."""
        self.reading.warnings.append(f"{self.name}: {message}" if self.depth else message)

    def count_unpacked(self, size: int) -> None:
        self.reading.unpacked_bytes += size
        if self.reading.unpacked_bytes > limits.UNPACKED_BYTES:
            raise Unreadable(f"unpacks to more than the limit of {format_size(limits.UNPACKED_BYTES)}")

    def inner(self, name: str, stream: IO[bytes], size: int, charset: str | None = None) -> "Source":
        if self.depth >= limits.NESTING:
            raise Unreadable(f"has files nested more than {limits.NESTING} deep")
        return Source(name, stream, size, self.reading, self.depth + 1, charset)
