"""An ingestion's report, for people."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_rag import FileNote, IngestReport

_EXAMPLES = 3
_FAILURES = 20


def print_report(report: IngestReport, write: Callable[[str], None], dry_run: bool = False) -> None:
    for note in report.planned:
        write(f"Would {note.reason} {short(note.path)}")
    counts = (
        f"{report.added:,} added, {report.updated:,} updated, {report.unchanged:,} unchanged, "
        f"{report.removed:,} removed, {len(report.skipped):,} skipped, {len(report.failed):,} failed"
    )
    write(
        f"Dry run, nothing was changed: {counts}."
        if dry_run
        else f"{counts}; {count(report.embedded, 'chunk')} embedded."
    )
    for reason, paths in _by_reason(report.skipped).items():
        write(f"Skipped, {reason}: {_some(paths)}")
    for heading, notes in (("Incomplete", report.incomplete), ("Failed", report.failed)):
        lines = [f"{heading}: {line}" for line in faults(notes)]
        for line in lines[:_FAILURES]:
            write(line)
        if lines[_FAILURES:]:
            write("... and more. `edge-rag status` lists them.")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def short(path: str) -> str:
    """A path on one line, from the current folder if it lies there."""
    return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep).replace("\n", "\\n")


def faults(notes: Sequence[FileNote]) -> Iterator[str]:
    """Many files with one reason, such as a folder of photographs, share a line."""
    for reason, paths in _by_reason(notes).items():
        if len(paths) > _FAILURES / 2:
            yield f"{_some(paths)}: {reason}"
        else:
            yield from (f"{short(path)}: {reason}" for path in paths)


def _by_reason(notes: Sequence[FileNote]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for note in notes:
        groups.setdefault(note.reason, []).append(note.path)
    return groups


def _some(paths: list[str]) -> str:
    more = len(paths) - _EXAMPLES
    return ", ".join(map(short, paths[:_EXAMPLES])) + (f" and {more:,} more" if more > 0 else "")
