"""A graph's products, each by the kernel that suits its number of tokens."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels import matvec, rowwise, tiled
from edge_rag.runtime.backends.cuda.kernels.formats import ARC_RANK, Matrix
from edge_rag.runtime.backends.cuda.kernels.launching import carve, current_tiles, parts
from edge_rag.runtime.backends.cuda.kernels.tiled import unpack
from edge_rag.runtime.backends.cuda.kernels.tiles import FEW_TOKENS
from edge_rag.runtime.head.factors import RANK

__all__ = ["arc_logits", "gated_linear", "head_linear", "linear", "unpack"]


def linear(
    x: Tensor, matrices: Sequence[Matrix], outputs: Sequence[Tensor], workspace: Tensor, add: bool = False
) -> None:
    """No output may overlap `x`. With `add`, the products are added to the outputs."""
    mode = "add" if add else "set"
    if len(x) <= FEW_TOKENS:
        matvec.multiply(x, matrices, outputs, mode)
    else:
        _multiply_many(x, [(*pair, mode) for pair in zip(matrices, outputs, strict=True)], workspace)


def gated_linear(
    x: Tensor, gate: Matrix, up: Matrix, output: Tensor, workspace: Tensor, activation: str = "silu"
) -> None:
    if len(x) <= FEW_TOKENS:
        matvec.multiply(x, [gate], [output], up=up, activation=activation)
    else:
        _multiply_many(x, [(gate, output, "set"), (up, output, activation)], workspace)


def head_linear(x: Tensor, matrix: Matrix, output: Tensor, heads: int, workspace: Tensor) -> None:
    """Multiply each head's share of a row by its share of the matrix's rows, which is a multiple of 16."""
    if len(x) <= FEW_TOKENS:
        matvec.multiply(x, [matrix], [output], heads=heads)
    else:
        _multiply_many(x, [(matrix, output, "set")], workspace, heads)


def arc_logits(
    states: Tensor, panels: Matrix, projection: Matrix, scales: Tensor, output: Tensor, workspace: Tensor
) -> None:
    """The parts are those of `head.factors.Factors`. A token's logits do not depend on the other tokens."""
    extended, _ = carve(workspace, torch.float32, len(states), panels.columns)
    matvec.multiply(states, [projection], [extended[:, -RANK:]])
    step, warps = rowwise.step_for(panels.columns)
    _extend[len(states), parts(panels.columns, step)](
        states, states.stride(0), scales, extended, states.shape[1], panels.columns, step, num_warps=warps
    )
    matvec.multiply(extended, [panels], [output])


def _multiply_many(x: Tensor, jobs: list[tuple[Matrix, Tensor, str]], workspace: Tensor, heads: int = 1) -> None:
    tiles = current_tiles()
    if any(matrix.type != "F32" for matrix, _, _ in jobs):
        halves, scales, workspace = rowwise.narrowed(x, workspace)
    for matrix, output, mode in jobs:
        if matrix.type == "F32":  # such as a router, whose choices rounding would change
            tiled.multiply(x, None, matrix, output, mode, tiles.float32_product, heads=heads)
        elif heads == 1 and tiles.library_tokens and len(x) >= tiles.library_tokens:
            tiled.multiply_unpacked(halves, scales, matrix, output, mode, workspace)
        else:
            tile = tiles.short_product if len(x) <= 2 * tiles.short_product.tokens else tiles.product
            tiled.multiply(halves, scales, matrix, output, mode, tile, heads=heads)


@triton.jit
def _extend(states, stride, scales, extended, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    """Put the states, and zeros, before their projections, and scale the whole."""
    token, column = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
    extended += token * COLUMNS + column
    inside = column < COLUMNS
    values = tl.load(states + token * stride + column, column < WIDTH, other=0.0)
    values += tl.load(extended, inside & (column >= COLUMNS - ARC_RANK), other=0.0)
    tl.store(extended, values * tl.load(scales + column, inside), inside)
