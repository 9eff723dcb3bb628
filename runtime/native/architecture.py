"""Llama, Mistral, Qwen2 and Qwen3: one decoder, written against the operations of any back end."""

from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.config import ModelConfig

Rows = TypeVar("Rows")

EMBEDDING = "token_embd.weight"
FINAL_NORM = "output_norm.weight"


class Operations(Protocol[Rows]):
    """What a back end does to a row for each token. Weights go by their GGUF names, less the layer's prefix.

    `bias`, `rope` and `add` may overwrite their first argument.
    """

    def norm(self, x: Rows, weight: str) -> Rows:
        """RMS norm of each run of the weight's length: a whole row, or each head."""

    def linear(self, x: Rows, *weights: str) -> list[Rows]: ...
    def gated_linear(self, x: Rows, gate: str, up: str) -> Rows: ...
    def bias(self, x: Rows, weight: str) -> Rows: ...
    def rope(self, x: Rows) -> Rows: ...
    def attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        """Append the keys and values to the layer's cache, and attend to it causally."""

    def add(self, x: Rows, other: Rows) -> Rows: ...


def layer(ops: Operations[Rows], config: ModelConfig, x: Rows) -> Rows:
    q, k, v = ops.linear(ops.norm(x, "attn_norm.weight"), "attn_q.weight", "attn_k.weight", "attn_v.weight")
    if config.attention_bias:
        q, k, v = ops.bias(q, "attn_q.bias"), ops.bias(k, "attn_k.bias"), ops.bias(v, "attn_v.bias")
    if config.qk_norm:
        q, k = ops.norm(q, "attn_q_norm.weight"), ops.norm(k, "attn_k_norm.weight")
    attended = ops.attend(ops.rope(q), ops.rope(k), v)
    x = ops.add(x, *ops.linear(attended, "attn_output.weight"))

    gated = ops.gated_linear(ops.norm(x, "ffn_norm.weight"), "ffn_gate.weight", "ffn_up.weight")
    return ops.add(x, *ops.linear(gated, "ffn_down.weight"))


def head(ops: Operations[Rows], config: ModelConfig, x: Rows) -> Rows:
    return ops.linear(ops.norm(x, FINAL_NORM), head_weight(config))[0]


def head_weight(config: ModelConfig) -> str:
    return EMBEDDING if config.tied_head else "output.weight"


def layer_prefix(index: int) -> str:
    return f"blk.{index}."


def rotations(config: ModelConfig, start: int, count: int) -> NDArray[np.float32]:
    """For each position, the cosines of a head's pairs and then their sines."""
    angles = np.outer(np.arange(start, start + count), config.rope_frequencies)
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * config.rope_magnitude, np.float32)
