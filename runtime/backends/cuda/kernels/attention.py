"""Causal attention over a cache whose heads have different lengths, with a running softmax.

A program takes a tile of one KV head's queries, counted by token and then by head of the group, so each cached row is
read once for the whole group. With few tokens, the cache's tiles are dealt in turn among several programs, whose
results are then merged. How they are dealt does not depend on the lengths, nor on the tokens up to FEW_TOKENS.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.cache import ANY_ALIGNMENT, LayerCache, saturated
from edge_rag.runtime.backends.cuda.kernels.launching import carve, current_tiles, parts, power_of_two
from edge_rag.runtime.backends.cuda.kernels.tiles import FEW_TOKENS, SPLIT_HEADS

LOG2_E = math.log2(math.e)
LEAST = tl.constexpr(-1e30)  # the largest of no scores: finite, so that differences are never NaN


def attend(
    queries: Tensor,
    cache: LayerCache,
    output: Tensor,
    scale: float,
    workspace: Tensor,
    latent_queries: Tensor | None = None,
) -> None:
    """The tokens' own rows are already in the cache. With `latent_queries`, the values are the rest of each key."""
    tiles, tokens, size, value_size = current_tiles(), len(queries), cache.keys.shape[1], cache.values.shape[1]
    heads, kv_heads, padded = queries.shape[1] // size, len(cache.starts), power_of_two(value_size)
    tile = tiles.wide if padded > 128 else tiles.decode if tokens <= FEW_TOKENS else tiles.prefill
    splits = max(min(tiles.splits, SPLIT_HEADS // heads) * FEW_TOKENS // max(tokens, FEW_TOKENS), 1)
    partial = logs = None
    if splits > 1:
        partial, workspace = carve(workspace, torch.float32, tokens * heads, splits, value_size)
        logs, _ = carve(workspace, torch.float32, tokens * heads, splits)
    _attend[parts(tokens * heads // kv_heads, tile.tokens), kv_heads, splits](
        queries,
        queries.stride(0),
        latent_queries,
        0 if latent_queries is None else latent_queries.stride(0),
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        cache.starts,
        cache.lengths,
        output if partial is None else partial,
        output.stride(0),
        logs,
        tokens,
        scale * LOG2_E,
        heads,
        heads // kv_heads,
        size,
        min(power_of_two(size), tile.columns),
        value_size,
        padded,
        min(padded, tile.columns),
        cache.window,
        cache.ring,
        tile.tokens,
        tile.rows,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        merge = tiles.merge
        columns = min(padded, merge.columns)
        _merge_splits[parts(tokens * heads, merge.tokens), parts(value_size, columns)](
            partial,
            logs,
            output,
            output.stride(0),
            tokens * heads,
            splits,
            heads,
            value_size,
            merge.tokens,
            tiles.splits,
            columns,
            num_warps=merge.warps,
        )


@triton.jit
def scaled_queries(queries, scale, first, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    column = first + tl.arange(0, DEPTH)[None, :]
    return saturated(tl.load(queries[:, None] + column, column < SIZE, other=0.0) * scale)


@triton.jit
def _cached(pool, row, present, first, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    column = first + tl.arange(0, DEPTH)[None, :]
    return tl.load(pool + row[:, None] * SIZE + column, present[:, None] & (column < SIZE), other=0).to(tl.float16)


@triton.jit
def key_products(queries, held, scale, pool, scales, row, present, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    """[queries, rows]. `held` is the queries' first DEPTH columns. Any others are read again each time."""
    products = tl.dot(held, tl.trans(_cached(pool, row, present, 0, SIZE, DEPTH)))
    if SIZE > DEPTH:
        for first in range(DEPTH, SIZE, DEPTH):
            more = scaled_queries(queries, scale, first, SIZE, DEPTH)
            products = tl.dot(more, tl.trans(_cached(pool, row, present, first, SIZE, DEPTH)), products)
    if scales is not None:
        products *= tl.load(scales + row, present, other=0.0)[None, :]
    return products


@triton.jit
def softmax_step(products, top, total):
    """Products are in powers of two. Gives their weights, what earlier ones shrink by, and the new top and total."""
    new_top = tl.maximum(top, tl.max(products, 1))
    weights, kept = tl.exp2(products - new_top[:, None]), tl.exp2(top - new_top)
    return weights, kept, new_top, total * kept + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=ANY_ALIGNMENT)
def _attend(
    queries,
    query_stride,
    latents,
    latent_stride,
    keys,
    values,
    key_scales,
    value_scales,
    starts,
    lengths,
    output,
    output_stride,
    logs,
    tokens,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
):
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES  # the longest work starts first
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    start, length = tl.load(starts + kv_head).to(tl.int64), tl.load(lengths + kv_head)
    end = length + tl.minimum((first_query + QUERIES - 1) // GROUP + 1, tokens)
    query = first_query + tl.arange(0, QUERIES)
    token, head = tl.minimum(query // GROUP, tokens - 1), kv_head * GROUP + query % GROUP

    keys += start * SIZE
    values += start * VALUE_SIZE
    if key_scales is not None:
        key_scales += start
        value_scales += start
    queries += token.to(tl.int64) * query_stride + head * SIZE
    held = scaled_queries(queries, scale, 0, SIZE, DEPTH)
    if latents is not None:
        latents += token.to(tl.int64) * latent_stride + head * VALUE_SIZE
        held_latents = scaled_queries(latents, scale, 0, VALUE_SIZE, VALUE_DEPTH)

    top, total = tl.full((QUERIES,), LEAST, tl.float32), tl.full((QUERIES,), 0, tl.float32)
    sums = tl.full((QUERIES, VALUE_PADDED), 0, tl.float32)
    oldest = tl.maximum(length + first_query // GROUP - WINDOW + 1, 0) if WINDOW else 0
    for first in range((oldest // (splits * ROWS) * splits + split) * ROWS, end, splits * ROWS):
        position = first + tl.arange(0, ROWS)
        row, present = position, position < end
        if WINDOW:
            row, present = position % RING, present & (position >= oldest)
        products = key_products(queries, held, scale, keys, key_scales, row, present, SIZE, DEPTH)
        if latents is not None:
            products += key_products(
                latents, held_latents, scale, values, value_scales, row, present, VALUE_SIZE, VALUE_DEPTH
            )
        seen = position[None, :] <= (length + token)[:, None]
        if WINDOW:
            seen &= position[None, :] > (length + token - WINDOW)[:, None]
        products = tl.where(seen, products, -float("inf"))
        weights, kept, top, total = softmax_step(products, top, total)
        tile = _cached(values, row, present, 0, VALUE_SIZE, VALUE_PADDED)
        if value_scales is not None:
            # On the values, since weights times a small scale would fall below float16's range.
            tile = saturated(tile * tl.load(value_scales + row, present, other=0.0)[:, None])
        sums = tl.dot(weights.to(tl.float16), tile, sums * kept[:, None])

    exists, column = query < tokens * GROUP, tl.arange(0, VALUE_PADDED)[None, :]
    total = tl.where(total == 0, 1.0, total)  # a split that was dealt no rows
    if logs is None:
        output += token.to(tl.int64) * output_stride + head * VALUE_SIZE
    else:
        place = (token * HEADS + head) * splits + split
        tl.store(logs + place, top + tl.log2(total), exists)
        output += place * VALUE_SIZE
    tl.store(output[:, None] + column, sums * (1 / total)[:, None], exists[:, None] & (column < VALUE_SIZE))


@triton.jit(do_not_specialize=["count", "splits"])
def _merge_splits(
    partial,
    logs,
    output,
    output_stride,
    count,
    splits,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    query, split = (
        tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None, None],
        tl.arange(0, SPLITS)[None, :, None],
    )
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    place, present = query * splits + split, (query < count) & (split < splits)
    logarithms = tl.load(logs + place, present, other=LEAST)
    weights = tl.exp2(logarithms - tl.max(logarithms, 1, keep_dims=True))
    results = tl.load(partial + place * VALUE_SIZE + column, present & (column < VALUE_SIZE), other=0.0)
    merged = tl.sum(results * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    output += query // HEADS * output_stride + query % HEADS * VALUE_SIZE
    tl.store(output + column, merged, (query < count) & (column < VALUE_SIZE))
