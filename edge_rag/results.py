"""What a library answers with."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path, PureWindowsPath

from edge_rag.index import records
from edge_rag.ingest.report import FileNote


@dataclass(frozen=True)
class Hit:
    """A passage, and where it is. Fields that do not apply to its format are None."""

    path: str
    id: str | None  # a JSON Lines record's own
    page: int | None
    text: str
    score: float  # orders the hits of one search
    title: str = ""
    location: str = ""  # the fields below in words, such as "lines 4-9, Setup > Linux"
    headings: tuple[str, ...] = ()
    slide: int | None = None
    sheet: str | None = None
    row: int | None = None
    last_row: int | None = None
    line: int | None = None
    last_line: int | None = None
    part: str | None = None  # a message, attachment or cell within the file
    start: int = 0  # `text` is the span start:end of what `Library.text` returns
    end: int = 0
    relevance: float | None = None  # the reranker's logit, which can be compared between searches
    last_page: int | None = None  # set if its last sentence runs over the page
    date: str | None = None  # the document's or the message's own: "2024-03-05", "2024-03" or "2024"
    name: str = ""  # the file's, after the folders that tell it from others in the library
    is_named: bool = False  # whether the query names its document
    copies: tuple[str, ...] = ()  # other documents in which the search met the same passage
    is_date_stated: bool = False  # by the text or the file's name; if not, `date` is the day of the file's last change


@dataclass(frozen=True)
class Document:
    """What a library knows of a document without reading it."""

    path: str
    name: str  # as a hit's
    title: str
    date: str | None  # "2024-03-05", "2024-03" or "2024"; None in an index built by leann
    is_date_stated: bool  # by its text or its name; if not, `date` is the day of the file's last change
    chunks: int


@dataclass(frozen=True)
class Row:
    """A row of a table, with a text and a value for each column.

    A sum must leave out a row that `is_total`, and the columns in `repeated`, which go on with a merged cell.
    """

    table: int  # counts the document's tables from 1
    caption: str
    columns: tuple[str, ...]  # "" for one that has no name
    texts: tuple[str, ...]
    values: tuple[records.Value | None, ...]  # None for a blank, words or a code; a percentage is a fraction
    repeated: tuple[int, ...]
    is_total: bool
    hit: Hit  # the row's line, and its place


@dataclass(frozen=True)
class Embedding:
    vector: tuple[float, ...]  # of length 1
    tokens: int
    embedder: str


@dataclass(frozen=True)
class LibraryBytes:
    text: int = 0
    keywords: int = 0
    vectors: int = 0
    total: int = 0


@dataclass(frozen=True)
class LibraryStatus:
    path: str
    documents: int = 0
    chunks: int = 0
    bytes: LibraryBytes = LibraryBytes()
    embedder: str | None = None
    index: str = "scan"
    failed: tuple[FileNote, ...] = ()
    incomplete: tuple[FileNote, ...] = ()
    notice: str | None = None  # set if the embedding is unfinished, or the documents are not in its language


def public_hit(hit: records.Passage) -> Hit:
    found = hit if isinstance(hit, records.Hit) else records.Hit(hit.path, "", "", 0, 0, hit.locator, score=0.0)
    return Hit(
        path=hit.path,
        text=hit.text,
        score=found.score,
        title=hit.title,
        location=_in_words(hit.locator),
        start=hit.start,
        end=hit.end,
        relevance=found.relevance,
        name=found.name or PureWindowsPath(hit.path).name,
        is_named=found.is_named,
        copies=found.copies,
        date=hit.date,
        is_date_stated=hit.is_date_stated,
        **asdict(hit.locator),
    )


def embedding(embedder: records.Embedder, is_query: bool, text: str) -> Embedding:
    """A text that is longer than the embedder's window gets the mean of its windows' vectors, by their tokens."""
    starts, window = embedder.token_starts(text := records.valid_unicode(text)), embedder.window
    embed = embedder.embed_query if is_query else embedder.embed_passage
    cuts = pairwise([0, *starts[window::window], len(text)])
    weights = [min(window, len(starts) - first) for first in range(0, len(starts), window)] or [1]
    parts = [weight * embed(text[start:end]) for weight, (start, end) in zip(weights, cuts, strict=True)]
    total = sum(parts[1:], parts[0])
    return Embedding(tuple((total / (math.hypot(*total) or 1)).tolist()), len(starts), embedder.name)


def public_document(listed: records.Listed) -> Document:
    date, source = listed.dated or (None, "file")
    return Document(listed.path, listed.name, listed.title, date, source != "file", listed.chunks)


def public_row(row: records.TableRow, passage: records.Passage) -> Row:
    return Row(*row.table, row.texts, row.values, tuple(row.repeated), row.is_total, public_hit(passage))


def public_status(
    library: Path, held: records.Status, problems: Mapping[str, records.Problem], notice: str | None
) -> LibraryStatus:
    failed, incomplete = (
        tuple(FileNote(path, problem.reason) for path, problem in sorted(problems.items()) if problem.kind == kind)
        for kind in ("failed", "incomplete")
    )
    sizes = LibraryBytes(held.text_bytes, held.keyword_bytes, held.vector_bytes, held.total_bytes)
    return LibraryStatus(
        str(library), held.documents, held.chunks, sizes, held.embedder, held.index, failed, incomplete, notice
    )


def _in_words(place: records.Locator) -> str:
    def span(noun: str, first: int | None, last: int | None) -> str | None:
        return None if first is None else f"{noun}s {first}-{last}" if last and last > first else f"{noun} {first}"

    parts = (
        place.part,
        place.id and f"record {place.id}",
        span("page", place.page, place.last_page),
        place.slide and f"slide {place.slide}",
        place.sheet and f"sheet {place.sheet}",
        span("row", place.row, place.last_row),
        span("line", place.line, place.last_line),
        " > ".join(heading for heading in place.headings if heading != place.sheet),
    )
    return ", ".join(part for part in parts if part)
