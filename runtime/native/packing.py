"""Writes a checkpoint's packed file, a few megabytes at a time. The file appears whole or not at all.

Until then it has another name, and the end of its header says how many bytes are surely on the disk, so
that packing can go on from there after an interruption.
"""

import errno
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.native.disk import PAGE, whole_pages
from edge_rag.runtime.native.layout import ROW_MULTIPLE, Layout, PackedTensor, file_size, group_extents
from edge_rag.runtime.native.pack_file import CHECKSUM, Pack, checksum, header_for, open_pack, pack_size, pieces
from edge_rag.runtime.tensors import StoredTensor

PIECE_BYTES = 4 << 20
SAVED_EVERY = 128 << 20
_MARK = PAGE - 8  # where the count of saved bytes is
SPARE_BYTES = 1_000_000_000  # a copy that we can do without never takes the last of a disk

Progress = Callable[[int, int], None]
# A tensor's bytes in the file, a piece at a time.
Encoder = Callable[[StoredTensor, PackedTensor], Iterable[NDArray[np.generic]]]


def pack(
    path: Path,
    checkpoint: Checkpoint,
    layout: Layout,
    machine: _engine.Machine,
    progress: Progress | None,
    encode: Encoder | None = None,
) -> Pack | None:
    """For the CPU, without `encode`. None for a GGUF file that there is no room to copy: that can be read as it is."""
    encode = encode or functools.partial(_for_kernels, machine)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Whoever holds the lock owns the partial file.
    with FileLock(path.with_suffix(".lock")):
        if packed_meanwhile := open_pack(path, checkpoint, layout):
            return packed_meanwhile
        partial, header = path.with_suffix(".partial"), header_for(checkpoint, layout)
        path.unlink(missing_ok=True)
        if not (saved := _saved_bytes(partial, header)):
            partial.unlink(missing_ok=True)
        if (free := _free(path)) < pack_size(layout) + (SPARE_BYTES if checkpoint.format == "gguf" else 0):
            if checkpoint.format == "gguf":
                partial.unlink(missing_ok=True)
                return None
            needs = f"the model needs {pack_size(layout) / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
            raise OSError(errno.ENOSPC, needs, path.parent)
        try:
            with partial.open("r+b" if saved else "w+b") as file:
                file.write(b"" if saved else header)
                _write_tensors(file, saved or PAGE, checkpoint, layout, encode, progress or (lambda done, total: None))
                _write_checksums(file, layout)
                _mark(file, 0)
                os.fsync(file.fileno())
            partial.replace(path)
        except BaseException as error:
            # What is saved is kept for the next try, unless it is what filled the disk.
            if isinstance(error, OSError) or not _saved_bytes(partial, header):
                partial.unlink(missing_ok=True)
            raise
        if packed := open_pack(path, checkpoint, layout):
            return packed
    raise ModelFault(f"{path} changed while it was being written. Check the disk, and try again.")


def unpacked(tensor: StoredTensor, machine: _engine.Machine) -> NDArray[np.float32]:
    """A whole tensor as floats."""
    rows, columns = tensor.rows, tensor.shape[-1]
    packed = np.concatenate(list(_packed_pieces(tensor, tensor.type.name, machine)))
    values = np.empty((rows, columns), np.float32)
    machine.read_rows(_engine.matrix(tensor.type.name, rows, columns, packed), range(rows), values)
    return values.reshape(tensor.shape)


def _for_kernels(machine: _engine.Machine, tensor: StoredTensor, place: PackedTensor) -> Iterable[NDArray[np.generic]]:
    return [unpacked(tensor, machine)] if len(place.shape) == 1 else _packed_pieces(tensor, place.type, machine)


def _free(path: Path) -> int:
    """With what the packed file's earlier and unfinished forms take."""
    own = sum(file.stat().st_size for file in (path, path.with_suffix(".partial")) if file.exists())
    return own + shutil.disk_usage(path.parent).free


def _saved_bytes(partial: Path, header: bytes) -> int:
    try:
        with partial.open("rb") as file:
            found, size = file.read(PAGE), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return 0
    saved = int.from_bytes(found[_MARK:], "little")
    return saved if found[:_MARK] == header[:_MARK] and PAGE < saved <= size else 0


def _mark(file: BinaryIO, saved: int) -> None:
    """The bytes reach the disk before the mark that vouches for them."""
    position = file.tell()
    file.flush()
    os.fsync(file.fileno())
    file.seek(_MARK)
    file.write(saved.to_bytes(8, "little"))
    file.flush()
    file.seek(position)


def _write_tensors(
    file: BinaryIO, saved: int, checkpoint: Checkpoint, layout: Layout, encode: Encoder, progress: Progress
) -> None:
    total = file_size(layout)
    file.truncate(file.seek(saved))
    progress(saved, total)
    for name, place in layout.items():
        if place.offset < saved:
            continue
        file.write(bytes(place.offset - file.tell()))
        for piece in encode(checkpoint.tensors[name], place):
            file.write(piece.data)
            progress(file.tell(), total)
        if file.tell() - saved >= SAVED_EVERY:
            _mark(file, saved := file.tell())


def _write_checksums(file: BinaryIO, layout: Layout) -> None:
    checksums = []
    for extent in group_extents(layout).values():
        file.seek(extent.start)
        checksums += [checksum(np.frombuffer(file.read(len(piece)), np.uint8)) for piece in pieces(extent)]
    file.seek(whole_pages(file_size(layout)))
    file.write(np.array(checksums, CHECKSUM).data)


def _packed_pieces(tensor: StoredTensor, kind: str, machine: _engine.Machine) -> Iterator[NDArray[np.uint8]]:
    columns = tensor.shape[-1]
    step = max(PIECE_BYTES // tensor.row_bytes // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    for start in range(0, tensor.rows, step):
        source = tensor.read_rows(start, min(start + step, tensor.rows))
        packed = np.empty(_engine.packed_bytes(kind, len(source), columns), np.uint8)
        machine.pack(tensor.type.name, kind, columns, source, packed)
        yield packed
