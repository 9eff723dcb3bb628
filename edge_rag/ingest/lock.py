"""Writers to one library take turns. Readers never wait."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_rag.errors import LibraryError
from edge_rag.runtime import Progress, ProgressCallback, notify

_PATIENCE_SECONDS = 0.25


def own_files(library: Path) -> list[str]:
    """The library and what lies beside it, which may be inside a folder that is ingested."""
    return [os.path.realpath(library) + suffix for suffix in ("", "-wal", "-shm", "-journal", "-lock")]


@contextmanager
def writing(library: Path, progress: ProgressCallback | None, patience_s: float = math.inf) -> Iterator[None]:
    """The system holds the lock, so it goes with a process that is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(own_files(library)[-1])
    has_told, deadline = False, time.monotonic() + patience_s
    while True:
        try:
            lock.acquire(min(_PATIENCE_SECONDS, patience_s))
            break
        except Timeout:
            if time.monotonic() >= deadline:
                raise LibraryError(f"Another process is changing {library}.") from None
            if not has_told:
                notify(progress, f"Another process is changing {library}. Waiting for it to finish.")
                has_told = True
            elif progress:
                progress(Progress("wait", "Waiting for the library"))  # A chance to cancel.
    try:
        yield
    finally:
        lock.release()
