"""The packed weights' cache file: its name, its header, and opening it.

The first page is the header: MAGIC, a little-endian 32-bit version, and a SHA-256 of the checkpoint's
fingerprint and the layout. The tensors follow where `plan_layout` puts them. From the next page on come the
checksums: a little-endian XXH3-64 of each of `pieces`.
"""

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.weights.disk import PAGE, DiskFile, whole_pages
from edge_rag.runtime.weights.layout import Layout, effective_quantization, file_size, group_extents

MAGIC = b"edge-rag weights"
VERSION = 2
CHECKED_BYTES = 8 << 20
CHECKSUM = np.dtype("<u8")


class DamagedPack(ModelFault):
    pass


def pieces(extent: range) -> Iterator[range]:
    """The parts of a group that are read and checked at once."""
    return (extent[start : start + CHECKED_BYTES] for start in range(0, len(extent), CHECKED_BYTES))


def checksum(data: NDArray[np.uint8]) -> int:
    return xxh3_64_intdigest(data.data)


def pack_size(layout: Layout) -> int:
    count = sum(-(-len(extent) // CHECKED_BYTES) for extent in group_extents(layout).values())
    return whole_pages(file_size(layout)) + count * CHECKSUM.itemsize


def packed_path(checkpoint: Checkpoint, cache_folder: Path, quantize: str = "q4") -> Path:
    """The name follows where the checkpoint is and not its contents, so a changed one replaces its old pack."""
    label = re.sub(r"[^A-Za-z0-9._-]+", "-", checkpoint.name)[:64].lstrip(".-") or "model"
    return cache_folder / f"{label}-{place_of(checkpoint.files[0])}-{effective_quantization(checkpoint, quantize)}.pack"


def prepared_files(first_file: Path, cache_folder: Path) -> list[Path]:
    """A model's packs, finished or not, and whatever is named after them."""
    return [file for file in cache_folder.glob(f"*-{place_of(first_file)}[-.]*") if file.suffix != ".lock"]


def place_of(first_file: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.abspath(first_file))).hexdigest()[:12]


def header_for(checkpoint: Checkpoint, layout: Layout) -> bytes:
    digest = hashlib.sha256(repr((checkpoint.fingerprint, layout)).encode()).digest()
    return (MAGIC + struct.pack("<I", VERSION) + digest).ljust(PAGE, b"\0")


class Pack:
    """An open file whose header and size are right."""

    def __init__(self, file: DiskFile, layout: Layout, checksums: NDArray[np.uint64]) -> None:
        self.file = file
        starts = (piece.start for extent in group_extents(layout).values() for piece in pieces(extent))
        self._unchecked = dict(zip(starts, checksums.tolist(), strict=True))

    def check(self, piece: range, data: NDArray[np.uint8]) -> None:
        """Each piece is checked the first time that it is read."""
        expected = self._unchecked.get(piece.start)
        if expected is not None and checksum(data[: len(piece)]) != expected:
            raise self.damaged()
        self._unchecked.pop(piece.start, None)

    def damaged(self) -> DamagedPack:
        """Delete the file, unless another process has replaced it, and return the error to raise."""
        path = self.file.path
        try:
            if os.path.samestat(os.fstat(self.file.fileno()), path.stat()):
                path.unlink()
        except FileNotFoundError:
            pass
        except OSError:
            return DamagedPack(f"The prepared weights in {path} are damaged. Delete the file, and run again.")
        return DamagedPack(f"The prepared weights in {path} were damaged and have been deleted. Run again.")


def open_pack(path: Path, checkpoint: Checkpoint, layout: Layout) -> Pack | None:
    """None if the file is missing, stale or cut short."""
    try:
        file = DiskFile(path)
    except FileNotFoundError:
        return None
    header = _read(file, 0, min(PAGE, file.size)).tobytes()
    if header == header_for(checkpoint, layout) and file.size == pack_size(layout):
        end = whole_pages(file_size(layout))
        return Pack(file, layout, _read(file, end, file.size - end).view(CHECKSUM))
    file.close()
    if header.startswith(MAGIC) and int.from_bytes(header[len(MAGIC) :][:4], "little") > VERSION:
        raise ModelFault(f"{path} was packed by a newer edge-rag. Upgrade, or delete the file to pack it again.")
    return None


def _read(file: DiskFile, offset: int, size: int) -> NDArray[np.uint8]:
    data = np.empty(size, np.uint8)
    file.read(offset, data)
    return data
