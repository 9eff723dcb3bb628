"""Chooses each token's experts, by the rule that `Moe` describes."""

import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.launching import current_tiles, parts, power_of_two
from edge_rag.runtime.graph import Moe

_WORST = tl.constexpr(-1e30)


def route(logits: Tensor, vector: Tensor | None, moe: Moe, chosen: Tensor, shares: Tensor) -> None:
    """Fill `chosen` (int32) and `shares`, both contiguous [tokens, used], best first. Of equals, the first wins.

    A token's experts exist and differ even if its logits are not numbers.
    """
    tile = current_tiles().route
    _route[(parts(len(logits), tile.tokens),)](
        logits,
        logits.stride(0),
        *((None, vector) if moe.scaled else (vector, None)),
        chosen,
        shares,
        len(logits),
        float(moe.scale),
        moe.experts,
        power_of_two(moe.experts),
        moe.groups,
        moe.groups_used,
        moe.used,
        power_of_two(moe.used),
        moe.sigmoid,
        moe.normalized,
        tile.tokens,
        num_warps=tile.warps,
    )


@triton.jit
def _best(scores, index, allowed):
    """For each token, the best allowed score, and the first index that has it."""
    best = tl.max(tl.where(allowed, scores, _WORST), 1, keep_dims=True)
    return best, tl.min(tl.where(allowed & (scores == best), index, 1 << 30), 1, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits,
    stride,
    bias,
    factors,
    chosen,
    shares,
    tokens,
    scale,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    USED: tl.constexpr,
    USED_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    TOKENS: tl.constexpr,
):
    token, expert = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    free = tl.broadcast_to(expert < EXPERTS, (TOKENS, PADDED))
    values = tl.load(logits + tl.minimum(token, tokens - 1) * stride + expert, free, other=_WORST)
    if SIGMOID:
        small = tl.exp(-tl.abs(values))
        scores = tl.where(values < 0, small, 1.0) / (1 + small)
    else:
        scores = tl.exp(values - tl.max(values, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    biased = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, other=0.0)
    biased = tl.where(biased > _WORST, tl.minimum(biased, -_WORST), _WORST)

    if GROUPS_USED < GROUPS:
        group, merits = expert // (EXPERTS // GROUPS), biased  # each expert gets its group's merit
        for each in range(GROUPS):
            merit, leader = _best(biased, expert, group == each)
            if bias is not None and EXPERTS > GROUPS:
                merit = tl.maximum(merit + _best(biased, expert, (group == each) & (expert != leader))[0], _WORST)
            merits = tl.where(group == each, merit, merits)
        passed_over = free
        for _ in range(GROUPS_USED):
            passed_over &= group != _best(merits, group, passed_over)[1]
        free &= ~passed_over

    rank = tl.arange(0, USED_PADDED)[None, :]
    experts, weights = tl.full((TOKENS, USED_PADDED), 0, tl.int32), tl.full((TOKENS, USED_PADDED), 0, tl.float32)
    for turn in range(USED):
        winner = _best(biased, expert, free)[1]
        won = expert == winner
        experts = tl.where(rank == turn, winner, experts)
        weights = tl.where(rank == turn, tl.sum(tl.where(won, scores, 0.0), 1, keep_dims=True), weights)
        free &= ~won
    if NORMALIZED:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    if factors is not None:
        weights *= tl.load(factors + experts)
    inside = (token < tokens) & (rank < USED)
    tl.store(chosen + token * USED + rank, experts, inside)
    tl.store(shares + token * USED + rank, weights * scale, inside)
