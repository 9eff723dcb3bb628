"""Products of packed matrices with a few tokens, in float32. A token's result does not depend on the others.

A program takes some rows for one token, or for a tile of them. Programs for the same rows are neighbours, and share
them through the L2 cache.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.formats import ARC_RANK, Matrix, codes, floats, format_of, panel_at, scales
from edge_rag.runtime.backends.cuda.kernels.launching import Visits, current_tiles, parts, power_of_two
from edge_rag.runtime.backends.cuda.kernels.rowwise import activated, put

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
    activation: str = "silu",
    heads: int = 1,
    visits: Visits | None = None,
) -> None:
    """One launch for all the matrices. With `up`, the one matrix is its gate. For the modes, see `rowwise.put`."""
    tile, columns = current_tiles().matvec, matrices[0].columns
    step = max(min(tile.columns, power_of_two(columns)), 256)
    count = len(outputs[0])
    together = 1 if count == 1 or visits else tile.tokens
    would_spill = together > 1 and any(matrix.type == "Q3_K" for matrix in matrices)
    _matvec[parts(count, together), sum(parts(matrix.rows, tile.rows) for matrix in matrices)](
        x,
        x.stride(0),
        count,
        tuple((each.data, each.rows, out, out.stride(0)) for each, out in zip(matrices, outputs, strict=True)),
        up and up.data,
        visits and visits.chosen,
        visits and visits.offsets,
        tuple(format_of(matrix.type, columns) for matrix in matrices),
        up and format_of(up.type, columns),
        visits.per_input if visits else 1,
        matrices[0].rows // heads if heads > 1 else 0,
        mode,
        activation,
        together,
        tile.rows,
        step,
        num_warps=max(tile.warps * step // tile.columns, 1),
        num_stages=tile.stages,
        maxnreg=None if would_spill else tile.registers,
        enable_fp_fusion=False,  # or each specialization might fuse, and so round, in its own way
    )


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x,
    x_stride,
    tokens,
    matrices,
    up,
    chosen,
    offsets,
    FORMATS: tl.constexpr,
    UP: tl.constexpr,
    PER_INPUT: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    MODE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    token, first_row = tl.program_id(0).to(tl.int64) * TOKENS, tl.program_id(1) * ROWS
    start = 0
    if chosen is not None:
        start = tl.multiple_of(tl.load(offsets + tl.load(chosen + token)), 16)
        if start < 0:
            return
    xs = ()
    for t in tl.static_range(TOKENS):
        xs += (x + tl.minimum(token + t, tokens - 1) // PER_INPUT * x_stride,)
    for i in tl.static_range(len(matrices)):
        data, rows, output, output_stride = matrices[i]
        if first_row >= 0 and first_row < rows:
            sums = _sums(xs, data + start, first_row, rows, FORMATS[i], HEAD_ROWS, ROWS, STEP)
            if up is not None:
                ups = _sums(xs, up + start, first_row, rows, UP, HEAD_ROWS, ROWS, STEP)
            row = first_row + tl.arange(0, ROWS)
            for t in tl.static_range(TOKENS):
                values = sums[t] if up is None else activated(sums[t], ACTIVATION) * ups[t]
                put(output + (token + t) * output_stride + row, values, (row < rows) & (token + t < tokens), MODE)
        first_row -= (rows + ROWS - 1) // ROWS * ROWS


@triton.jit
def _sums(xs, data, first_row, rows, F: tl.constexpr, HEAD_ROWS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """The rows' products with each of the inputs that `xs` point to.

    Every tensor is [blocks, quads, 4], and a thread has the last axis: four rows of weights, or four inputs.
    So all loads get one layout, and nothing passes between threads until the end.
    """
    quad, four = first_row // 4 + tl.arange(0, ROWS // 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    panel, lane = panel_at(data, quad // 4, rows, F), quad % 4 * 4 + four
    lead = tl.minimum(4 * quad, rows - 1) // HEAD_ROWS * F.columns if HEAD_ROWS else 0 * quad
    if F.is_float:
        totals = _float_totals(xs, lead, four, panel, lane, F, ROWS, STEP // 32)
    else:
        totals = _coded_totals(xs, lead + four, panel, lane, F, ROWS, STEP // 32)

    results = ()
    for t in tl.static_range(len(xs)):
        sums = tl.sum(totals[t], 0)
        if F.scales == "arc":
            rank = tl.arange(0, ARC_RANK)[:, None, None]
            factors = tl.load(panel.to(tl.pointer_type(tl.int8)) + 64 + 16 * rank + lane)
            sums += tl.sum(factors.to(tl.float32) * tl.load(xs[t] + F.columns + rank), 0)
        results += (tl.reshape(sums, (ROWS,)),)
    return results


@triton.jit
def _coded_totals(xs, lead, panel, lane, F: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr):
    zeros = tl.full((BLOCKS, ROWS // 4, 4), 0, tl.float32)
    totals = [zeros for _ in xs]
    for first in range(0, F.blocks, BLOCKS):
        wanted = first + tl.arange(0, BLOCKS)[:, None, None]
        block = tl.minimum(wanted, F.blocks - 1)
        spans = ()
        for span in tl.static_range(32 // F.span):  # first, so that all the loads start together
            spans += (scales(panel, lane, block, span, F),)
        groups, column = codes(panel, lane, block, F), lead + 32 * block

        for span in tl.static_range(32 // F.span):
            running = [(zeros, -0.0) for _ in xs]  # each token's sum of code * input, and of its inputs
            for group in tl.static_range(span * F.span // 4, (span + 1) * F.span // 4):
                word = groups[group]
                c0, c1, c2, c3 = [
                    bits.to(tl.float32, bitcast=True)
                    for bits in (word & 0xFF, word & 0xFF00, word & 0xFF0000, word >> 24)
                ]
                advanced = ()
                for t in tl.static_range(len(xs)):
                    inputs = tl.reshape(tl.load(xs[t] + column + 4 * group), (BLOCKS, ROWS // 4, 1, 2, 2))
                    even, odd = tl.split(inputs)
                    x0, x2 = tl.split(even)
                    x1, x3 = tl.split(odd)
                    products, plain = running[t]
                    products = tl.fma(c1, x1 * (_RAISED / 2**8), tl.fma(c0, x0 * _RAISED, products))
                    products = tl.fma(c3, x3 * _RAISED, tl.fma(c2, x2 * (_RAISED / 2**16), products))
                    advanced += ((products, plain + x0 + x1 + x2 + x3),)
                running = advanced

            scale, offset = spans[span]
            if F.blocks % BLOCKS:
                scale, offset = tl.where(wanted < F.blocks, scale, 0.0), tl.where(wanted < F.blocks, offset, 0.0)
            added = ()
            for t in tl.static_range(len(xs)):
                products, plain = running[t]
                added += (totals[t] + tl.fma(products, scale * _RESTORED, plain * offset),)
            totals = added
    return totals


@triton.jit
def _float_totals(xs, lead, four, panel, lane, F: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr):
    """A block is eight columns here."""
    totals = [tl.full((BLOCKS, ROWS // 4, 4), 0, tl.float32) for _ in xs]
    for first in range(0, F.columns, 8 * BLOCKS):
        for group in tl.static_range(2):
            column = first + 8 * tl.arange(0, BLOCKS)[:, None, None] + 4 * group
            w0, w1, w2, w3 = [floats(panel, lane, tl.minimum(column + i, F.columns - 1), F) for i in (0, 1, 2, 3)]
            added = ()
            for t in tl.static_range(len(xs)):
                inputs = tl.load(xs[t] + lead + column + four, column + four < F.columns, other=0.0)
                even, odd = tl.split(tl.reshape(inputs, (BLOCKS, ROWS // 4, 1, 2, 2)))
                x0, x2 = tl.split(even)
                x1, x3 = tl.split(odd)
                added += (tl.fma(w3, x3, tl.fma(w2, x2, tl.fma(w1, x1, tl.fma(w0, x0, totals[t])))),)
            totals = added
    return totals
