"""Tensors whose rows are worked out from other tensors as they are read. Their path and offset only name the source."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint.settings import unsupported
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


def computed(tensor: StoredTensor, change: Callable[[NDArray[np.float32]], NDArray[Any]]) -> StoredTensor:
    """A small tensor as a vector, once its rows have been changed into as many values."""
    shape = (math.prod(tensor.shape),)
    return _Computed(tensor.path, tensor.offset, TENSOR_TYPES["F32"], shape, _of_floats(tensor), change)


def alternate_columns(tensor: StoredTensor, first: int) -> StoredTensor:
    shape = (tensor.rows, tensor.shape[-1] // 2)
    return _AlternateColumns(tensor.path, tensor.offset, TENSOR_TYPES["F32"], shape, _of_floats(tensor), first)


def mxfp4(codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """GGUF's blocks, from a byte for each block's scale, and 16 in which neighbouring codes share one."""
    shape = (scales.rows, 32 * scales.shape[-1])
    return _Mxfp4(codes.path, codes.offset, TENSOR_TYPES["MXFP4"], shape, codes, scales)


def _of_floats(tensor: StoredTensor) -> StoredTensor:
    if not tensor.is_float:
        raise unsupported(tensor.path, f"the type {tensor.type.name} for a vector")
    return tensor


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


@dataclass(frozen=True)
class _Computed(_View):
    change: Callable[[NDArray[np.float32]], NDArray[Any]]

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(self.change(self.source.floats()), np.float32).reshape(1, -1).view(np.uint8)


@dataclass(frozen=True)
class _AlternateColumns(_View):
    first: int

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.source.floats(start, stop)[:, self.first :: 2]).view(np.uint8)


@dataclass(frozen=True)
class _Mxfp4(_View):
    scales: StoredTensor

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """In GGUF, code i shares a byte with code i + 16."""
        count = self.scales.shape[-1]
        pairs, blocks = self.source.read_rows(start * count, stop * count), np.empty(((stop - start) * count, 17), "u1")
        early, late = pairs[:, :8], pairs[:, 8:]
        blocks[:, 0] = self.scales.read_rows(start, stop).ravel()
        blocks[:, 1::2], blocks[:, 2::2] = early & 15 | late << 4, early >> 4 | late & 240
        return blocks.reshape(stop - start, -1)


@cache
def _fp8_values() -> NDArray[np.float32]:
    """E4M3: a sign, four bits of exponent biased by 7, and three of fraction. All ones is NaN; nothing is infinite."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
