"""Tensors whose rows are worked out from other tensors as they are read. Their path and offset only name the source."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor


def row_range(tensor: StoredTensor, first: int, rows: int) -> StoredTensor:
    """Some consecutive rows, as a matrix."""
    shape = (rows, tensor.shape[-1])
    if tensor.verbatim:
        return replace(tensor, offset=tensor.offset + first * tensor.row_bytes, shape=shape)
    return _RowRuns(tensor.path, tensor.offset, tensor.type, shape, tensor, first, rows, rows)


def part_of_each_head(tensor: StoredTensor, heads: int, first: int, rows: int) -> StoredTensor:
    """The same range of rows from each head's share of a matrix."""
    shape = (heads * rows, tensor.shape[-1])
    return _RowRuns(tensor.path, tensor.offset, tensor.type, shape, tensor, first, rows, tensor.rows // heads)


def each_head_transposed(tensor: StoredTensor, heads: int) -> StoredTensor:
    """Quantized blocks run along rows and cannot be turned, so they become F16."""
    kind = tensor.type if tensor.type.block_values == 1 else TENSOR_TYPES["F16"]
    return _Transposed(tensor.path, tensor.offset, kind, (heads * tensor.shape[-1], tensor.rows // heads), tensor)


def block_scaled(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> StoredTensor:
    """An FP8 matrix with a scale for each block of (rows, columns), as float32."""
    return _BlockScaled(codes.path, codes.offset, TENSOR_TYPES["F32"], codes.shape, codes, scales, block)


@dataclass(frozen=True)
class _View(StoredTensor):
    source: StoredTensor

    verbatim = False


@dataclass(frozen=True)
class _RowRuns(_View):
    first: int
    run: int
    stride: int

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        runs, within = np.divmod(np.arange(start, stop), self.run)
        rows = self.first + runs * self.stride + within
        chosen: NDArray[np.uint8] = self.source.read_rows(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
        return chosen


@dataclass(frozen=True)
class _Transposed(_View):
    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        rows, columns = self.source.shape[-1], self.shape[-1]  # of one head, once turned
        first, end = start // rows, math.ceil(stop / rows)
        values: NDArray[Any]
        if self.type == self.source.type:
            values = self.source.read_rows(first * columns, end * columns).view(f"u{self.type.block_bytes}")
        else:
            values = self.source.floats(first * columns, end * columns).astype(np.float16)
        turned = values.reshape(-1, columns, rows).transpose(0, 2, 1).reshape(-1, columns)
        return np.ascontiguousarray(turned[start - first * rows : stop - first * rows]).view(np.uint8)


@dataclass(frozen=True)
class _BlockScaled(_View):
    scales: StoredTensor
    block: tuple[int, int]

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        height, width = self.block
        values = _fp8_values().take(self.source.read_rows(start, stop))
        first = start // height
        scales = self.scales.floats(first, math.ceil(stop / height))[:, np.arange(self.shape[-1]) // width]
        with np.errstate(all="ignore"):  # damaged weights are reported when they give no numbers
            for index, row in enumerate(scales, first):
                values[max(index * height - start, 0) : (index + 1) * height - start] *= row
        return values.view(np.uint8)


@cache
def _fp8_values() -> NDArray[np.float32]:
    """E4M3: a sign, four bits of exponent biased by 7, and three of fraction. All ones is NaN; nothing is infinite."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
