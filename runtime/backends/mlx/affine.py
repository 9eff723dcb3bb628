"""Turns the CPU's panels (kernels_cpu/engine/formats.h) into MLX's affine form: scale * code + offset.

Going through the panels means that one reader serves every GGUF type, and that both devices get the same weights from
a checkpoint that we quantize.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.mlx.layout import GROUP, Precision
from edge_rag.runtime.head import factors
from edge_rag.runtime.head.factors import PANEL_ROWS
from edge_rag.runtime.tensors import TENSOR_TYPES

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_LINE = 4 * PANEL_ROWS
_IQ4_CODES = (np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]) + 128).astype("u1")


class Affine(NamedTuple):
    """A row for each of the matrix's."""

    codes: Bytes  # one for each column
    scales: Floats
    offsets: Floats


class _Panel(NamedTuple):
    halves: int
    words: int
    low_bits: int
    high_bits: int = 0
    zero: int = 0  # the code that stands for 0, where no offset is stored


_PANELS = {
    "Q4_0": _Panel(1, 0, 4, zero=8),
    "Q4_1": _Panel(2, 0, 4),
    "Q5_0": _Panel(1, 0, 4, 1, zero=16),
    "Q5_1": _Panel(2, 0, 4, 1),
    "Q8_0": _Panel(1, 0, 8, zero=128),
    "Q4_K": _Panel(2, 3, 4),
    "Q5_K": _Panel(2, 3, 4, 1),
    "IQ4_NL": _Panel(1, 0, 4, zero=128),
    "IQ4_XS": _Panel(1, 2, 4, zero=128),
}


def kept(kind: str, packed: Bytes, columns: int) -> Affine:
    """The very same weights, of a type in KEPT_BITS. The rows that pad the panels come too."""
    panel, values = _PANELS[kind], TENSOR_TYPES[kind].block_values
    words_at = 2 * PANEL_ROWS * panel.halves
    codes_at = words_at + _LINE * panel.words
    size = codes_at + values // GROUP * _LINE * (panel.low_bits + panel.high_bits)
    superblocks = packed.reshape(-1, columns // values, size)

    lines = _by_row(superblocks[..., codes_at:], 4).reshape(-1, columns // GROUP, panel.low_bits + panel.high_bits, 4)
    codes = _plane(lines[:, :, : panel.low_bits])
    if panel.high_bits:
        codes |= _plane(lines[:, :, panel.low_bits :]) << panel.low_bits
    if kind == "Q8_0":
        codes ^= 128
    elif kind.startswith("IQ4"):
        codes = _IQ4_CODES[codes]

    halves = _by_row(superblocks[..., :words_at], 2).view(np.float16).astype(np.float32)
    scales, offsets = halves[..., :1], halves[..., 1:]
    if kind == "IQ4_XS":
        scales = scales * _by_row(superblocks[..., words_at:codes_at], 4).view(np.int8)
    elif panel.words:
        low, minima, nibbles = np.split(_by_row(superblocks[..., words_at:codes_at], 4), 3, axis=-1)
        scales = scales * np.concatenate([low & 63, nibbles & 15 | low >> 6 << 4], axis=-1)
        offsets = -offsets * np.concatenate([minima & 63, nibbles >> 4 | minima >> 6 << 4], axis=-1)
    if panel.zero:
        offsets = scales * np.float32(-panel.zero)
    return Affine(codes, scales.reshape(len(codes), -1), offsets.reshape(len(codes), -1))


def rounded(values: Floats, bits: int, precision: Precision) -> Affine:
    """To even steps between each group's extremes. Codes are chosen for the scale and offset as they will be stored."""
    groups, top = values.reshape(len(values), -1, GROUP), 2**bits - 1
    columns = np.ascontiguousarray(groups.transpose(2, 0, 1))  # NumPy is slow to reduce a short last axis
    offsets = columns.min(axis=0).astype(precision).astype(np.float32)
    scales = ((columns.max(axis=0) - offsets) / top).astype(precision).astype(np.float32)
    steps = (groups - offsets[..., None]) / np.where(scales == 0, np.float32(1), scales)[..., None]
    return Affine(np.rint(steps, out=steps).clip(0, top).astype(np.uint8).reshape(values.shape), scales, offsets)


def arc_residual(panels: Bytes, width: int) -> Affine:
    """Of a compressed head's panels, which have a row each. Its groups have `factors.GROUP` columns."""
    groups = factors.padded_width(width) // factors.GROUP
    codes_at = panels.shape[1] - groups * factors.GROUP // 2 * PANEL_ROWS
    pairs = _by_row(panels[:, None, _LINE + factors.RANK * PANEL_ROWS : codes_at], 4)
    steps = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)[:, :groups] + factors.LEAST_STEP
    scales = _by_row(panels[:, None, :_LINE], 4).view(np.float32)[:, 0] * steps
    codes = _plane(_by_row(panels[:, None, codes_at:], 4).reshape(len(scales), -1, 4, 4))
    return Affine(codes, scales, scales * np.float32(-factors.CENTRE))


def arc_low_rank(panels: Bytes) -> Affine:
    codes = factors.low_rank_of(panels).transpose(0, 2, 1).reshape(-1, factors.RANK).view(np.uint8) ^ np.uint8(128)
    return Affine(codes, np.ones((len(codes), 1), np.float32), np.full((len(codes), 1), -128, np.float32))


def bit_stream(codes: Bytes, bits: int) -> Bytes:
    """Each code's low `bits`, the first code's lowest."""
    if bits == 8:
        return np.ascontiguousarray(codes)
    words = np.ascontiguousarray(codes).view("<u8")
    # Neighbours close up in pairs, then in fours, then all eight.
    for count, mask in (1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF):
        lower = words & np.uint64(mask)
        words = lower | (words ^ lower) >> np.uint64((8 - bits) * count)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits])


def _by_row(lines: Bytes, size: int) -> Bytes:
    """From [panel][superblock][line][row][`size` bytes] to [row][superblock][its bytes of all the lines]."""
    panels, superblocks = lines.shape[:2]
    items = lines.view(f"<u{size}").reshape(panels, superblocks, -1, PANEL_ROWS).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(items).reshape(panels * PANEL_ROWS, superblocks, -1).view(np.uint8)


def _plane(lines: Bytes) -> Bytes:
    """From [row][block][a line for each bit][4 bytes] to a byte for each column."""
    bits, words = lines.shape[2], lines.view("<u4")[..., 0]
    mask = np.uint32(0x01010101 * (2**bits - 1))
    fields = np.stack([words >> np.uint32(shift) & mask for shift in range(0, 8, bits)], axis=-1)
    return fields.view(np.uint8).reshape(len(lines), -1)
