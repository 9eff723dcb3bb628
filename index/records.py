"""What goes into a `Store` and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Mode = Literal["hybrid", "vector", "keyword"]
IndexKind = Literal["auto", "scan", "graph"]
Progress = Callable[[int, int], None]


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


@dataclass(frozen=True, slots=True)
class Section:
    """The span `text[start:end]`, which no chunk crosses. A `title` (a record's, say) replaces the document's."""

    start: int
    end: int
    locator: Locator = Locator()
    title: str = ""


@dataclass(frozen=True, slots=True)
class Document:
    """A file's text. Sections are in order and do not overlap; with none, the whole text is one.

    Text outside every section is stored but not searched. The title and headings are embedded with each chunk, so
    take the title from the content: one taken from the file's name would make a renamed file be embedded again.
    """

    stamp: Stamp
    text: str
    sections: Sequence[Section] = ()
    title: str = ""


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


@dataclass(frozen=True, slots=True)
class Hit(Passage):
    """A passage found. `score` orders the hits of one search.

    `similarity` is the cosine with the query (exact in vector mode, estimated in hybrid mode) and `relevance` is the
    reranker's logit. Each is None where it was not computed; both can be compared between searches.
    """

    score: float
    similarity: float | None = None
    relevance: float | None = None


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
