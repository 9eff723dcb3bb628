"""An ingestion's report, for people."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_rag import FileNote, IngestReport

_EXAMPLES = 3
_FAILURES = 20
_LISTED_SINGLY = 10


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
    for reason, group in _by_reason(report.skipped).items():
        write(f"Skipped, {reason}: {_some(group)}")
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
    """Many files with one reason share a line. The largest groups come first."""
    from edge_rag.readers.ocr import NEEDED

    parts_need_ocr = re.compile(rf"([^;]+ {re.escape(NEEDED)}(; )?)+(and \d+ more)?")
    groups: dict[str, list[FileNote]] = {}
    for note in notes:
        reason = f"a page or attachment {NEEDED}" if parts_need_ocr.fullmatch(note.reason) else note.reason
        groups.setdefault(reason, []).append(note)
    for reason, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        if len(group) > _LISTED_SINGLY:
            yield f"{_some(group)}: {reason}"
            continue
        for note in group:  # The remedy is given once a line.
            yield f"{short(note.path)}: {note.reason.replace(NEEDED, 'needs OCR', note.reason.count(NEEDED) - 1)}"


def _by_reason(notes: Sequence[FileNote]) -> dict[str, list[FileNote]]:
    groups: dict[str, list[FileNote]] = {}
    for note in notes:
        groups.setdefault(note.reason, []).append(note)
    return groups


def _some(notes: list[FileNote]) -> str:
    more = len(notes) - _EXAMPLES
    return ", ".join(short(note.path) for note in notes[:_EXAMPLES]) + (f" and {more:,} more" if more > 0 else "")
