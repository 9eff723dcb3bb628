"""Brings the few documents that an answer is about to use up to date, as far as that can be done quickly."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from edge_rag.errors import EdgeRagError
from edge_rag.ingest import stamps
from edge_rag.ingest.names import key_of, path_of
from edge_rag.ingest.plan import Plan
from edge_rag.ingest.report import FileNote
from edge_rag.ingest.run import Run
from edge_rag.ingest.walk import File, Obstacle, look_at
from edge_rag.runtime import Progress, ProgressCallback

if TYPE_CHECKING:
    from edge_rag.index import Store

LARGEST_BYTES = 50_000_000
READING_S = 15.0
_TOO_LARGE = "it has changed, and is too large to read again now. Run `edge-rag ingest`"


class _TooSlow(Exception):
    pass


class Refresher:
    """`writing` takes the library's lock, or raises if it cannot be had soon."""

    def __init__(self, writing: Callable[[ProgressCallback | None], AbstractContextManager[object]]) -> None:
        self._writing = writing
        self._too_slow: set[File | Obstacle] = set()  # so that each question does not wait for them again

    def refresh(self, store: "Store", keys: Collection[str], progress: ProgressCallback | None) -> list[FileNote]:
        """Returns those whose text is still old, with the reasons."""
        if not _changed(store, keys):
            return []
        reasons: dict[str, str] = {}
        try:
            # A plan that has nothing to do needs no lock.
            if _has_work(plan := self._plan(store, keys, reasons)):
                with self._writing(progress):
                    plan = self._plan(store, keys, reasons)
                    self._perform(store, plan, progress, reasons)
            reasons |= {note.path: note.reason for note in (*plan.report.failed, *plan.report.skipped)}
        except EdgeRagError as error:
            reasons = {key: f"it has changed or gone. {str(error).rstrip('.')}" for key in keys} | reasons
        return [FileNote(key, reasons.get(key, "it is still changing")) for key in _changed(store, keys)]

    def _plan(self, store: "Store", keys: Collection[str], reasons: dict[str, str]) -> Plan:
        plan = Plan(store.stamps(), store.problems())
        plan.review([key for key in _changed(store, keys) if key in plan.stamps])
        large = {file for file in plan.to_read if file.size > LARGEST_BYTES or file in self._too_slow}
        reasons |= {key_of(file.path): _TOO_LARGE for file in large}
        plan.to_read = sorted(set(plan.to_read) - large, key=lambda file: file.size)
        return plan

    def _perform(self, store: "Store", plan: Plan, progress: ProgressCallback | None, reasons: dict[str, str]) -> None:
        deadline = time.monotonic() + READING_S

        def watch(event: Progress) -> None:
            if progress:
                progress(event)
            if event.stage == "ingest" and event.done != event.total and time.monotonic() > deadline:
                raise _TooSlow

        run = Run(store, plan, (), watch, in_a_hurry=True)
        try:
            run.perform()
        except _TooSlow:
            unread = _changed(store, [key_of(file.path) for file in plan.to_read])
            self._too_slow.update(look_at(path_of(key)) for key in unread)
            reasons |= dict.fromkeys(unread, _TOO_LARGE)
            run.finish()


def _changed(store: "Store", keys: Collection[str]) -> list[str]:
    held = store.stamps_at(keys)
    return [key for key, stamp in held.items() if stamps.is_of_a_file(stamp) and not stamps.is_current(stamp)]


def _has_work(plan: Plan) -> bool:
    return bool(plan.to_read or plan.to_remove or plan.absences.moved(plan.elsewhere, plan.stamps))
