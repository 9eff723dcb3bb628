"""Single rows of a checkpoint's matrix, read as they are needed, so that no table has to stay in memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.native.disk import DiskFile
from edge_rag.runtime.tensors import StoredTensor

_AT_ONCE = 64


class TensorRows:
    def __init__(self, tensor: StoredTensor, machine: _engine.Machine) -> None:
        self._tensor = tensor
        self._machine = machine
        self._file = DiskFile(tensor.path)

    def read(self, rows: Sequence[int], output: NDArray[np.float32]) -> None:
        """The rows' exact values, into the first rows of `output`."""
        kind, columns, size = self._tensor.type.name, self._tensor.shape[-1], self._tensor.row_bytes
        for start in range(0, len(rows), _AT_ONCE):
            some = rows[start : start + _AT_ONCE]
            stored = np.empty((len(some), size), np.uint8)
            for row, place in zip(some, stored, strict=True):
                self._file.read(self._tensor.offset + row * size, place)
            packed = np.empty(_engine.packed_bytes(kind, len(some), columns), np.uint8)
            self._machine.pack(kind, kind, columns, stored, packed)
            self._machine.read_rows(_engine.matrix(kind, len(some), columns, packed), range(len(some)), output[start:])

    def close(self) -> None:
        self._file.close()
