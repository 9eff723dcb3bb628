"""Weights in MLX's own memory, and products with them.

Memory is unified, so the disk reads straight into the buffers that the GPU computes from. A weight is a view of such a
buffer, made once: it shows whatever was last read there.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.mlx.layout import Form, MlxTensor, whole_lines
from edge_rag.runtime.errors import Unsupported
from edge_rag.runtime.weights.disk import PAGE
from edge_rag.runtime.weights.layout import PackedTensor

_SMALLEST_PEAK = 1e-30


@dataclass(frozen=True)
class Weight:
    """A vector, a matrix, or a stack of matrices along a first axis. `arrays` are its form's parts."""

    form: Form
    arrays: tuple[mx.array, ...]

    def rows(self, rows: range) -> "Weight":
        return Weight(self.form, tuple(array[rows.start : rows.stop] for array in self.arrays))

    def member(self, index: int) -> "Weight":
        """Of a stack. It is sliced, since indexing with a number makes a copy."""
        return Weight(self.form, tuple(array[index : index + 1].squeeze(0) for array in self.arrays))

    def split(self, count: int) -> "Weight":
        """A stack of equal shares of the rows."""
        return Weight(self.form, tuple(array.reshape(count, -1, array.shape[-1]) for array in self.arrays))

    def floats(self) -> mx.array:
        if not self.form.bits:
            return self.arrays[0].astype(mx.float32)
        codes, scales, offsets = self.arrays
        return mx.dequantize(
            codes, scales.astype(mx.float32), offsets.astype(mx.float32), self.form.group, self.form.bits
        )

    def times(self, x: mx.array, chosen: mx.array | None = None) -> mx.array:
        """Each row of `x` with each row of the matrix, or of the stack's `chosen` ones.

        Rows in float16 are known to be moderate. Rows in float32 may hold anything, as a feed-forward network's do, so
        a float16 product takes them scaled to a peak of 1, and its result is scaled back in float32.
        """
        kind = getattr(mx, self.form.precision)
        if x.dtype == mx.float32 and kind == mx.float16:
            peaks = mx.maximum(mx.abs(x).max(axis=-1, keepdims=True), _SMALLEST_PEAK)
            return self.times((x / peaks).astype(kind), chosen) * peaks
        x, (first, *rest) = x.astype(kind), self.arrays
        if not self.form.bits:
            columns = first.swapaxes(-1, -2)
            return x @ columns if chosen is None else mx.gather_mm(x, columns, rhs_indices=chosen)
        (scales, offsets), group, bits = rest, self.form.group, self.form.bits
        if chosen is None:
            return mx.quantized_matmul(x, first, scales, offsets, group_size=group, bits=bits)
        return mx.gather_qmm(x, first, scales, offsets, rhs_indices=chosen, group_size=group, bits=bits)


class Buffers:
    """`count` zeroed buffers in one allocation, each of `size` bytes, which is whole pages, and starting on one."""

    def __init__(self, count: int, size: int) -> None:
        # In two dimensions and in words, since a dimension must fit 31 bits.
        whole = mx.zeros((count, (size + PAGE) // 4), mx.uint32)
        host = host_view(whole).view(np.uint8)
        lead = -host.ctypes.data % PAGE
        self.bytes: NDArray[np.uint8] = host[:, lead : lead + size]
        self._words = whole[:, lead // 4 :]

    def stack(self, form: Form, offset: int) -> Weight:
        """The tensor at `offset` of every buffer."""
        arrays = []
        for kind, shape, size in form.parts:
            words = self._words[:, offset // 4 : (offset + size) // 4]
            arrays.append(words.view(getattr(mx, kind)).reshape(-1, *shape))
            offset += whole_lines(size)
        return self._shared(Weight(form, tuple(arrays)))

    def weight(self, form: Form, offset: int = 0) -> Weight:
        """The tensor at `offset` of the first buffer."""
        return self._shared(self.stack(form, offset).member(0))

    def _shared(self, weight: Weight) -> Weight:
        """MLX does not promise which operations give views, and a copy would silently hold the wrong weights."""
        mx.eval(weight.arrays)
        if not all(np.may_share_memory(host_view(array), self.bytes) for array in weight.arrays):
            raise Unsupported(f"MLX {mx.__version__} copies weights that it should share. Use --device cpu.")
        return weight


def placed(tensor: PackedTensor, extent: range) -> tuple[Form, int]:
    """A tensor's form, and its offset in a buffer that holds its group's `extent` of the file."""
    assert isinstance(tensor, MlxTensor)
    return tensor.form, tensor.offset - extent.start


def host_view(array: mx.array) -> NDArray[np.generic]:
    """The array's own memory, once it is computed. While the view lives, MLX cannot update the array in place."""
    mx.eval(array)
    return np.asarray(memoryview(array))


def download(array: mx.array) -> NDArray[np.float32]:
    return np.array(host_view(array.astype(mx.float32)), np.float32)


def gated(gates: mx.array, ups: mx.array, activation: str = "silu") -> mx.array:
    """By SiLU or GELU. In float32: in many models a few of these exceed float16."""
    gates = gates.astype(mx.float32)
    argument = gates * (1.59576912 + 0.0713548163 * gates * gates) if activation == "gelu" else gates
    return gates * mx.sigmoid(argument) * ups
