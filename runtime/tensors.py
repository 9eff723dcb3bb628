"""Tensors as they lie in a checkpoint's files."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.errors import ModelFault


@dataclass(frozen=True)
class TensorType:
    name: str
    gguf_id: int
    block_values: int
    block_bytes: int


TENSOR_TYPES = {
    kind.name: kind
    for kind in (
        TensorType("F32", 0, 1, 4),
        TensorType("F16", 1, 1, 2),
        TensorType("BF16", 30, 1, 2),
        TensorType("Q4_0", 2, 32, 18),
        TensorType("Q4_1", 3, 32, 20),
        TensorType("Q5_0", 6, 32, 22),
        TensorType("Q5_1", 7, 32, 24),
        TensorType("Q8_0", 8, 32, 34),
        TensorType("Q2_K", 10, 256, 84),
        TensorType("Q3_K", 11, 256, 110),
        TensorType("Q4_K", 12, 256, 144),
        TensorType("Q5_K", 13, 256, 176),
        TensorType("Q6_K", 14, 256, 210),
        TensorType("IQ4_NL", 20, 32, 18),
        TensorType("IQ4_XS", 23, 256, 136),
        TensorType("MXFP4", 39, 32, 17),
    )
}
BYTES = TensorType("U8", -2, 1, 1)  # in safetensors, the parts of MXFP4


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int  # from the start of the file
    type: TensorType
    shape: tuple[int, ...]  # NumPy's order: (outputs, inputs) for a matrix

    # The rows lie one after another at `offset`. Otherwise `read_rows` works them out, and is the only way to them.
    verbatim: ClassVar[bool] = True

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def is_float(self) -> bool:
        return self.type.name in ("F32", "F16", "BF16")

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_values * self.type.block_bytes

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The raw bytes of some rows. They are read, not mapped, so a file that shrinks is an error and no crash."""
        rows = np.empty((stop - start, self.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.row_bytes)
                complete = file.readinto(rows.data) == rows.size
        except OSError as error:
            raise ModelFault(f"Cannot read {self.path}: {error.strerror}. Check the file and its disk.") from error
        if not complete:
            raise ModelFault(f"{self.path} is truncated. Download or copy it again.")
        return rows

    def floats(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """The exact values of some rows, or of all."""
        return widened(self.type.name, self.read_rows(start, self.rows if stop is None else stop))


def widened(kind: str, stored: NDArray[np.uint8], machine: _engine.Machine | None = None) -> NDArray[np.float32]:
    """The values of rows as they lie in a file. A `machine` makes quantized ones quicker."""
    if kind == "BF16":
        bits: NDArray[np.uint32] = np.left_shift(stored.view("<u2"), 16, dtype=np.uint32)
        return bits.view(np.float32)
    if kind in ("F16", "F32"):
        return stored.view("<f2" if kind == "F16" else "<f4").astype(np.float32)
    machine, block = machine or _engine.Machine("portable", 1), TENSOR_TYPES[kind]
    rows, columns = len(stored), stored.shape[1] // block.block_bytes * block.block_values
    packed = np.empty(_engine.packed_bytes(kind, rows, columns), np.uint8)
    machine.pack(kind, kind, columns, stored, packed)
    return unpacked(machine, _engine.matrix(kind, rows, columns, packed), range(rows), columns)


def unpacked(machine: _engine.Machine, matrix: _engine.Weight, rows: range, columns: int) -> NDArray[np.float32]:
    """The values of some rows of a packed matrix."""
    machine.read_rows(matrix, rows, values := np.empty((len(rows), columns), np.float32))
    return values
