"""Single rows of a checkpoint's matrix, read as they are needed, so that no table has to stay in memory."""

import contextlib
import os
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.tensors import StoredTensor, widened
from edge_rag.runtime.weights.disk import DiskFile

_AT_ONCE = 64
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)


class TensorRows:
    """Any thread may read."""

    def __init__(self, tensor: StoredTensor, machine: _engine.Machine) -> None:
        self.shape = (tensor.rows, tensor.shape[-1])
        self._tensor = tensor
        self._machine = machine
        self._file = DiskFile(tensor.path)

    def read(self, rows: Sequence[int], output: NDArray[np.float32]) -> None:
        """The rows' exact values, into the first rows of `output`."""
        size = self._tensor.row_bytes
        for start in range(0, len(rows), _AT_ONCE):
            offsets = [self._tensor.offset + row * size for row in rows[start : start + _AT_ONCE]]
            stored = np.empty((len(offsets), size), np.uint8)
            # The last always takes the ordinary read, which also notices a file that has changed.
            waiting = [index for index, offset in enumerate(offsets[:-1]) if not self._cached(offset, stored[index])]
            for index in [*waiting, -1]:
                self._file.read(offsets[index], stored[index])
            output[start : start + len(offsets)] = widened(self._tensor.type.name, stored, self._machine)

    def span(self, start: int, stop: int) -> NDArray[np.float32]:
        """Neighbouring rows, in one read."""
        stored = np.empty((stop - start, self._tensor.row_bytes), np.uint8)
        self._file.read(self._tensor.offset + start * self._tensor.row_bytes, stored.reshape(-1))
        return widened(self._tensor.type.name, stored, self._machine)

    def close(self) -> None:
        self._file.close()

    def _cached(self, offset: int, place: NDArray[np.uint8]) -> bool:
        """Fill `place` if that needs no waiting. If not, have the disk start, so that it fetches many rows at once."""
        if sys.platform == "linux":
            try:
                if os.preadv(self._file.fileno(), [place.data], offset, _NO_WAIT) == len(place):
                    return True
            except (OSError, NotImplementedError):  # not cached, or the system cannot tell
                pass
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), offset, len(place), os.POSIX_FADV_WILLNEED)
        return False
