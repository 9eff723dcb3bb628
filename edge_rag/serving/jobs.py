"""Work that waits its turn on one thread, and reports to the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Any

from edge_rag.serving.refusals import Refusal


@dataclass(frozen=True)
class Piece:
    text: str
    is_reasoning: bool = False


@dataclass(frozen=True)
class Done:
    result: Any


class Job:
    """Made on the event loop. Its `reports` are any pieces, and then its result or a refusal."""

    def __init__(self) -> None:
        self.cancel = Event()
        self.reports: asyncio.Queue[Piece | Done | Refusal] = asyncio.Queue()
        self.work: Callable[[], object] | None = None
        self._loop = asyncio.get_running_loop()

    def report(self, item: Piece | Done | Refusal) -> None:
        """From any thread. Work that was cancelled has no result: whoever cancels it reports why."""
        if not self.cancel.is_set():
            self._loop.call_soon_threadsafe(self.reports.put_nowait, item)

    def abandon(self) -> None:
        self.cancel.set()
        self.work = None  # so that a request which is still in the queue holds no memory
        self.reports.put_nowait(Refusal("The server is stopping. Start it again.", status=503, code="stopping"))

    def run(self) -> None:
        try:
            if work := self.work:
                self.report(Done(work()))
        except Exception as error:
            if not self.cancel.is_set():
                self.report(Refusal.of(error))


class Lane:
    """One job runs at a time, in the order of their starts, and so many may be `waiting`."""

    def __init__(self, name: str, waiting: int) -> None:
        self._thread = ThreadPoolExecutor(1, f"edge-rag-{name}")
        self._waiting = waiting
        self._jobs: set[Job] = set()

    @contextmanager
    def place(self) -> Iterator[Job]:
        """Leaving it cancels what is left of the job."""
        if len(self._jobs) > self._waiting:
            complaint = f"The server is busy, and its queue of {self._waiting} is full. Try again, or raise --queue."
            raise Refusal(complaint, status=429, code="queue_full")
        self._jobs.add(job := Job())
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.abandon()

    def start(self, job: Job, work: Callable[[], object]) -> None:
        if not job.cancel.is_set():
            job.work = work
            self._thread.submit(job.run)

    def abandon_all(self) -> None:
        for job in self._jobs:
            job.abandon()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
