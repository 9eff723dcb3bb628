"""How each tensor is held for MLX, and where it lies in MLX's packed file. MLX itself is not imported.

A quantized matrix is three arrays, each starting on a line: its codes as one stream of bits for each row, and a scale
and an offset for each group of columns. Scales, offsets and unquantized matrices have the type that products are
computed in, or MLX would convert them again for every token.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import Unsupported
from edge_rag.runtime.graph import EMBEDDING, ROUTER
from edge_rag.runtime.head import factors
from edge_rag.runtime.weights.disk import PAGE
from edge_rag.runtime.weights.layout import LINE, Layout, PackedTensor, experts_alike, group_of, plan_layout
from edge_rag.runtime.weights.pack_file import packed_path

Precision = Literal["float16", "float32"]

GROUP = 32  # the fewest columns that MLX lets share a scale
# These keep their codes. IQ4's stand for the entries of a table, which are bytes.
KEPT_BITS = {"Q4_0": 4, "Q4_1": 4, "Q4_K": 4, "Q5_0": 5, "Q5_1": 5, "Q5_K": 5, "Q8_0": 8, "IQ4_NL": 8, "IQ4_XS": 8}
# These have a scale for every 16 columns, so they are rounded again, with two bits more.
WIDENED_BITS = {"Q2_K": 4, "Q3_K": 5, "Q6_K": 8}


@dataclass(frozen=True)
class Form:
    """With no `bits`, plain floats."""

    shape: tuple[int, ...]
    precision: Precision
    bits: int = 0
    group: int = GROUP

    @property
    def parts(self) -> list[tuple[str, tuple[int, ...], int]]:
        """Each array's type, shape and bytes."""
        arrays: list[tuple[str, tuple[int, ...]]] = [(self.precision, self.shape)]
        if self.bits:
            rows, columns = self.shape
            arrays = [
                ("uint32", (rows, columns * self.bits // 32)),
                *[(self.precision, (rows, columns // self.group))] * 2,
            ]
        return [(kind, shape, np.dtype(kind).itemsize * math.prod(shape)) for kind, shape in arrays]

    @property
    def size(self) -> int:
        return sum(whole_lines(size) for *_, size in self.parts)


@dataclass(frozen=True)
class MlxTensor(PackedTensor):
    """`type` is what the CPU would hold, and is converted to `form`."""

    form: Form


def whole_lines(size: int) -> int:
    return size + -size % LINE


def mlx_path(checkpoint: Checkpoint, cache_folder: Path, quantize: str, precision: Precision) -> Path:
    """Beside the CPU's packed file, whose header, version and checksums it has."""
    path = packed_path(checkpoint, cache_folder, quantize)
    return path.with_name(f"{path.stem}-mlx-{precision}.pack")


def mlx_layout(checkpoint: Checkpoint, quantize: str, precision: Precision) -> Layout:
    """The weights are those that the CPU runs. Input rows are read from the checkpoint, so their table is left out."""
    layout: Layout = {}
    offset, previous_group = PAGE, ""
    if not experts_alike(source := plan_layout(checkpoint, quantize)):
        raise Unsupported("MLX needs a layer's experts in one type, and this model's differ. Use --device cpu.")
    for name, tensor in source.items():
        if name == EMBEDDING != checkpoint.graph.head_weight:
            continue
        form = _form_of(name, tensor, precision)
        if (group := group_of(name)) != previous_group:
            offset += -offset % PAGE
        layout[name] = MlxTensor(tensor.type, tensor.shape, offset, form.size, form)
        offset, previous_group = offset + form.size, group
    return layout


def _form_of(name: str, tensor: PackedTensor, precision: Precision) -> Form:
    if len(tensor.shape) == 1 or name.endswith(ROUTER):
        return Form(tensor.shape, "float32")
    return Form(tensor.shape, precision, (KEPT_BITS | WIDENED_BITS).get(tensor.type, 0))


def arc_forms(vocabulary: int, width: int, precision: Precision) -> tuple[Form, Form]:
    """A compressed head's residual and its low-rank factors."""
    residual = Form((vocabulary, factors.padded_width(width)), precision, 4, factors.GROUP)
    return residual, Form((vocabulary, factors.RANK), precision, 8)
