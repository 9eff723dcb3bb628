"""Operations on each token's row by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.launching import carve, parts, power_of_two

_STEP = 4096  # the most columns that a program holds at once


def norm(x: Tensor, weight: Tensor, output: Tensor, epsilon: float) -> None:
    """RMS norm of each run of the weight's length. `output` may be `x`."""
    size = len(weight)
    step, warps = step_for(size)
    _norm[len(x), x.shape[1] // size](
        x, x.stride(0), weight, output, output.stride(0), epsilon, size, step, num_warps=warps
    )


def add(x: Tensor, other: Tensor) -> None:
    merge(other, None, x, "add")


def merge(x: Tensor, scales: Tensor | None, output: Tensor, mode: str) -> None:
    """Take `x`, times a scale for each token, into `output`. For the modes, see `put`."""
    step, warps = step_for(x.shape[1])
    _merge[len(x), parts(x.shape[1], step)](
        x, x.stride(0), scales, output, output.stride(0), x.shape[1], mode, step, num_warps=warps
    )


def narrowed(x: Tensor, workspace: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of float16, the scale that restores each, and the rest of the workspace.

    Activations can exceed float16's range. These rows have a length of 32, so neither do they overflow, nor does
    their product with a row of weights that is shorter than 2,047.
    """
    halves, workspace = carve(workspace, torch.float16, *x.shape)
    scales, workspace = carve(workspace, torch.float32, len(x))
    step, warps = step_for(x.shape[1])
    _narrow[(len(x),)](x, x.stride(0), halves, scales, x.shape[1], step, num_warps=warps)
    return halves, scales, workspace


def step_for(size: int) -> tuple[int, int]:
    """Columns, and the warps that take them."""
    step = min(power_of_two(size), _STEP)
    return step, max(step // 512, 1)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    """SiLU or GELU: both are x times a sigmoid."""
    argument = x * (1.59576912 + 0.0713548163 * x * x) if ACTIVATION == "gelu" else x
    small = tl.exp(-tl.abs(argument))  # cannot overflow
    return x * tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def put(output, values, mask, MODE: tl.constexpr):
    """Mode "set" stores the values, "add" adds them, and "silu" or "gelu" has what is there gate them."""
    if MODE == "add":
        values += tl.load(output, mask)
    elif MODE != "set":
        values *= activated(tl.load(output, mask), MODE)
    tl.store(output, values, mask)


@triton.jit
def _squares(x, SIZE: tl.constexpr, STEP: tl.constexpr):
    total = tl.full((STEP,), 0, tl.float32)
    for first in range(0, SIZE, STEP):
        column = first + tl.arange(0, STEP)
        values = tl.load(x + column, column < SIZE, other=0.0)
        total += values * values
    return tl.sum(total)


@triton.jit
def _norm(x, x_stride, weight, output, output_stride, epsilon, SIZE: tl.constexpr, STEP: tl.constexpr):
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE
    x += token * x_stride + start
    output += token * output_stride + start
    factor = tl.rsqrt(_squares(x, SIZE, STEP) / SIZE + epsilon)
    for first in range(0, SIZE, STEP):
        column = first + tl.arange(0, STEP)
        inside = column < SIZE
        tl.store(output + column, tl.load(x + column, inside) * factor * tl.load(weight + column, inside), inside)


@triton.jit
def _narrow(x, x_stride, halves, scales, SIZE: tl.constexpr, STEP: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    x += token * x_stride
    scale = tl.sqrt(_squares(x, SIZE, STEP)) / 32 + 1e-20
    tl.store(scales + token, scale)
    for first in range(0, SIZE, STEP):
        column = first + tl.arange(0, STEP)
        tl.store(halves + token * SIZE + column, tl.load(x + column, column < SIZE) * (1 / scale), column < SIZE)


@triton.jit
def _merge(x, x_stride, scales, output, output_stride, size, MODE: tl.constexpr, STEP: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    values = tl.load(x + token * x_stride + column, column < size).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + token)
    put(output + token * output_stride + column, values, column < size, MODE)
