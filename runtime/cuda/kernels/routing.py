"""Chooses each token's experts, by the rule that `Mixture` describes."""

import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.config import Mixture
from edge_rag.runtime.cuda.kernels.launching import current_tiles, parts, power_of_two

_WORST = tl.constexpr(-1e30)


def route(logits: Tensor, bias: Tensor | None, mixture: Mixture, chosen: Tensor, shares: Tensor) -> None:
    """Fill `chosen` (int32) and `shares`, both contiguous [tokens, used], best first. Of equals, the first wins.

    A token's experts exist and differ even if its logits are not numbers.
    """
    tile, group_size = current_tiles().route, mixture.experts // mixture.groups
    _route[(parts(len(logits), tile.tokens),)](
        logits,
        logits.stride(0),
        bias,
        chosen,
        shares,
        len(logits),
        float(mixture.scale),
        mixture.groups,
        power_of_two(mixture.groups),
        mixture.groups_used,
        group_size,
        power_of_two(group_size),
        mixture.used,
        power_of_two(mixture.used),
        mixture.sigmoid,
        mixture.normalized,
        tile.tokens,
        num_warps=tile.warps,
    )


@triton.jit
def _best(scores, index, allowed):
    """Along the last axis: the best allowed score, and the first index that has it."""
    best = tl.max(tl.where(allowed, scores, _WORST), -1, keep_dims=True)
    return best, tl.min(tl.where(allowed & (scores == best), index, 1 << 30), -1, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits,
    stride,
    bias,
    chosen,
    shares,
    tokens,
    scale,
    GROUPS: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    USED: tl.constexpr,
    USED_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    TOKENS: tl.constexpr,
):
    token, place = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, GROUPS_PADDED * SIZE_PADDED)
    group, member = place[None, :] // SIZE_PADDED, place[None, :] % SIZE_PADDED
    expert = group * SIZE + member
    free = tl.broadcast_to((group < GROUPS) & (member < SIZE), (TOKENS, GROUPS_PADDED * SIZE_PADDED))
    values = tl.load(logits + tl.minimum(token, tokens - 1) * stride + expert, free, other=_WORST)
    if SIGMOID:
        small = tl.exp(-tl.abs(values))
        scores = tl.where(values < 0, small, 1.0) / (1 + small)
    else:
        scores = tl.exp(values - tl.max(values, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    biased = scores if bias is None else scores + tl.load(bias + expert, (group < GROUPS) & (member < SIZE), other=0.0)
    biased = tl.where(biased > _WORST, tl.minimum(biased, -_WORST), _WORST)

    if GROUPS_USED < GROUPS:
        members = tl.reshape(tl.where(free, biased, _WORST), (TOKENS, GROUPS_PADDED, SIZE_PADDED))
        index = tl.arange(0, SIZE_PADDED)[None, None, :]
        merit, leader = _best(members, index, index < SIZE)
        if bias is not None and SIZE > 1:
            merit += _best(members, index, (index < SIZE) & (index != leader))[0]
        rival = tl.reshape(merit, (TOKENS, 1, GROUPS_PADDED))
        own, other = tl.arange(0, GROUPS_PADDED)[None, :, None], tl.arange(0, GROUPS_PADDED)[None, None, :]
        beaten = ((rival > merit) | (rival == merit) & (other < own)) & (other < GROUPS)
        ranks = tl.broadcast_to(tl.sum(beaten.to(tl.int32), 2, keep_dims=True), members.shape)
        free &= tl.reshape(ranks, free.shape) < GROUPS_USED

    rank = tl.arange(0, USED_PADDED)[None, :]
    experts, weights = tl.full((TOKENS, USED_PADDED), 0, tl.int32), tl.full((TOKENS, USED_PADDED), 0, tl.float32)
    for turn in range(USED):
        winner = _best(biased, expert, free)[1]
        won = free & (expert == winner)
        experts = tl.where(rank == turn, winner, experts)
        weights = tl.where(rank == turn, tl.sum(tl.where(won, scores, 0.0), 1, keep_dims=True), weights)
        free &= ~won
    if NORMALIZED:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    inside = (token < tokens) & (rank < USED)
    tl.store(chosen + token * USED + rank, experts, inside)
    tl.store(shares + token * USED + rank, weights * scale, inside)
