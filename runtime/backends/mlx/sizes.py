"""What the back end takes besides its weights. MLX itself is not imported."""

import numpy as np

from edge_rag.runtime.backends.cpu.experts import OBJECT_BYTES
from edge_rag.runtime.backends.cpu.head import HEAD_BATCH
from edge_rag.runtime.backends.engine import BATCH
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.weights.disk import PAGE

FEW_TOKENS = 8  # the most that Metal's attention kernel for decoding takes
SCORE_FLOATS = 1 << 20  # attention scores that are written out at once
_METAL_PAGE = 16 << 10  # which each array is rounded up to
_REHEARSED_TOKENS = 576  # the most that are scored in one batch


def kv_parts(config: ModelConfig, kv_type: str) -> list[tuple[str, int]]:
    """The type and length of each part of a row: its key, its value and, in 8 bits, a scale for each."""
    sizes = config.head_size, config.value_size
    return (
        [("float16", size) for size in sizes]
        if kv_type == "f16"
        else [*(("int8", size) for size in sizes), *[("float32", 1)] * 2]
    )


def kv_row_bytes(config: ModelConfig, kv_type: str) -> int:
    return sum(np.dtype(kind).itemsize * size for kind, size in kv_parts(config, kv_type))


def kv_bytes(config: ModelConfig, context: int, kv_type: str) -> int:
    rounding = len(kv_parts(config, kv_type)) * _METAL_PAGE
    return config.layers * config.kv_heads * (context * kv_row_bytes(config, kv_type) + rounding)


def device_scratch_bytes(config: ModelConfig, context: int, pass_tokens: int) -> int:
    """An upper bound on MLX's other arrays. Metal keeps all of a batch's until it is done, so none counts as reused."""
    row = 8 * config.width + 6 * (config.heads + 2 * config.kv_heads) * config.head_size + 6 * config.feed_forward
    for_pass = 3 * config.width
    if latent := config.latent:
        row += 4 * (latent.rank + latent.query_rank)
        row += config.heads * (8 * latent.rank + 2 * (latent.key_size + latent.value_size))
    padding = 0
    if mixture := config.mixture:
        row += 6 * (mixture.shared_feed_forward + mixture.feed_forward) + 4 * config.width
        for_pass += 4 * config.width + 10 * mixture.experts
        padding = PAGE * len(mixture.layers) * mixture.experts
    # A layer's keys and values are copied when they grow, and widened where attention is not fused.
    cached = 3 * context * config.kv_heads * (config.head_size + config.value_size)
    scores = 4 * max(SCORE_FLOATS, config.heads * context)
    logits = 5 * FEW_TOKENS * config.vocabulary
    # Scoring repeats a chunk of at most a seventh of the context, after a short request.
    batch = max(min(BATCH, pass_tokens), min(_REHEARSED_TOKENS, context // 7 + 64))
    return 4 * (max(batch * row + cached + scores, logits) + pass_tokens * for_pass) + padding


def host_scratch_bytes(config: ModelConfig, pass_tokens: int) -> int:
    """The logits that a caller gets, the states that an observer does, and the objects that name experts."""
    experts = len(config.mixture.layers) * config.mixture.experts if config.mixture else 0
    return 4 * ((HEAD_BATCH + FEW_TOKENS) * config.vocabulary + pass_tokens * config.width) + OBJECT_BYTES * experts
