"""Makes the next read of a file come from the disk. Linux only."""

import os
from pathlib import Path


def evict(path: Path, offset: int = 0, size: int = 0) -> None:
    """`size` bytes from `offset`, or all of them."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)
