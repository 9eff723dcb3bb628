"""Memory for the kernels: aligned to pages, and taking no room until it is written."""

import contextlib
import errno
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

LARGE_PAGE = 2 << 20
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23


def allocate(size: int, large_pages: bool = False, at_once: bool = False) -> NDArray[np.uint8]:
    """Zeroed bytes. Large pages suit a buffer that will be filled, and a disk fills them up to three times as fast.

    `at_once` takes all the pages now, in two thirds of the time that touching each would take.
    """
    spare = LARGE_PAGE if large_pages and size >= LARGE_PAGE else 0  # so that it can start on one
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size + spare)
        else:
            memory = mmap.mmap(-1, size + spare, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    if at_once and sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_POPULATE_WRITE)
    whole = np.frombuffer(memory, np.uint8)
    if not spare:
        return whole
    start = -whole.ctypes.data % LARGE_PAGE
    _ask_for_large_pages(memory, start, size - size % LARGE_PAGE)
    return whole[start : start + size]


def allocate_rows(rows: int, width: int) -> NDArray[np.float32]:
    return allocate(4 * rows * width).view(np.float32).reshape(rows, width)


def map_file(descriptor: int) -> mmap.mmap:
    """A whole file, read-only, in large pages where the system gives them to files."""
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    _ask_for_large_pages(memory, 0, len(memory))
    return memory


def populate(memory: mmap.mmap, extent: range) -> bool:
    """Bring in part of a mapped file. False if it cannot be read, where touching it would kill the process."""
    if sys.platform == "linux":
        start = extent.start - extent.start % mmap.PAGESIZE
        try:
            memory.madvise(_MADV_POPULATE_READ, start, extent.stop - start)
        except OSError as error:
            return error.errno not in (errno.EFAULT, errno.EIO)  # kernels before 5.14 refuse
    return True


def _ask_for_large_pages(memory: mmap.mmap, start: int, size: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)
