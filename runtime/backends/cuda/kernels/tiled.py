"""Products of packed matrices with many tokens: float16 operands on the tensor cores, and float32 sums."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels import rowwise
from edge_rag.runtime.backends.cuda.kernels.formats import Matrix, format_of, weights
from edge_rag.runtime.backends.cuda.kernels.launching import Visits, carve, current_tiles, parts
from edge_rag.runtime.backends.cuda.kernels.rowwise import put
from edge_rag.runtime.backends.cuda.kernels.tiles import UNPACKED_BYTES, Tile


def multiply(
    x: Tensor,
    scales: Tensor | None,
    matrix: Matrix,
    output: Tensor,
    mode: str,
    tile: Tile,
    *,
    heads: int = 1,
    visits: Visits | None = None,
    order: Tensor | None = None,
) -> None:
    """`x` and `scales` are what `rowwise.narrowed` gives, or float32 rows and None. For the modes, see `rowwise.put`.

    `order` lists the visits. Each run of `tile.tokens` is one expert's, and is filled up with -1.
    """
    head_rows = matrix.rows // heads if heads > 1 else 0
    if head_rows % tile.rows:
        tile = replace(tile, rows=head_rows & -head_rows)
    _product[parts(matrix.rows, tile.rows), parts(len(x if order is None else order), tile.tokens)](
        x,
        x.stride(0),
        scales,
        len(x),
        matrix.data,
        matrix.rows,
        output,
        output.stride(0),
        order,
        visits and visits.chosen,
        visits and visits.offsets,
        format_of(matrix.type, matrix.columns),
        visits.per_input if visits else 1,
        head_rows,
        mode,
        tile.tokens,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def multiply_unpacked(x: Tensor, scales: Tensor, matrix: Matrix, output: Tensor, mode: str, workspace: Tensor) -> None:
    """As `multiply`, but each weight is unpacked only once, a slice at a time, and cuBLAS does the rest."""
    fitting = min(UNPACKED_BYTES // (2 * matrix.columns), (len(workspace) - 512) // (2 * (matrix.columns + len(x))))
    unit = 128 if fitting >= 128 else 16
    units = parts(matrix.rows, unit)
    step = unit * parts(units, parts(units, max(fitting // unit, 1)))  # equal slices, since a thin one idles the card
    for first in range(0, matrix.rows, step):
        count = min(step, matrix.rows - first)
        unpacked, rest = carve(workspace, torch.float16, count, matrix.columns)
        products, _ = carve(rest, torch.float16, len(x), count)
        unpack(matrix, first, unpacked)
        torch.mm(x, unpacked.T, out=products)
        rowwise.merge(products, scales, output[:, first : first + count], mode)


def unpack(matrix: Matrix, first_row: int, output: Tensor) -> None:
    """The values of some rows, as float16 or float32."""
    tile, lead = current_tiles().unpack, first_row % 16
    _unpack[parts(lead + len(output), tile.rows), parts(matrix.columns, tile.columns)](
        matrix.data,
        first_row,
        first_row + len(output),
        output,
        output.stride(0),
        format_of(matrix.type, matrix.columns),
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
    )


@triton.jit(do_not_specialize=["first", "end"])
def _unpack(data, first, end, output, output_stride, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    first_row, first_column = first // 16 * 16 + tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    row, column = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    tile = weights(data, first_row, end, first_column, F, ROWS, COLUMNS)
    inside = (row >= first) & (row < end) & (column < F.columns)
    tl.store(output + (row - first).to(tl.int64) * output_stride + column, tile, inside)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x,
    x_stride,
    scales,
    tokens,
    data,
    rows,
    output,
    output_stride,
    order,
    chosen,
    offsets,
    F: tl.constexpr,
    PER_INPUT: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    MODE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first_row, first_token = tl.program_id(0) * ROWS, tl.program_id(1) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    if order is None:
        present = token < tokens
    else:
        leader = tl.load(order + first_token)
        if leader < 0:
            return
        data += tl.multiple_of(tl.load(offsets + tl.load(chosen + leader)), 16)
        token = tl.load(order + token)
        present = token >= 0
    source = tl.where(present, token // PER_INPUT, 0)
    if HEAD_ROWS:
        x += first_row // HEAD_ROWS * F.columns
    x += source[:, None].to(tl.int64) * x_stride

    total = tl.full((TOKENS, ROWS), 0, tl.float32)
    for first in range(0, F.columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + column, column < F.columns, other=0.0)
        tile = weights(data, first_row, rows, first, F, ROWS, COLUMNS).to(inputs.dtype)
        total = tl.dot(inputs, tl.trans(tile), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + source)[:, None]
    row = first_row + tl.arange(0, ROWS)[None, :]
    put(output + token[:, None].to(tl.int64) * output_stride + row, total, present[:, None] & (row < rows), MODE)
