"""Writes a checkpoint's packed file, a few megabytes at a time. The file appears whole or not at all.

Until then it has another name, and the end of its header says how many bytes are surely on the disk, and
gives their checksum, so that packing can go on from there after an interruption.
"""

import errno
import functools
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from xxhash import xxh3_64

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.tensors import StoredTensor
from edge_rag.runtime.weights.disk import PAGE, whole_pages
from edge_rag.runtime.weights.layout import ROW_MULTIPLE, Layout, PackedTensor, file_size, group_extents
from edge_rag.runtime.weights.pack_file import CHECKSUM, Pack, checksum, header_for, open_pack, pack_size, pieces

PIECE_BYTES = 4 << 20
SAVED_EVERY = 128 << 20
_MARK = struct.Struct("<QQ")  # ends the header: an XXH3-64 of the saved tensors, and where they end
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
        saved, digest = _resumption(partial, header)
        if not saved:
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
                _write_tensors(file, saved or PAGE, digest, checkpoint, layout, encode, progress or (lambda *_: None))
                _write_checksums(file, layout)
                _mark(file, 0, 0)
                os.fsync(file.fileno())
            partial.replace(path)
        except BaseException as error:
            # What is saved is kept for the next try, unless it is what filled the disk.
            if isinstance(error, OSError) or not _read_mark(partial, header)[1]:
                partial.unlink(missing_ok=True)
            raise
        if packed := open_pack(path, checkpoint, layout):
            return packed
    raise ModelFault(f"{path} changed while it was being written. Check the disk, and try again.")


def _for_kernels(machine: _engine.Machine, tensor: StoredTensor, place: PackedTensor) -> Iterable[NDArray[np.generic]]:
    return [tensor.floats()] if len(place.shape) == 1 else _packed_pieces(tensor, place.type, machine)


def _free(path: Path) -> int:
    """With what the packed file's earlier and unfinished forms take."""
    own = sum(file.stat().st_size for file in (path, path.with_suffix(".partial")) if file.exists())
    return own + shutil.disk_usage(path.parent).free


def _read_mark(partial: Path, header: bytes) -> tuple[int, int]:
    try:
        with partial.open("rb") as file:
            found, size = file.read(PAGE), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return 0, 0
    expected, saved = _MARK.unpack(found.ljust(PAGE, b"\0")[-_MARK.size :])
    return (expected, saved) if found.startswith(header[: -_MARK.size]) and PAGE < saved <= size else (0, 0)


def _resumption(partial: Path, header: bytes) -> tuple[int, xxh3_64]:
    """How many bytes can be kept, and their checksum so far. The finished file's checksums will vouch for them."""
    expected, saved = _read_mark(partial, header)
    digest = xxh3_64()
    if saved:
        with partial.open("rb") as file:
            for start in range(file.seek(PAGE), saved, PIECE_BYTES):
                digest.update(file.read(min(PIECE_BYTES, saved - start)))
    return (saved, digest) if digest.intdigest() == expected else (0, xxh3_64())


def _mark(file: BinaryIO, digest: int, saved: int) -> None:
    """The bytes reach the disk before the mark that vouches for them."""
    position = file.tell()
    file.flush()
    os.fsync(file.fileno())
    file.seek(PAGE - _MARK.size)
    file.write(_MARK.pack(digest, saved))
    file.flush()
    file.seek(position)


def _write_tensors(
    file: BinaryIO,
    saved: int,
    digest: xxh3_64,
    checkpoint: Checkpoint,
    layout: Layout,
    encode: Encoder,
    progress: Progress,
) -> None:
    total = file_size(layout)
    file.truncate(file.seek(saved))
    progress(saved, total)
    for name, place in layout.items():
        if place.offset < saved:
            continue
        file.write(padding := bytes(place.offset - file.tell()))
        digest.update(padding)
        for piece in encode(checkpoint.tensors[name], place):
            file.write(piece.data)
            digest.update(piece.data)
            progress(file.tell(), total)
        if file.tell() - saved >= SAVED_EVERY:
            _mark(file, digest.intdigest(), saved := file.tell())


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
