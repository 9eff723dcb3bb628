"""What a checkpoint is, whatever its format, and the tensors that a configuration calls for."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, truncated, unsupported
from edge_rag.runtime.config import Latent, ModelConfig
from edge_rag.runtime.tensors import StoredTensor

LARGEST_HEAD = 1024
OTHER_ARCHITECTURE = "Choose a Llama, Mistral, Qwen2, Qwen3 or DeepSeek-V2 or V3, or have llama.cpp run a GGUF file."

Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    format: Literal["gguf", "safetensors"]
    files: tuple[Path, ...]  # those that hold weights
    config: ModelConfig
    # In the order in which a token meets them, under GGUF's names or those of the parts that splitting.py makes.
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


def expected_shapes(config: ModelConfig) -> Shapes:
    yield "token_embd.weight", (config.vocabulary, config.width)
    for index in range(config.layers):
        for name, shape in _layer_shapes(config, index):
            yield f"blk.{index}.{name}", shape
    yield "output_norm.weight", (config.width,)
    if not config.tied_head:
        yield "output.weight", (config.vocabulary, config.width)


def _layer_shapes(config: ModelConfig, index: int) -> Shapes:
    width, mixture = config.width, config.mixture
    yield "attn_norm.weight", (width,)
    yield from _latent_shapes(config, config.latent) if config.latent else _attention_shapes(config)
    yield "ffn_norm.weight", (width,)
    if mixture is None or index not in mixture.layers:
        yield from _feed_forward_shapes("ffn_{}.weight", width, config.feed_forward)
        return
    yield "ffn_gate_inp.weight", (mixture.experts, width)
    if mixture.biased:
        yield "exp_probs_b.bias", (mixture.experts,)
    if mixture.shared_feed_forward:
        yield from _feed_forward_shapes("ffn_{}_shexp.weight", width, mixture.shared_feed_forward)
    for expert in range(mixture.experts):
        yield from _feed_forward_shapes(f"exp.{expert}.ffn_{{}}.weight", width, mixture.feed_forward)


def _attention_shapes(config: ModelConfig) -> Shapes:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for name, rows in ("attn_q", queries), ("attn_k", keys), ("attn_v", keys):
        yield f"{name}.weight", (rows, config.width)
        if config.attention_bias:
            yield f"{name}.bias", (rows,)
    if config.qk_norm:
        yield "attn_q_norm.weight", (config.head_size,)
        yield "attn_k_norm.weight", (config.head_size,)
    yield "attn_output.weight", (config.width, queries)


def _latent_shapes(config: ModelConfig, latent: Latent) -> Shapes:
    width, heads = config.width, config.heads
    yield "attn_kv_a.weight", (latent.rank, width)
    yield "attn_k_rope.weight", (config.head_size, width)
    yield "attn_kv_a_norm.weight", (latent.rank,)
    if latent.query_rank:
        yield "attn_q_a.weight", (latent.query_rank, width)
        yield "attn_q_a_norm.weight", (latent.query_rank,)
    yield "attn_q_plain.weight", (heads * latent.key_size, latent.query_rank or width)
    yield "attn_q_rope.weight", (heads * config.head_size, latent.query_rank or width)
    yield "attn_k_b.weight", (heads * latent.rank, latent.key_size)
    yield "attn_v_b.weight", (heads * latent.value_size, latent.rank)
    yield "attn_output.weight", (width, heads * latent.value_size)


def _feed_forward_shapes(pattern: str, width: int, inner: int) -> Shapes:
    yield pattern.format("gate"), (inner, width)
    yield pattern.format("up"), (inner, width)
    yield pattern.format("down"), (width, inner)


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
