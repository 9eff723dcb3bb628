"""What a checkpoint is, whatever its format, and the tensors that a configuration calls for."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, truncated, unsupported
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.tensors import StoredTensor

LARGEST_HEAD = 1024


@dataclass(frozen=True)
class Checkpoint:
    name: str
    format: Literal["gguf", "safetensors"]
    files: tuple[Path, ...]  # those that hold weights
    config: ModelConfig
    tensors: dict[str, StoredTensor]  # under GGUF's names, in the order in which a token meets them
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


def check_head_size(path: Path, head_size: int) -> int:
    if head_size % 2 or not 0 < head_size <= LARGEST_HEAD:
        raise unsupported(path, f"attention heads of size {head_size}")
    return head_size


def check_extents(path: Path, tensors: Iterable[StoredTensor]) -> None:
    """The tensors of one file lie inside it and apart, so their total size is bounded by the file's."""
    extents = sorted((tensor.offset, tensor.offset + tensor.rows * tensor.row_bytes) for tensor in tensors)
    if any(end > start for (_, end), (start, _) in pairwise(extents)):
        raise damaged(path, "its tensors overlap")
    if extents and extents[-1][1] > path.stat().st_size:
        raise truncated(path)


def expected_shapes(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    width = config.width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer: dict[str, tuple[int, ...]] = {"attn_norm.weight": (width,)}
    for name, rows in ("attn_q", queries), ("attn_k", keys), ("attn_v", keys):
        layer[f"{name}.weight"] = (rows, width)
        if config.attention_bias:
            layer[f"{name}.bias"] = (rows,)
    if config.qk_norm:
        layer["attn_q_norm.weight"] = layer["attn_k_norm.weight"] = (config.head_size,)
    layer["attn_output.weight"] = (width, queries)
    layer["ffn_norm.weight"] = (width,)
    layer["ffn_gate.weight"] = layer["ffn_up.weight"] = (config.feed_forward, width)
    layer["ffn_down.weight"] = (width, config.feed_forward)

    yield "token_embd.weight", (config.vocabulary, width)
    for index in range(config.layers):
        for name, shape in layer.items():
            yield f"blk.{index}.{name}", shape
    yield "output_norm.weight", (width,)
    if not config.tied_head:
        yield "output.weight", (config.vocabulary, width)


def match_tensors(path: Path, config: ModelConfig, found: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Exactly the tensors that the configuration calls for. One that we would ignore changes the results."""
    if config.heads % config.kv_heads:
        raise damaged(path, f"its {config.heads} attention heads cannot share {config.kv_heads} KV heads")
    tensors = {}
    for name, shape in expected_shapes(config):
        if name not in found:
            raise damaged(path, f"the tensor {name} is missing")
        tensor = tensors[name] = found[name]
        if tensor.shape != shape:
            raise damaged(path, f"the tensor {name} has the shape {tensor.shape}, but its settings call for {shape}")
        if len(shape) == 1 and tensor.type.block_values > 1:
            raise unsupported(path, f"the type {tensor.type.name} for the vector {name}")
    for name in found:
        if name not in tensors:
            raise unsupported(path, f"the tensor {quoted(name)}")
    return tensors
