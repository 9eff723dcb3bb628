"""What goes into a `Store` and what comes out."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Mode = Literal["hybrid", "vector", "keyword"]
IndexKind = Literal["auto", "scan", "graph"]
Progress = Callable[[int, int], None]
Value = bool | int | float | datetime.date | datetime.timedelta

_SURROGATE = re.compile("[\ud800-\udfff]")


def valid_unicode(text: str) -> str:
    """Of the same length, so that spans hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


@dataclass(frozen=True, slots=True)
class Stamp:
    """One version of a file. `format` is a short lower-case name, such as "pdf"; `digest` is the caller's own."""

    path: str
    format: str
    size: int
    mtime_ns: int
    digest: str


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a file could not be read. `kind` and `mark` are the caller's own."""

    path: str
    kind: str
    reason: str
    mark: str


@dataclass(frozen=True, slots=True)
class Locator:
    """Where text is in its file. Numbers count from 1.

    A section gives the `line` or `row` on which it starts, and each line break in it advances that by one: a hit's
    locator has the chunk's own first and last. `part` names a file inside the file, such as an attachment.
    A `last_page` is where the last sentence ends, if that runs over the page.
    """

    page: int | None = None
    slide: int | None = None
    sheet: str | None = None
    row: int | None = None
    last_row: int | None = None
    line: int | None = None
    last_line: int | None = None
    headings: tuple[str, ...] = ()
    id: str | None = None
    part: str | None = None
    last_page: int | None = None

    def narrowed(self, first: int, last: int) -> Locator:
        """The place of a section's lines from `first` to `last`, counted from 0."""
        locator = self
        if self.line is not None:
            locator = replace(locator, line=self.line + first, last_line=self.line + last)
        if self.row is not None:
            locator = replace(locator, row=self.row + first, last_row=self.row + last)
        return locator


@dataclass(frozen=True, slots=True)
class Section:
    """The span `text[start:end]`, which no chunk crosses. A `title` or `date` (a message's, say) is its own."""

    start: int
    end: int
    locator: Locator = Locator()
    title: str = ""
    date: datetime.date | None = None


class TableHead(NamedTuple):
    """`number` counts a document's tables from 1. A column that has no name is called ""."""

    number: int
    caption: str
    columns: tuple[str, ...]


class RowSpan(NamedTuple):
    """A table's row, which is the line `text[start:end]`.

    `cells` has two numbers for each column: how far its text starts from the end of the one before, and its length.
    `values` pairs a column with its value where the text does not give that; a date is in ISO 8601. The columns in
    `repeated` go on with a merged cell that began above or to the left.
    """

    table: TableHead
    start: int
    end: int
    cells: Sequence[int]
    values: Sequence[tuple[int, float | str]] = ()
    repeated: Sequence[int] = ()

    def cell_spans(self) -> Iterator[slice]:
        end = self.start
        for gap, length in zip(self.cells[::2], self.cells[1::2], strict=True):
            end += gap + length
            yield slice(end - length, end)


@dataclass(frozen=True, slots=True)
class TableRow:
    """A stored row, with a text and a value for each column. A value is None for a blank, words or a code.

    A sum must leave out the columns in `repeated`, which go on with a merged cell, and a row that `is_total`. The row
    is the span `start:end` of its document's text.
    """

    table: TableHead
    texts: tuple[str, ...]
    values: tuple[Value | None, ...]
    repeated: Sequence[int]
    is_total: bool
    start: int
    end: int
    locator: Locator


class Dated(NamedTuple):
    """A document's date, such as "2024-03-05" or "2024", and whether it is from its content, name or file's time."""

    date: str
    source: Literal["content", "name", "file"]


class Listed(NamedTuple):
    """A document in a list of them. `name` is as a hit's."""

    path: str
    name: str
    title: str
    dated: Dated | None
    chunks: int


class Text(Protocol):
    """A string, or a spool that is sliced like one."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> str: ...


@dataclass(frozen=True, slots=True)
class Document:
    """A file's text. Sections are in order and do not overlap; with none, the whole text is one. So are the rows.

    Text outside every section is stored but not searched. The title and headings are embedded with each chunk, so
    take the title from the content: one taken from the file's name would make a renamed file be embedded again.
    The sections and rows are gone through more than once.
    """

    stamp: Stamp
    text: Text
    sections: Iterable[Section] = ()
    title: str = ""
    rows: Iterable[RowSpan] = ()


@dataclass(frozen=True, slots=True)
class Added:
    """A committed document: how many chunks it has, and how many of them had to be embedded."""

    stamp: Stamp
    chunks: int
    embedded: int


@dataclass(frozen=True, slots=True)
class Filter:
    """Which documents to search. Every field that is set must hold, and any one entry of a tuple will do.

    A path is a file, a folder or a glob pattern, and may match from any folder down: "reports", "*.md" and
    "reports/2024-*" all work. A place is a file or a folder, spelt exactly, and counts as one more path.
    A format is also matched against the extension. Times bound the modification time, in
    seconds since 1970: `after` is inclusive and `before` is not.
    """

    paths: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    after: float | None = None
    before: float | None = None
    places: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Passage:
    """A chunk, or neighbouring chunks of one record: `text` is the span `start:end` of its document's text."""

    path: str
    title: str
    text: str
    start: int
    end: int
    locator: Locator
    date: str | None = field(default=None, kw_only=True)  # its own, or else its document's
    is_date_stated: bool = field(default=False, kw_only=True)  # if not, it is the day of the file's last change


@dataclass(frozen=True, slots=True)
class Hit(Passage):
    """A passage found. `score` orders the hits of one search.

    `similarity` is the cosine with the query (exact in vector mode, estimated in hybrid mode) and `relevance` is the
    reranker's logit. Each is None where it was not computed; both can be compared between searches.
    """

    score: float
    similarity: float | None = None
    relevance: float | None = None
    name: str = ""  # its file's, after the folders that tell that from others
    is_named: bool = False  # whether the query names its document
    copies: tuple[str, ...] = ()  # the other documents in which the same passage was found


@dataclass(frozen=True, slots=True)
class Status:
    """What a library holds. `index` is the search in use; `total_bytes` is the whole file."""

    documents: int
    chunks: int
    embedder: str | None
    index: Literal["scan", "graph"]
    text_bytes: int
    keyword_bytes: int
    vector_bytes: int
    total_bytes: int


class Embedder(Protocol):
    """Text to unit vectors. Methods are called from several threads at once, and depend on their argument alone."""

    @property
    def name(self) -> str:
        """What the library records, to load this embedder again: a repository or a folder."""

    @property
    def window(self) -> int:
        """How many tokens of a passage it reads, after its prefix and special tokens."""

    @property
    def english_only(self) -> bool:
        """Whether it was trained on English alone."""

    def token_starts(self, text: str) -> Sequence[int]:
        """The offset in the text at which each token starts, in order."""

    def embed_passage(self, text: str) -> NDArray[np.float32]: ...

    def embed_query(self, text: str) -> NDArray[np.float32]: ...


class Reranker(Protocol):
    """Reads a query and a passage together. Called from several threads at once."""

    @property
    def english_only(self) -> bool:
        """Whether it was trained on English alone."""

    def relevance(self, query: str, passage: str) -> float:
        """A logit: higher when the passage answers the query."""
