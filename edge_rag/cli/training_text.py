"""The passages that `train-restore` learns from."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from edge_rag import readers
from edge_rag.errors import InputError
from edge_rag.ingest.walk import local_files
from edge_rag.readers.source import Skipped, Source, Unreadable
from edge_rag.runtime import Passage


def read_passages(files: Sequence[Path]) -> list[Passage]:
    passages: list[Passage] = []
    for named in map(Path, map(os.path.expanduser, files)):
        for path in (
            sorted(Path(file.path) for file in local_files(os.path.abspath(named))) if named.is_dir() else [named]
        ):
            try:
                passages += _records(path) or _paragraphs(path)
            except Skipped:
                continue
            except Unreadable as fault:
                raise InputError(f"{path} {fault}. Leave it out.") from fault
    return passages


def _records(path: Path) -> list[Passage]:
    """Nothing, unless every line is a JSON object with a `text`, and some have `questions`."""
    if path.suffix != ".jsonl":
        return []
    try:
        with path.open(encoding="utf-8") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        if any("questions" in row for row in rows):
            return [
                Passage(f"{path} {row.get('title')}", _text(row["text"]), _texts(row.get("questions", [])))
                for row in rows
            ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unreadable('must have a JSON object a line, with "text" and perhaps a list of "questions"') from error
    return []


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value.encode(errors="replace").decode()


def _texts(values: object) -> tuple[str, ...]:
    if not isinstance(values, list):
        raise TypeError
    return tuple(_text(value)[:500] for value in values)


def _paragraphs(path: Path) -> Iterator[Passage]:
    with path.open("rb") as file:
        for section in readers.read(Source(path.name, file, os.fstat(file.fileno()).st_size)):
            yield from (Passage(str(path), text) for text in section.text.split("\n\n") if text.strip())
