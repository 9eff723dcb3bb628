"""Runs the experts that tokens were routed to. The host never learns which those are.

A visit is one token's use of one expert. Few tokens' visits are run one by one, and many are sorted by expert first.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels import matvec, rowwise, tiled
from edge_rag.runtime.backends.cuda.kernels.formats import Matrix
from edge_rag.runtime.backends.cuda.kernels.launching import Visits, carve, current_tiles, parts, power_of_two
from edge_rag.runtime.backends.cuda.kernels.tiles import FEW_TOKENS
from edge_rag.runtime.weights.layout import PackedTensor

_STEP = tl.constexpr(1024)


@dataclass(frozen=True)
class Experts:
    pool: Tensor  # bytes
    offsets: Tensor  # int64, where each expert starts in the pool: a multiple of 16, or negative to leave it out
    gate: PackedTensor  # their offsets count from an expert's start
    up: PackedTensor
    down: PackedTensor
    activation: str = "silu"


def add_experts(x: Tensor, inputs: Tensor, chosen: Tensor, shares: Tensor, experts: Experts, workspace: Tensor) -> None:
    """Add to `x` the weighted results of those chosen experts that are in the pool, in the order of their choice."""
    gate, up, down = (
        Matrix(each.type, each.shape[0], each.shape[1], experts.pool[each.offset :])
        for each in (experts.gate, experts.up, experts.down)
    )
    tokens, used = chosen.shape
    hidden, workspace = carve(workspace, torch.float32, tokens * used, gate.rows)
    results, workspace = carve(workspace, torch.float32, tokens * used, down.rows)
    by_token, by_visit = Visits(chosen, experts.offsets, used), Visits(chosen, experts.offsets, 1)
    if tokens <= FEW_TOKENS:
        matvec.multiply(inputs, [gate], [hidden], up=up, activation=experts.activation, visits=by_token)
        matvec.multiply(hidden, [down], [results], visits=by_visit)
    else:
        tile = current_tiles().expert_product
        order, workspace = _sorted_visits(by_token, tile.tokens, workspace)
        halves, scales, _ = rowwise.narrowed(inputs, workspace)
        tiled.multiply(halves, scales, gate, hidden, "set", tile, visits=by_token, order=order)
        tiled.multiply(halves, scales, up, hidden, experts.activation, tile, visits=by_token, order=order)
        halves, scales, _ = rowwise.narrowed(hidden, workspace)
        tiled.multiply(halves, scales, down, results, "set", tile, visits=by_visit, order=order)
    _add_results[tokens, parts(down.rows, _STEP.value)](
        x, x.stride(0), results, chosen, shares, experts.offsets, down.rows, used
    )


def _sorted_visits(visits: Visits, run: int, workspace: Tensor) -> tuple[Tensor, Tensor]:
    """The `order` that `tiled.multiply` takes, and the rest of the workspace."""
    count, experts = visits.chosen.numel(), len(visits.offsets)
    order, workspace = carve(workspace, torch.int32, run * (count // run + min(experts, count)))
    sizes, workspace = carve(workspace, torch.int32, experts)
    _count_visits[(experts,)](visits.chosen, count, visits.offsets, sizes, run)
    _list_visits[(experts,)](visits.chosen, count, sizes, order, len(order), power_of_two(experts))
    return order, workspace


@triton.jit(do_not_specialize=["count"])
def _count_visits(chosen, count, offsets, sizes, RUN: tl.constexpr):
    """How many places each expert takes in the order."""
    expert = tl.program_id(0)
    found = tl.full((_STEP,), 0, tl.int32)
    for first in range(0, count, _STEP):
        visit = first + tl.arange(0, _STEP)
        found += (tl.load(chosen + visit, visit < count, other=-1) == expert).to(tl.int32)
    tl.store(sizes + expert, tl.where(tl.load(offsets + expert) < 0, 0, (tl.sum(found) + RUN - 1) // RUN * RUN))


@triton.jit(do_not_specialize=["count", "places"])
def _list_visits(chosen, count, sizes, order, places, EXPERTS_PADDED: tl.constexpr):
    expert, others = tl.program_id(0), tl.arange(0, EXPERTS_PADDED)
    place, size = tl.sum(tl.load(sizes + others, others < expert, other=0)), tl.load(sizes + expert)
    end = tl.where(expert == tl.num_programs(0) - 1, places, place + size)
    for first in range(0, tl.where(size > 0, count, 0), _STEP):
        visit = first + tl.arange(0, _STEP)
        own = (tl.load(chosen + visit, visit < count, other=-1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own) - 1, visit, own != 0)
        place += tl.sum(own)
    for first in range(place, end, _STEP):
        spare = first + tl.arange(0, _STEP)
        tl.store(order + spare, -1, spare < end)


@triton.jit
def _add_results(x, x_stride, results, chosen, shares, offsets, WIDTH: tl.constexpr, USED: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _STEP + tl.arange(0, _STEP)
    x += token * x_stride + column
    total = tl.load(x, column < WIDTH)
    for rank in tl.static_range(USED):
        visit = token * USED + rank
        ran = tl.load(offsets + tl.load(chosen + visit)) >= 0
        total += tl.load(shares + visit) * tl.load(results + visit * WIDTH + column, ran & (column < WIDTH), other=0.0)
    tl.store(x, total, column < WIDTH)
