"""Writes MLX's packed file, once, a few megabytes at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.mlx import affine
from edge_rag.runtime.backends.mlx.layout import KEPT_BITS, MlxTensor
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import Unsupported
from edge_rag.runtime.tensors import StoredTensor, unpacked
from edge_rag.runtime.weights import packing
from edge_rag.runtime.weights.layout import LINE, ROW_MULTIPLE, Layout, PackedTensor
from edge_rag.runtime.weights.pack_file import Pack, pack_size

_PIECE_VALUES = 1 << 18


def convert(
    path: Path,
    checkpoint: Checkpoint,
    layout: Layout,
    machine: _engine.Machine,
    progress: Callable[[int, int], None] | None,
) -> Pack:
    if packed := packing.pack(path, checkpoint, layout, machine, progress, partial(encoded, machine)):
        return packed
    needed = (pack_size(layout) + packing.SPARE_BYTES) / 1e6
    raise Unsupported(
        f"MLX needs its own copy of {checkpoint.name}, and so {needed:,.0f} MB free in {path.parent}. "
        "Make room, or use --device cpu."
    )


def encoded(machine: _engine.Machine, tensor: StoredTensor, place: PackedTensor) -> Iterator[NDArray[np.generic]]:
    """Scales and offsets follow all the codes, so those of one tensor are held until then."""
    assert isinstance(place, MlxTensor)
    form, columns = place.form, tensor.shape[-1]
    kind = place.type if form.bits else tensor.type.name
    scales, offsets = np.empty((2, tensor.rows, columns // form.group if form.bits else 0), form.precision)
    step = max(_PIECE_VALUES // columns // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    for start in range(0, tensor.rows, step):
        stop = min(start + step, tensor.rows)
        count = stop - start
        panels = np.empty(_engine.packed_bytes(kind, count, columns), np.uint8)
        machine.pack(tensor.type.name, kind, columns, tensor.read_rows(start, stop), panels)
        matrix = _engine.matrix(kind, count, columns, panels)
        piece: NDArray[np.generic]
        with np.errstate(all="ignore"):  # damaged weights are reported when they give no numbers
            if not form.bits:
                piece = unpacked(machine, matrix, range(count), columns).astype(form.precision)
            else:
                if kind in KEPT_BITS:
                    rows = affine.kept(kind, panels, columns)
                else:
                    rows = affine.rounded(unpacked(machine, matrix, range(count), columns), form.bits, form.precision)
                scales[start:stop], offsets[start:stop] = rows.scales[:count], rows.offsets[:count]
                piece = affine.bit_stream(rows.codes[:count], form.bits)
        yield piece

    for (*_, size), part in zip(form.parts, (np.empty(0), scales, offsets), strict=False):
        yield part.ravel()
        yield np.zeros(-size % LINE, np.uint8)
