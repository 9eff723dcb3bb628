"""What the launchers share.

A launcher takes float32 rows, one for each token, which may lie apart. It queues kernels on the current stream, and
neither allocates nor waits, so a CUDA graph can capture it. Its grids depend on shapes alone.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
from torch import Tensor

from edge_rag.runtime.backends.cuda.kernels.sizes import ALIGNMENT
from edge_rag.runtime.backends.cuda.kernels.tiles import INTERPRETER, Tiles, tiles_for


@dataclass(frozen=True)
class Visits:
    """Makes a product one of experts. Its matrix starts where their pool does, and its output has a row a visit."""

    chosen: Tensor  # the expert of each visit
    offsets: Tensor  # of each expert in the pool
    per_input: int  # consecutive visits that share a row of the input


@cache
def capability() -> int:
    """Of the card in use, as in sm_86."""
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    return int(triton.runtime.driver.active.get_current_target().arch)


def current_tiles() -> Tiles:
    return tiles_for(capability())


def parts(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def carve(workspace: Tensor, dtype: torch.dtype, *shape: int) -> tuple[Tensor, Tensor]:
    """An array at the start of the workspace, and what is left of that."""
    size = math.prod(shape) * dtype.itemsize
    if size > len(workspace):
        raise ValueError(f"The workspace lacks {size - len(workspace)} bytes for an array of shape {shape}.")
    return workspace[:size].view(dtype).view(shape), workspace[size + -size % ALIGNMENT :]
