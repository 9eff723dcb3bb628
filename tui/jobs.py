"""Slow work, on threads. The app awaits a job's result, and reads its progress whenever it draws."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from edge_rag import Progress

Result = TypeVar("Result")


class Stopped(BaseException):
    """Unwinds a job from inside its progress callback, as Ctrl-C would."""


class Job:
    def __init__(self, label: str) -> None:
        self.progress = Progress("start", label)
        self.cancel = threading.Event()
        self._first_report = (time.monotonic(), 0)  # of the present stage: when, and how much was done

    def advance(self, progress: Progress) -> None:
        if (progress.stage, progress.total) != (self.progress.stage, self.progress.total):
            self._first_report = (time.monotonic(), progress.done)
        self.progress = progress

    def seconds_left(self) -> float | None:
        """None until the stage has run long enough to tell."""
        progress, (since, done_then) = self.progress, self._first_report
        elapsed = time.monotonic() - since
        if not progress.total or progress.done <= done_then or elapsed < 2:
            return None
        return elapsed * (progress.total - progress.done) / (progress.done - done_then)


class Lane:
    """A thread that runs jobs one at a time, in the order given."""

    def __init__(self, name: str, on_notice: Callable[[str], object], gives_way: bool = False) -> None:
        self.running: Job | None = None
        self.jobs: list[Job] = []  # the running one and those that wait
        self._on_notice = on_notice
        self._thread = ThreadPoolExecutor(1, f"edge-rag-{name}", _lower_priority if gives_way else None)

    def run(self, job: Job, work: Callable[[], Result]) -> asyncio.Future[Result]:
        """The result raises `Stopped` if the job is cancelled before it starts, or reports progress afterwards."""

        def perform() -> Result:
            self.running = job
            try:
                if job.cancel.is_set():
                    raise Stopped
                return work()
            finally:
                self.running = None
                self.jobs.remove(job)

        self.jobs.append(job)
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(perform)))

    def report(self, progress: Progress) -> None:
        """The progress callback for the running job."""
        job = self.running
        if job and job.cancel.is_set():
            raise Stopped
        if progress.stage == "notice":
            self._on_notice(progress.message)
        elif job:
            job.advance(progress)

    def stop(self) -> None:
        for job in list(self.jobs):
            job.cancel.set()

    def join(self) -> None:
        self._thread.shutdown()


def _lower_priority() -> None:
    """Of this thread, and of the threads and processes that it starts. Elsewhere it would lower the whole app's."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(10)
