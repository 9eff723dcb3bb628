"""A layer's keys and values, and the one kernel that takes a token from its projections to them."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.launching import current_tiles, parts, power_of_two

# These are rows of tables, whose alignment differs from layer to layer. Each difference would cost a compilation.
ANY_ALIGNMENT = ["starts", "lengths", "key_scales", "value_scales"]


@dataclass(frozen=True)
class LayerCache:
    """Each head has a run of a pool's rows. No kernel changes the lengths, or checks that a head has room."""

    keys: Tensor  # [pool's rows, head_size], float16 or int8
    values: Tensor  # [pool's rows, value_size]
    starts: Tensor  # each head's first row
    lengths: Tensor  # int32, each head's rows before the tokens in hand
    key_scales: Tensor | None = None  # for int8: a float32 for each row
    value_scales: Tensor | None = None
    window: int = 0  # if set, a query sees only so many rows, with its own
    ring: int = 0  # and each head has so many, among which a token's is its position modulo that


def rotate_and_append(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    rotations: Tensor | None,
    neighbours: bool,
    cache: LayerCache,
    biases: tuple[Tensor, Tensor, Tensor] | None = None,
    norms: tuple[Tensor, Tensor] | None = None,
    epsilon: float = 0.0,
) -> None:
    """Add the biases, norm each head of the queries and keys, rotate those, and store the keys and values.

    Only the queries change in place. `rotations` has a row for each token, as `Rope.rotations` gives them. Without,
    nothing is rotated. Without keys and values, nothing is stored.
    """
    tile, size, value_size = current_tiles().append, cache.keys.shape[1], cache.values.shape[1]
    heads = queries.shape[1] // size
    kinds = 1 if keys is None else 3
    keys, values = (queries if each is None else each for each in (keys, values))
    _rotate_and_append[parts(len(queries) * heads, tile.rows), kinds](
        queries,
        queries.stride(0),
        keys,
        keys.stride(0),
        values,
        values.stride(0),
        rotations,
        0 if rotations is None else rotations.stride(0),
        *(biases or [None] * 3),
        *(norms or [None] * 2),
        epsilon,
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        cache.starts,
        cache.lengths,
        len(queries),
        heads,
        len(cache.starts),
        size,
        power_of_two(size),
        value_size,
        power_of_two(value_size),
        size if rotations is None else rotations.shape[1],
        neighbours,
        cache.ring,
        tile.rows,
        num_warps=tile.warps,
    )


@triton.jit
def saturated(x):
    """As float16, which is never infinite. A NaN stays one."""
    return tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x)).to(tl.float16)


@triton.jit
def _biased(x, bias, column, inside):
    values = tl.load(x + column, inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, inside, other=0.0)
    return values


@triton.jit
def _rotated(
    x,
    bias,
    norm,
    epsilon,
    rotations,
    turns,
    head,
    present,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TURNED: tl.constexpr,
    NEIGHBOURS,
):
    """The pairs' first and second members [heads, pairs, 2], their columns, and which exist.

    Beyond a head's first TURNED elements, neighbours are taken for pairs that stand still.
    """
    pair, member = tl.arange(0, PADDED // 2)[None, :, None], tl.arange(0, 2)[None, None, :]
    column = 2 * pair + member if NEIGHBOURS else pair + TURNED // 2 * member
    if TURNED < SIZE:
        column = tl.where(pair < TURNED // 2, column, 2 * pair + member)
    inside = present & (pair < SIZE // 2)
    values = _biased(x, bias, head * SIZE + column, inside)
    if norm is not None:
        squares = tl.sum(tl.sum(values * values, 2, keep_dims=True), 1, keep_dims=True)
        values *= tl.rsqrt(squares / SIZE + epsilon) * tl.load(norm + column, pair < SIZE // 2, other=0.0)
    if rotations is not None:
        first, second = tl.split(values)
        turn = tl.load(rotations + turns + pair + TURNED // 2 * member, present & (pair < TURNED // 2), other=0.0)
        if TURNED < SIZE:
            turn = tl.where(pair < TURNED // 2, turn, 1.0 - member)
        cosines, sines = tl.split(turn)
        values = tl.join(first * cosines - second * sines, second * cosines + first * sines)
    return values, column, inside


@triton.jit
def _store(pool, scales, row, present, values, column, inside, SIZE: tl.constexpr):
    if scales is None:
        tl.store(pool + row * SIZE + column, saturated(values), inside)
    else:
        largest = tl.max(tl.max(tl.abs(values), 2, keep_dims=True), 1, keep_dims=True)
        tl.store(pool + row * SIZE + column, tl.floor(values * (127 / tl.maximum(largest, 1e-30)) + 0.5), inside)
        # A NaN has no code, so it spoils the scale instead.
        spoiler = tl.sum(tl.sum(values * 0, 2, keep_dims=True), 1, keep_dims=True)
        tl.store(scales + row, largest / 127 + spoiler, present)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=ANY_ALIGNMENT)
def _rotate_and_append(
    queries,
    query_stride,
    keys,
    key_stride,
    values,
    value_stride,
    rotations,
    rotation_stride,
    query_bias,
    key_bias,
    value_bias,
    query_norm,
    key_norm,
    epsilon,
    key_pool,
    value_pool,
    key_scales,
    value_scales,
    starts,
    lengths,
    tokens,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    TURNED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    RING: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The grid's second axis is queries, keys and values. A program takes ROWS heads, counted through the tokens."""
    first, part = tl.program_id(0) * ROWS, tl.program_id(1)
    index = first + tl.arange(0, ROWS)[:, None, None]
    if part == 0:
        token, head, present = (index // HEADS).to(tl.int64), index % HEADS, index < tokens * HEADS
        x, turns = queries + token * query_stride, token * rotation_stride
        pairs, column, inside = _rotated(
            x, query_bias, query_norm, epsilon, rotations, turns, head, present, SIZE, PADDED, TURNED, NEIGHBOURS
        )
        tl.store(x + head * SIZE + column, pairs, inside)
    elif first < tokens * KV_HEADS:
        token, head, present = (index // KV_HEADS).to(tl.int64), index % KV_HEADS, index < tokens * KV_HEADS
        row = token + tl.load(lengths + head)
        row = tl.load(starts + head) + (row % RING if RING else row)
        if part == 1:
            x, turns = keys + token * key_stride, token * rotation_stride
            pairs, column, inside = _rotated(
                x, key_bias, key_norm, epsilon, rotations, turns, head, present, SIZE, PADDED, TURNED, NEIGHBOURS
            )
            _store(key_pool, key_scales, row, present, pairs, column, inside, SIZE)
        else:
            place = tl.arange(0, VALUE_PADDED)[None, None, :]
            within = present & (place < VALUE_SIZE)
            plain = _biased(values + token * value_stride, value_bias, head * VALUE_SIZE + place, within)
            _store(value_pool, value_scales, row, present, plain, place, within, VALUE_SIZE)
