"""Tensors as they lie in a checkpoint's files."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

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
    )
}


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
