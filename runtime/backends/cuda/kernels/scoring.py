"""KVzip's measure of a cached row: the largest attention that any query gives it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.attention import LEAST, LOG2_E, key_products, scaled_queries, softmax_step
from edge_rag.runtime.backends.cuda.kernels.cache import ANY_ALIGNMENT, LayerCache
from edge_rag.runtime.backends.cuda.kernels.launching import carve, current_tiles, parts, power_of_two


def score(
    queries: Tensor,
    cache: LayerCache,
    scale: float,
    weights: Tensor,
    sinks: int,
    window_back: int,
    own_back: int,
    scores: Tensor,
    workspace: Tensor,
) -> None:
    """Raise each of `scores` [query heads, window] to the most attention, times its token's weight, that its row gets.

    The window starts `window_back` rows before a head's length. A query sees the first `sinks` rows, the window,
    and the rows from `own_back` before the length up to its own.
    """
    tile, size, tokens, (heads, window) = current_tiles().scoring, cache.keys.shape[1], len(weights), scores.shape
    logs, _ = carve(workspace, torch.float32, heads, tokens)
    operands = queries, queries.stride(0), cache.keys, cache.key_scales, cache.starts, cache.lengths, logs
    counts = scale * LOG2_E, tokens, window_back, window
    shape = heads // len(cache.starts), size, min(power_of_two(size), tile.columns), tile.tokens, tile.rows
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    _log_totals[parts(tokens, tile.tokens), heads](*operands, *counts, sinks, own_back, *shape, **options)
    _largest[parts(window, tile.rows), heads](*operands, *counts, weights, scores, scores.stride(0), *shape, **options)


@triton.jit(
    do_not_specialize=["tokens", "window_back", "window", "sinks", "own_back"],
    do_not_specialize_on_alignment=ANY_ALIGNMENT,
)
def _log_totals(
    queries,
    query_stride,
    keys,
    key_scales,
    starts,
    lengths,
    logs,
    scale,
    tokens,
    window_back,
    window,
    sinks,
    own_back,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The logarithm of each softmax's denominator. The three runs of rows are counted through as one."""
    first_token, head = tl.program_id(0) * TOKENS, tl.program_id(1)
    start, length = tl.load(starts + head // GROUP).to(tl.int64), tl.load(lengths + head // GROUP)
    token = tl.minimum(first_token + tl.arange(0, TOKENS), tokens - 1)
    queries += token.to(tl.int64) * query_stride + head * SIZE
    held = scaled_queries(queries, scale, 0, SIZE, DEPTH)

    sinks = tl.minimum(sinks, length - window_back)
    earlier = sinks + window + own_back
    end = earlier + tl.minimum(first_token + TOKENS, tokens)
    top, total = tl.full((TOKENS,), LEAST, tl.float32), tl.full((TOKENS,), 0, tl.float32)
    for first in range(0, end, ROWS):
        seen = first + tl.arange(0, ROWS)
        skipped = tl.where(seen < sinks + window, length - window_back - sinks, length - earlier)
        row = start + seen + tl.where(seen < sinks, 0, skipped)
        products = key_products(queries, held, scale, keys, key_scales, row, seen < end, SIZE, DEPTH)
        products = tl.where(seen[None, :] <= (earlier + token)[:, None], products, -float("inf"))
        _, _, top, total = softmax_step(products, top, total)
    tl.store(logs + head * tokens + token, top + tl.log2(total), first_token + tl.arange(0, TOKENS) < tokens)


@triton.jit(
    do_not_specialize=["tokens", "window_back", "window", "score_stride"], do_not_specialize_on_alignment=ANY_ALIGNMENT
)
def _largest(
    queries,
    query_stride,
    keys,
    key_scales,
    starts,
    lengths,
    logs,
    scale,
    tokens,
    window_back,
    window,
    weights,
    scores,
    score_stride,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
):
    place, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    present = place < window
    row = tl.load(starts + head // GROUP).to(tl.int64) + tl.load(lengths + head // GROUP) - window_back + place
    largest = tl.full((TOKENS, ROWS), 0, tl.float32)
    for first in range(0, tokens, TOKENS):
        token = tl.minimum(first + tl.arange(0, TOKENS), tokens - 1)
        some = queries + token.to(tl.int64) * query_stride + head * SIZE
        held = scaled_queries(some, scale, 0, SIZE, DEPTH)
        products = key_products(some, held, scale, keys, key_scales, row, present, SIZE, DEPTH)
        shares = tl.exp2(tl.minimum(products - tl.load(logs + head * tokens + token)[:, None], 0.0))
        largest = tl.maximum(largest, shares * tl.load(weights + token)[:, None])
    scores += head * score_stride + place
    tl.store(scores, tl.maximum(tl.load(scores, present), tl.max(largest, 0)), present)
