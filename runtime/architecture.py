"""Llama, Mistral, Qwen2, Qwen3 and DeepSeek: one decoder, written against the operations of any back end."""

from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.config import Latent, ModelConfig

Rows = TypeVar("Rows")

EMBEDDING = "token_embd.weight"
ATTENTION_NORM = "attn_norm.weight"
FINAL_NORM = "output_norm.weight"
ROUTER = "ffn_gate_inp.weight"
ROUTER_BIAS = "exp_probs_b.bias"
EXPERT_MATRICES = ("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight")
LATENT_EPSILON = 1e-6  # whatever the model's own is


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


class MixtureOperations(Operations[Rows], Protocol[Rows]):
    """What models with experts or latent attention need besides."""

    def latent_norm(self, x: Rows, weight: str) -> Rows:
        """RMS norm with LATENT_EPSILON."""

    def head_linear(self, x: Rows, weight: str) -> Rows:
        """Multiply each head's share of a row by that head's share of the matrix's rows."""

    def attend_latent(self, queries: Rows, keys: Rows, latent_queries: Rows, latents: Rows) -> Rows:
        """As `attend`, with one KV head whose values are the latents. These are also the rest of each key.

        A score is `Latent.score_scale` times the sum of query . key and latent query . latent.
        """

    def add_experts(self, x: Rows, inputs: Rows, router_logits: Rows) -> Rows:
        """Route each token as `Mixture` says, and add its experts' weighted results to x. It ends a layer."""


def layer(ops: MixtureOperations[Rows], config: ModelConfig, x: Rows, sparse: bool = False) -> Rows:
    normed = ops.norm(x, ATTENTION_NORM)
    attended = _latent_attention(ops, config.latent, normed) if config.latent else _attention(ops, config, normed)
    x = ops.add(x, *ops.linear(attended, "attn_output.weight"))

    if not (sparse and config.mixture):
        return ops.add(x, _feed_forward(ops, ops.norm(x, "ffn_norm.weight"), "ffn_{}.weight"))
    normed, router_logits = router(ops, x)
    if config.mixture.shared_feed_forward:
        x = ops.add(x, _feed_forward(ops, normed, "ffn_{}_shexp.weight"))
    return ops.add_experts(x, normed, router_logits)


def router(ops: Operations[Rows], x: Rows) -> tuple[Rows, Rows]:
    """The experts' input, and the logits by which they are chosen."""
    normed = ops.norm(x, "ffn_norm.weight")
    return normed, ops.linear(normed, ROUTER)[0]


def _attention(ops: Operations[Rows], config: ModelConfig, x: Rows) -> Rows:
    q, k, v = ops.linear(x, "attn_q.weight", "attn_k.weight", "attn_v.weight")
    if config.attention_bias:
        q, k, v = ops.bias(q, "attn_q.bias"), ops.bias(k, "attn_k.bias"), ops.bias(v, "attn_v.bias")
    if config.qk_norm:
        q, k = ops.norm(q, "attn_q_norm.weight"), ops.norm(k, "attn_k_norm.weight")
    return ops.attend(ops.rope(q), ops.rope(k), v)


def _latent_attention(ops: MixtureOperations[Rows], latent: Latent, x: Rows) -> Rows:
    """Keys and values are never expanded: queries are taken into the latents' space, and results out of it."""
    latents, k = ops.linear(x, "attn_kv_a.weight", "attn_k_rope.weight")
    latents = ops.latent_norm(latents, "attn_kv_a_norm.weight")
    if latent.query_rank:
        x = ops.latent_norm(ops.linear(x, "attn_q_a.weight")[0], "attn_q_a_norm.weight")
    plain, q = ops.linear(x, "attn_q_plain.weight", "attn_q_rope.weight")
    attended = ops.attend_latent(ops.rope(q), ops.rope(k), ops.head_linear(plain, "attn_k_b.weight"), latents)
    return ops.head_linear(attended, "attn_v_b.weight")


def _feed_forward(ops: Operations[Rows], x: Rows, pattern: str) -> Rows:
    return ops.linear(ops.gated_linear(x, pattern.format("gate"), pattern.format("up")), pattern.format("down"))[0]


def head(ops: Operations[Rows], config: ModelConfig, x: Rows) -> Rows:
    return ops.linear(ops.norm(x, FINAL_NORM), head_weight(config))[0]


def head_weight(config: ModelConfig) -> str:
    return EMBEDDING if config.tied_head else "output.weight"


def layer_prefix(index: int) -> str:
    return f"blk.{index}."


def expert_prefix(layer: int, expert: int) -> str:
    return f"blk.{layer}.exp.{expert}."


def rotations(config: ModelConfig, start: int, count: int) -> NDArray[np.float32]:
    """For each position, the cosines of a head's pairs and then their sines."""
    angles = np.outer(np.arange(start, start + count), config.rope_frequencies)
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * config.rope_magnitude, np.float32)
