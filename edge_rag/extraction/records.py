"""A row for each document. A cell is a span of its document's text, so the model can choose wrongly but not invent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Event

from edge_rag.answering.request import Request
from edge_rag.answering.values import Value, take
from edge_rag.errors import InputError, require, translated
from edge_rag.extraction.locating import as_stated, is_marked_as
from edge_rag.ingest.arguments import PathLike, several
from edge_rag.library import Library
from edge_rag.model import Model, usable_text
from edge_rag.results import Hit
from edge_rag.runtime import Cancelled, Progress, ProgressCallback

MOST_FIELDS = 100
_LONGEST_FIELD = 300  # characters, with its description
_MOST_BYTES = 3000  # of a document, for one field
_PROMPT_TOKENS = 300  # for the template, the question and the reply
_PASSAGES_SOUGHT = 4
_MOST_DOUBT = 10  # percent

Fields = Iterable[str] | Mapping[str, str]


@dataclass(frozen=True)
class Cell:
    """The span `start:end` of what `Library.text` returns. `text` has its words, on one line."""

    text: str
    location: str  # of its passage, as a hit's
    page: int | None
    start: int
    end: int


@dataclass(frozen=True)
class Record:
    path: str
    cells: dict[str, Cell | None]  # by field, in the order given; None where the document states no value
    notices: tuple[str, ...] = ()


def extract(
    library: Library,
    model: Model,
    fields: Fields,
    paths: Iterable[PathLike] = (),
    *,
    cancel: Event | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[Record]:
    """A record for each of the library's documents, or for those that `paths` chooses, as `Library.files` does.

    `fields` are names, or map each name to a description of what to take. Work is done as the records are read. Each
    value is remembered until its document changes, so a run that was stopped goes on from there.
    """
    pairs = fields.items() if isinstance(fields, Mapping) else ((name, "") for name in several(fields))
    wanted, paths = checked(pairs), several(paths)
    if not (files := library.files(paths)):
        raise InputError(
            f"The library has no document at {', '.join(paths)}. Ingest it first, or check the path."
            if paths
            else "The library is empty. Add documents with `edge-rag ingest PATH`."
        )
    progress, cancel = progress or model.session.options.progress, cancel or Event()

    def pass_on(event: Progress) -> None:
        """The count of cells would be lost among the steps of each."""
        if progress and event.stage in ("notice", "download", "prepare"):
            progress(event)

    def report(document: int, field: int) -> None:
        if progress:
            message = f"Reading document {min(document + 1, len(files)):,} of {len(files):,}"
            progress(Progress("extract", message, document * len(wanted) + field, len(files) * len(wanted), "cells"))

    def records() -> Iterator[Record]:
        for number, path in enumerate(files):
            stale = library.refresh(path, progress=pass_on)
            if not library.versions(path):  # its file has been deleted
                continue
            reader = _Reader(library, Request(model.session, "", 0, progress=pass_on, cancelled=cancel), path)
            cells: dict[str, Cell | None] = {}
            for index, (name, description) in enumerate(wanted.items()):
                report(number, index)
                with translated():
                    try:
                        cells[name] = reader.cell(name, description)
                    except Cancelled:
                        return
            yield Record(path, cells, tuple(f"The text of {note.path} may be old: {note.reason}." for note in stale))
        report(len(files), 0)

    return records()


def checked(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Each field's description, by its name."""
    wanted: dict[str, str] = {}
    for name, description in pairs:
        name, description = " ".join(usable_text(name, "name of a field").split()), " ".join(description.split())
        require(name not in wanted, f"The field {name} is named twice. Give each a name of its own.")
        require(
            len(name + description) <= _LONGEST_FIELD,
            f"The field {name[:30]} is over the limit of {_LONGEST_FIELD} characters. Shorten it.",
        )
        wanted[name] = description and usable_text(description, "description")
    require(0 < len(wanted) <= MOST_FIELDS, f"Name from 1 to {MOST_FIELDS} fields, such as supplier, date and total.")
    return wanted


class _Reader:
    """Of one document."""

    def __init__(self, library: Library, request: Request, path: str) -> None:
        self._library, self._request, self._path = library, request, path
        self._room = min(_MOST_BYTES, 2 * (request.session.context - _PROMPT_TOKENS))
        self._passages = library.passages(path)

    def cell(self, name: str, description: str) -> Cell | None:
        if self._request.cancelled.is_set():
            raise Cancelled
        words = name.replace("_", " ")
        if not (passages := self._passages_for(f"{words} {description}")):
            return None
        meaning = f" ({description})" * bool(description)
        ask = f"Extract the {words}{meaning} of this document as JSON, as it is written, or null if it has none."
        value = take(self._request, passages, ask, as_stated, key=words)
        # Asked for what a document lacks, a small model often gives something like it, but is then in two minds.
        is_good = value and (value.doubt <= _MOST_DOUBT or is_marked_as(words, value.hit.text, value.start, value.end))
        return _cell(value) if value and is_good else None

    def _passages_for(self, query: str) -> Sequence[Hit]:
        """All of a short document, which the model then reads once. Of a long one, its opening and the best matches."""
        if _size(self._passages) <= self._room:
            return self._passages
        found = self._library.search(query, _PASSAGES_SOUGHT, paths=[self._path])
        by_start = {passage.start: passage for passage in self._passages}
        starts = [hit.start for hit in found if hit.path == self._path and hit.start in by_start]
        chosen: list[Hit] = []
        for start in dict.fromkeys([*starts[:1], self._passages[0].start, *starts[1:]]):
            if not chosen or _size([*chosen, by_start[start]]) <= self._room:
                chosen.append(by_start[start])
        return chosen


def _size(passages: Sequence[Hit]) -> int:
    return sum(len(passage.text.encode()) for passage in passages)


def _cell(value: Value) -> Cell:
    hit = value.hit
    return Cell(" ".join(value.text.split()), hit.location, hit.page, hit.start + value.start, hit.start + value.end)
