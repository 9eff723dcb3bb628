"""Excerpts of the user's own documents, for `--calibrate`."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import closing

from edge_rag import settings
from edge_rag.errors import InputError
from edge_rag.ingest.pool import parse_in_order
from edge_rag.ingest.walk import local_files
from edge_rag.ingest.worker import Job
from edge_rag.library import Library
from edge_rag.runtime import ProgressCallback, notify

OWN_LIBRARY = "library"
_MOST_DOCUMENTS = 32  # from each source
_MOST_EXCERPTS = 32  # from each document
_EXCERPT_CHARACTERS = 1200


def excerpts(sources: Sequence[str], library: os.PathLike[str] | None, progress: ProgressCallback | None) -> list[str]:
    """A source is a file, a folder, a library's file, or OWN_LIBRARY. Documents take turns, in a repeatable order."""
    chance = random.Random(0)
    turns: list[tuple[int, float, str]] = []
    for source in sources:
        before = len(turns)
        for text in _documents(source, library, chance, progress):
            starts = range(0, len(text), _EXCERPT_CHARACTERS)
            chosen = chance.sample(starts, min(len(starts), _MOST_EXCERPTS))
            turns += [(turn, chance.random(), text[at : at + _EXCERPT_CHARACTERS]) for turn, at in enumerate(chosen)]
        if len(turns) == before:
            raise InputError(f"{source} holds no text to calibrate on. Name documents, or a library that has some.")
    return [text for *_, text in sorted(turns)]


def _documents(
    source: str, library: os.PathLike[str] | None, chance: random.Random, progress: ProgressCallback | None
) -> Iterator[str]:
    path = os.path.abspath(os.path.expanduser(source))
    if source != OWN_LIBRARY and not os.path.exists(path):
        raise InputError(f"There is nothing at {source}. Calibrate on a file, a folder or `{OWN_LIBRARY}`.")
    if source == OWN_LIBRARY or _is_database(path):
        with Library(settings.library_path(library) if source == OWN_LIBRARY else path, offline=True) as opened:
            names = opened.files()
            yield from map(opened.text, chance.sample(names, min(len(names), _MOST_DOCUMENTS)))
        return

    files = local_files(path)
    chance.shuffle(files)
    taken = 0
    with closing(parse_in_order(((Job(file.path), file.size) for file in files), lambda: None)) as results:
        for file, parsed in zip(files, results, strict=False):
            if parsed.outcome.kind in ("failed", "interrupted"):
                notify(progress, f"{file.path} is left out: {parsed.outcome.reason}.")
            elif parsed.outcome.kind == "read":
                yield parsed.text[:]
                if (taken := taken + 1) == _MOST_DOCUMENTS:
                    return


def _is_database(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"
