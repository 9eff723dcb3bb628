"""What a checkpoint is, whatever its format."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

from edge_rag.runtime.checkpoint.settings import Settings, damaged, truncated
from edge_rag.runtime.graph import Graph
from edge_rag.runtime.tensors import StoredTensor


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    format: Literal["gguf", "safetensors"]
    files: tuple[Path, ...]  # those that hold weights
    graph: Graph
    # In the order in which a token meets them, under the graph's names.
    tensors: dict[str, StoredTensor]
    fingerprint: str  # changes when any file that decides the weights or the configuration does
    settings: Settings  # GGUF's metadata, or config.json


def fingerprint(files: Iterable[Path], headers: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for file in files:
        status = file.stat()
        digest.update(os.fsencode(file.resolve()) + f"\0{status.st_size}\0{status.st_mtime_ns}\0".encode())
    for header in headers:
        digest.update(header)
    return digest.hexdigest()[:32]


def check_extents(path: Path, tensors: Iterable[StoredTensor]) -> None:
    """The tensors of one file lie inside it and apart, so their total size is bounded by the file's."""
    extents = sorted((tensor.offset, tensor.offset + tensor.rows * tensor.row_bytes) for tensor in tensors)
    if any(end > start for (_, end), (start, _) in pairwise(extents)):
        raise damaged(path, "its tensors overlap")
    if extents and extents[-1][1] > path.stat().st_size:
        raise truncated(path)
