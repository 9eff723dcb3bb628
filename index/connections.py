"""All of a process's connections to libraries, so that they can be closed before it starts another process.

SQLite counts its locks on a file once for the whole process. After a `fork` the child has the counts but not the
locks, so even a new connection of its own would go unprotected. And a program that has opened and closed the file,
to copy it, has lost the locks without SQLite knowing, so another process would take the log from under it.
"""

import concurrent.futures.thread  # noqa: F401  (first, or its hook would stall the searches that ours waits for)
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

from edge_rag.index.errors import IndexFault

_PATIENCE_S = 5  # for those in use


class Pool(Protocol):
    def close_idle(self) -> None: ...


class _Connections:
    def __init__(self) -> None:
        self._pools: WeakSet[Pool] = WeakSet()
        self._change = threading.Condition()
        self._in_use: list[str] = []  # the file of each
        self._inherited: set[str] = set()
        self._closing = 0  # threads that wait for those in use, during which no more are lent
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._close, after_in_parent=self._reopen, after_in_child=self._start_afresh)

    @contextmanager
    def using(self, pool: Pool, file: str) -> Iterator[None]:
        if file in self._inherited:
            raise IndexFault(
                f"This process was forked while {file} was being read or written, so it cannot use it safely. "
                'Fork when the library is idle, or use the start method "spawn".'
            )
        with self._change:
            self._change.wait_for(lambda: not self._closing)
            self._pools.add(pool)
            self._in_use.append(file)
        try:
            yield
        finally:
            with self._change:
                if file in self._in_use:
                    self._in_use.remove(file)
                self._change.notify_all()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Other threads wait for their next connection meanwhile."""
        try:
            self._close()
            yield
        finally:
            self._reopen()

    def _close(self) -> None:
        self._change.acquire()
        self._closing += 1
        self._change.wait_for(lambda: not self._in_use, _PATIENCE_S)
        for pool in self._pools:
            pool.close_idle()

    def _reopen(self) -> None:
        self._closing -= 1
        self._change.notify_all()
        self._change.release()

    def _start_afresh(self) -> None:
        self._inherited.update(self._in_use)
        self._change, self._in_use, self._closing = threading.Condition(), [], 0


connections = _Connections()
