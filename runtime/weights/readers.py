"""Threads that fill buffers with groups of weights, while the computation goes on."""

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from edge_rag.runtime.weights.sources import Bytes, Source

READERS = 4  # reads in flight: a solid-state disk needs several to reach its full speed


@dataclass(eq=False)
class Slot:
    buffer: Bytes
    holds: str | None = None  # once `reads` are done
    reads: list[Future[None]] = field(default_factory=list)

    @property
    def ready(self) -> bool:
        """Whether waiting would return at once."""
        return all(read.done() for read in self.reads)


class Readers:
    """Use it from one thread at a time."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._busy: set[Slot] = set()
        self._start()

    def fetch(self, slot: Slot, group: str) -> None:
        if slot.holds != group:
            self._stop([slot])
            slot.holds = None
            self._busy.add(slot)
            for read in self._source.reads(group, slot.buffer):
                slot.reads.append(self._pool.submit(read))
            slot.holds = group

    def wait(self, slot: Slot) -> None:
        for read in slot.reads:
            read.result()
        slot.reads = []
        self._busy.discard(slot)

    def abandon(self) -> None:
        """Empty every slot that has not been waited for."""
        self._stop(list(self._busy))

    def survive_fork(self) -> None:
        """A forked child has none of the threads, and no idea how far they had got."""
        if self._process != os.getpid():
            self._start()
            self._forget(list(self._busy))

    def close(self) -> None:
        self.survive_fork()
        self._pool.shutdown(cancel_futures=True)
        self._busy.clear()
        self._source.close()

    def _start(self) -> None:
        self._pool, self._process = ThreadPoolExecutor(READERS, "edge-rag-reader"), os.getpid()

    def _stop(self, slots: list[Slot]) -> None:
        """No read may outlive this: it would write into the buffer's next contents."""
        wait([read for slot in slots for read in slot.reads if not read.cancel()])
        self._forget(slots)

    def _forget(self, slots: list[Slot]) -> None:
        for slot in self._busy.intersection(slots):
            slot.holds, slot.reads = None, []
            self._busy.remove(slot)
