"""Memory for the kernels: aligned to pages, and taking no room until it is written."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes."""
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size)
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    return np.frombuffer(memory, np.uint8)


def allocate_rows(rows: int, width: int) -> NDArray[np.float32]:
    return allocate(4 * rows * width).view(np.float32).reshape(rows, width)


def map_file(descriptor: int) -> NDArray[np.uint8]:
    """A whole file, read-only, in large pages where the system gives them to files."""
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
