"""Products of packed matrices with one token at a time, in float32. They should be limited by memory alone.

A program takes some rows for one token. Programs for the same rows are neighbours, and share them through the L2 cache.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.cuda.kernels.formats import ARC_RANK, Matrix, codes, floats, format_of, panel_at, scales
from edge_rag.runtime.cuda.kernels.launching import Visits, current_tiles, parts, power_of_two
from edge_rag.runtime.cuda.kernels.rowwise import put, silu

# Bits that are masked out of a word are, read as a float32, a subnormal: that integer times 2 ** -149. A card
# multiplies those at full speed, so a weight costs one mask and one multiply-add, and no conversion.
# The inputs are raised to keep the products normal, which holds for magnitudes from 1e-22 to 4e9.
_RAISED = tl.constexpr(2.0**96)
_RESTORED = tl.constexpr(2.0 ** (149 - 96))


def multiply(
    x: Tensor,
    matrices: Sequence[Matrix],
    outputs: Sequence[Tensor],
    mode: str = "set",
    *,
    up: Matrix | None = None,
    heads: int = 1,
    visits: Visits | None = None,
) -> None:
    """One launch for all the matrices. With `up`, the one matrix is its gate. For the modes, see `rowwise.put`."""
    tile, columns = current_tiles().matvec, matrices[0].columns
    step = max(min(tile.columns, power_of_two(columns)), 256)
    _matvec[len(outputs[0]), sum(parts(matrix.rows, tile.rows) for matrix in matrices)](
        x,
        x.stride(0),
        tuple((each.data, each.rows, out, out.stride(0)) for each, out in zip(matrices, outputs, strict=True)),
        up and up.data,
        visits and visits.chosen,
        visits and visits.offsets,
        tuple(format_of(matrix.type, columns) for matrix in matrices),
        up and format_of(up.type, columns),
        visits.per_input if visits else 1,
        matrices[0].rows // heads if heads > 1 else 0,
        mode,
        tile.rows,
        step,
        num_warps=max(tile.warps * step // tile.columns, 1),
        num_stages=tile.stages,
    )


@triton.jit
def _matvec(
    x,
    x_stride,
    matrices,
    up,
    chosen,
    offsets,
    FORMATS: tl.constexpr,
    UP: tl.constexpr,
    PER_INPUT: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    token, first_row = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS
    x += token // PER_INPUT * x_stride
    start = 0
    if chosen is not None:
        start = tl.multiple_of(tl.load(offsets + tl.load(chosen + token)), 16)
        if start < 0:
            return
    for i in tl.static_range(len(matrices)):
        data, rows, output, output_stride = matrices[i]
        if first_row >= 0 and first_row < rows:
            sums = _sums(x, data + start, first_row, rows, FORMATS[i], HEAD_ROWS, ROWS, STEP)
            if up is not None:
                sums = silu(sums) * _sums(x, up + start, first_row, rows, UP, HEAD_ROWS, ROWS, STEP)
            row = first_row + tl.arange(0, ROWS)
            put(output + token * output_stride + row, sums, row < rows, MODE)
        first_row -= (rows + ROWS - 1) // ROWS * ROWS


@triton.jit
def _sums(x, data, first_row, rows, F: tl.constexpr, HEAD_ROWS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """Every tensor is [blocks, quads, 4], and a thread has the last axis: four rows of weights, or four inputs.

    So all loads get one layout, and nothing passes between threads until the end.
    """
    BLOCKS: tl.constexpr = STEP // 32
    quad, four = first_row // 4 + tl.arange(0, ROWS // 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    panel, lane = panel_at(data, quad // 4, rows, F), quad % 4 * 4 + four
    if HEAD_ROWS:
        x += tl.minimum(4 * quad, rows - 1) // HEAD_ROWS * F.columns
    else:
        x += 0 * quad

    if F.is_float:
        sums = _float_sums(x, panel, lane, F, ROWS, STEP // 8)
    else:
        total = tl.full((BLOCKS, ROWS // 4, 4), 0, tl.float32)
        for first in range(0, F.blocks, BLOCKS):
            wanted = first + tl.arange(0, BLOCKS)[:, None, None]
            block = tl.minimum(wanted, F.blocks - 1)
            inputs = x + 32 * block + four
            groups = codes(panel, lane, block, F)
            for span in tl.static_range(32 // F.span):
                products, plain = 0.0, 0.0
                for group in tl.static_range(span * F.span // 4, (span + 1) * F.span // 4):
                    even, odd = tl.split(tl.reshape(tl.load(inputs + 4 * group), (BLOCKS, ROWS // 4, 1, 2, 2)))
                    x0, x2 = tl.split(even)
                    x1, x3 = tl.split(odd)
                    word = groups[group]
                    products += (word & 0xFF).to(tl.float32, bitcast=True) * (x0 * _RAISED)
                    products += (word & 0xFF00).to(tl.float32, bitcast=True) * (x1 * (_RAISED / 256))
                    products += (word & 0xFF0000).to(tl.float32, bitcast=True) * (x2 * (_RAISED / 65536))
                    products += (word >> 24).to(tl.float32, bitcast=True) * (x3 * _RAISED)
                    plain += x0 + x1 + x2 + x3
                scale, offset = scales(panel, lane, block, span, F)
                total += tl.where(wanted < F.blocks, products * _RESTORED * scale + plain * offset, 0.0)
        sums = tl.sum(total, 0)
        if F.scales == "arc":
            rank = tl.arange(0, ARC_RANK)[:, None, None]
            factors = tl.load(panel.to(tl.pointer_type(tl.int8)) + 64 + 16 * rank + lane)
            sums += tl.sum(factors.to(tl.float32) * tl.load(x + F.columns + rank), 0)
    return tl.reshape(sums, (ROWS,))


@triton.jit
def _float_sums(x, panel, lane, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    total = tl.full((COLUMNS, ROWS // 4, 4), 0, tl.float32)
    for first in range(0, F.columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[:, None, None]
        inputs = tl.load(x + column, column < F.columns, other=0.0)
        total += floats(panel, lane, tl.minimum(column, F.columns - 1), F) * inputs
    return tl.sum(total, 0)
