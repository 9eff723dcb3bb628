"""The packed weights' cache file: its name, its header, and loading it.

The first page is the header: MAGIC, a little-endian 32-bit version, and a SHA-256 of the checkpoint's
fingerprint and the layout. The tensors follow where `plan_layout` puts them. Loading is a map, with no work.
"""

import hashlib
import os
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.native.layout import PAGE, Layout, effective_quantization, file_size
from edge_rag.runtime.native.memory import map_file

MAGIC = b"edge-rag weights"
VERSION = 1


class PackedWeights:
    def __init__(self, layout: Layout, memory: NDArray[np.uint8]) -> None:
        self.layout = layout
        self._memory = memory

    def __getitem__(self, name: str) -> _engine.Weight:
        tensor = self.layout[name]
        packed = self._memory[tensor.offset : tensor.offset + tensor.size]
        if len(tensor.shape) == 1:
            return _engine.vector(packed.view(np.float32))
        return _engine.matrix(tensor.type, tensor.shape[0], tensor.shape[1], packed)


def packed_path(checkpoint: Checkpoint, cache_folder: Path, quantize: str = "q4") -> Path:
    """The name follows where the checkpoint is and not its contents, so a changed one replaces its old pack."""
    place = hashlib.sha256(os.fsencode(os.path.abspath(checkpoint.files[0]))).hexdigest()[:12]
    label = re.sub(r"[^A-Za-z0-9._-]+", "-", checkpoint.name)[:64].lstrip(".-") or "model"
    return cache_folder / f"{label}-{place}-{effective_quantization(checkpoint, quantize)}.pack"


def header_for(checkpoint: Checkpoint, layout: Layout) -> bytes:
    digest = hashlib.sha256(repr((checkpoint.fingerprint, layout)).encode()).digest()
    return (MAGIC + struct.pack("<I", VERSION) + digest).ljust(PAGE, b"\0")


def open_pack(path: Path, checkpoint: Checkpoint, layout: Layout) -> PackedWeights | None:
    """None if the file is missing, stale or cut short."""
    try:
        file = path.open("rb", buffering=0)
    except FileNotFoundError:
        return None
    with file:
        header = file.read(PAGE)
        if header.startswith(MAGIC) and int.from_bytes(header[len(MAGIC) :][:4], "little") > VERSION:
            raise ModelFault(f"{path} was packed by a newer edge-rag. Upgrade, or delete the file to pack it again.")
        if header != header_for(checkpoint, layout) or os.fstat(file.fileno()).st_size != file_size(layout):
            return None
        return PackedWeights(layout, map_file(file.fileno()))
