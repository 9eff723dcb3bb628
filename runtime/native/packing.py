"""Writes a checkpoint's packed file, a few megabytes at a time. The file appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.native.layout import Layout, file_size
from edge_rag.runtime.native.pack_file import PackedWeights, header_for, open_pack
from edge_rag.runtime.tensors import StoredTensor

PIECE_BYTES = 16 << 20
ROW_MULTIPLE = 64  # the kernels pad a matrix to this, so only a tensor's last piece may have fewer


def pack(
    path: Path,
    checkpoint: Checkpoint,
    layout: Layout,
    machine: _engine.Machine,
    progress: Callable[[int, int], None] | None,
) -> PackedWeights:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Whoever holds the lock owns the partial file, so one that a killed process left is simply replaced.
    with FileLock(path.with_suffix(".lock")):
        if packed_meanwhile := open_pack(path, checkpoint, layout):
            return packed_meanwhile
        partial = path.with_suffix(".partial")
        try:
            path.unlink(missing_ok=True)
            partial.unlink(missing_ok=True)
            _require_space(path.parent, file_size(layout))
            _write(partial, checkpoint, layout, machine, progress or (lambda done, total: None))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if weights := open_pack(path, checkpoint, layout):
            return weights
    raise ModelFault(f"{path} changed while it was being written. Check the disk, and try again.")


def unpacked(tensor: StoredTensor, machine: _engine.Machine) -> NDArray[np.float32]:
    """A whole tensor as floats."""
    rows, columns = tensor.rows, tensor.shape[-1]
    packed = np.concatenate(list(_packed_pieces(tensor, tensor.type.name, machine)))
    values = np.empty((rows, columns), np.float32)
    machine.read_rows(_engine.matrix(tensor.type.name, rows, columns, packed), range(rows), values)
    return values.reshape(tensor.shape)


def _require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(errno.ENOSPC, f"the model needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free", folder)


def _write(
    path: Path, checkpoint: Checkpoint, layout: Layout, machine: _engine.Machine, progress: Callable[[int, int], None]
) -> None:
    total = file_size(layout)
    progress(0, total)
    with path.open("wb") as file:
        file.write(header_for(checkpoint, layout))
        for name, place in layout.items():
            tensor = checkpoint.tensors[name]
            file.write(bytes(place.offset - file.tell()))
            is_vector = len(place.shape) == 1
            for piece in [unpacked(tensor, machine)] if is_vector else _packed_pieces(tensor, place.type, machine):
                file.write(piece.data)
                progress(file.tell(), total)
        file.flush()
        os.fsync(file.fileno())


def _packed_pieces(tensor: StoredTensor, kind: str, machine: _engine.Machine) -> Iterator[NDArray[np.uint8]]:
    columns = tensor.shape[-1]
    step = max(PIECE_BYTES // tensor.row_bytes // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    for start in range(0, tensor.rows, step):
        source = tensor.read_rows(start, min(start + step, tensor.rows))
        packed = np.empty(_engine.packed_bytes(kind, len(source), columns), np.uint8)
        machine.pack(tensor.type.name, kind, columns, source, packed)
        yield packed
