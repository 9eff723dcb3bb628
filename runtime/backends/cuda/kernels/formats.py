"""Reads the packed weights that kernels_cpu/engine/formats.h describes.

A line holds four bytes of each of a panel's 16 rows. So a thread loads four rows' words at once, and a warp whole
sectors. The device functions take `panel`, pointers to the panels' first bytes, `lane`, the rows' places in them,
and `block`, which 32 columns. These are tensors of any shapes that broadcast together.
"""

from dataclasses import dataclass, replace
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.head.factors import RANK, ROW_MULTIPLE

ARC_RANK = tl.constexpr(RANK)
_IQ4 = tl.constexpr((1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241))


@dataclass(frozen=True)
class Matrix:
    type: str
    rows: int
    columns: int
    data: Tensor  # bytes, aligned to 16


@dataclass(frozen=True)
class Format:
    """A matrix, as far as its kernels are compiled for it."""

    scales: str  # a member of formats.h's Scales, or a float type
    values: int = 1  # columns in a superblock
    span: int = 32
    low_bits: int = 4
    high_bits: int = 0
    zero: int = 0  # the code that stands for 0, as `codes` gives it
    halves: int = 0
    words: int = 0
    table: bool = False
    columns: int = 0  # without an ARC matrix's low-rank ones
    panel_bytes: int = 0

    @property
    def is_float(self) -> bool:
        return self.values == 1

    @property
    def blocks(self) -> int:
        return self.columns // 32

    @property
    def block_words(self) -> int:
        return 16 * (self.low_bits + self.high_bits)

    @property
    def header_words(self) -> int:
        return 8 * self.halves + 16 * self.words

    @property
    def superblock_words(self) -> int:
        return self.header_words + self.values // 32 * self.block_words

    @property
    def lead_words(self) -> int:
        """Before a panel's first superblock. Only ARC has any."""
        return self.panel_bytes // 4 - self.columns // self.values * self.superblock_words


FORMATS = {
    "F32": Format("F32"),
    "F16": Format("F16"),
    "BF16": Format("BF16"),
    "Q4_0": Format("centred", 32, zero=8, halves=1),
    "Q4_1": Format("affine", 32, halves=2),
    "Q5_0": Format("centred", 32, high_bits=1, zero=16, halves=1),
    "Q5_1": Format("affine", 32, high_bits=1, halves=2),
    "Q8_0": Format("centred", 32, low_bits=8, zero=128, halves=1),
    "Q2_K": Format("nibbles", 256, span=16, low_bits=2, halves=2, words=4),
    "Q3_K": Format("bytes", 256, span=16, low_bits=2, high_bits=1, zero=4, halves=1, words=4),
    "Q4_K": Format("six bits", 256, halves=2, words=3),
    "Q5_K": Format("six bits", 256, high_bits=1, halves=2, words=3),
    "Q6_K": Format("bytes", 256, span=16, high_bits=2, zero=32, halves=1, words=4),
    "IQ4_NL": Format("centred", 32, zero=128, halves=1, table=True),
    "IQ4_XS": Format("bytes", 256, zero=128, halves=1, words=2, table=True),
    "ARC": Format("arc", 32),
}


@cache
def format_of(kind: str, columns: int) -> Format:
    panel_bytes = _engine.packed_bytes(kind, ROW_MULTIPLE, columns) * 16 // ROW_MULTIPLE
    return replace(FORMATS[kind], columns=columns - (RANK if kind == "ARC" else 0), panel_bytes=panel_bytes)


@triton.jit
def panel_at(data, index, rows, F: tl.constexpr):
    """A tile that overhangs the matrix reads its last panel again."""
    return data + tl.minimum(index, (rows - 1) // 16).to(tl.int64) * F.panel_bytes


@triton.jit
def floats(panel, lane, column, F: tl.constexpr):
    """Weights of a float type, as float32."""
    at = column * 16 + lane
    if F.scales == "F32":
        values = tl.load(panel.to(tl.pointer_type(tl.float32)) + at)
    elif F.scales == "F16":
        values = tl.load(panel.to(tl.pointer_type(tl.float16)) + at).to(tl.float32)
    else:  # as bits, since sm_75 has no such type
        values = (tl.load(panel.to(tl.pointer_type(tl.uint16)) + at).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def codes(panel, lane, block, F: tl.constexpr):
    """A tuple of the block's eight groups. Each is a word of four unsigned codes, one to a byte."""
    BLOCKS: tl.constexpr = F.values // 32
    at = block // BLOCKS * F.superblock_words + block % BLOCKS * F.block_words + (F.lead_words + F.header_words)
    first = panel.to(tl.pointer_type(tl.uint32)) + at + lane
    lines = ()
    for line in tl.static_range(F.low_bits + F.high_bits):
        lines += (tl.load(first + 16 * line),)

    groups = ()
    for group in tl.static_range(8):
        word = lines[group * F.low_bits // 8]
        if F.low_bits == 8:
            word ^= 0x80808080
        else:
            word = word >> group * F.low_bits % 8 & 0x01010101 * (2**F.low_bits - 1)
        if F.high_bits:
            high = lines[F.low_bits + group * F.high_bits // 8] >> group * F.high_bits % 8
            word |= (high & 0x01010101 * (2**F.high_bits - 1)) << F.low_bits
        if F.table:
            word = _looked_up(word)
        groups += (word,)
    return groups


@triton.jit
def _looked_up(word):
    """IQ4's values, with 128 added. Each bit of the four codes in turn halves the candidates for them."""
    one: tl.constexpr = 0x01010101
    mask = (word & one) * 255
    found = ()
    for i in tl.static_range(8):
        found += (mask & (_IQ4[2 * i] ^ _IQ4[2 * i + 1]) * one ^ _IQ4[2 * i] * one,)
    for bit in tl.static_range(1, 4):
        mask = (word >> bit & one) * 255
        halved = ()
        for i in tl.static_range(8 >> bit):
            halved += ((found[2 * i] ^ found[2 * i + 1]) & mask ^ found[2 * i],)
        found = halved
    return found[0]


@triton.jit
def scales(panel, lane, block, HALF: tl.constexpr, F: tl.constexpr):
    """The scale and offset of the block's first or second 16 columns. A weight is scale * code + offset."""
    words = panel.to(tl.pointer_type(tl.uint32))
    if F.scales == "arc":
        steps = tl.load(words + (16 + 4 * ARC_RANK) + block // 16 * 16 + lane) >> block // 2 % 8 * 4 & 15
        row_scale = tl.load(words + 0 * block + lane).to(tl.float32, bitcast=True)
        scale = row_scale * (steps + 5).to(tl.float32)
        offset = -7.5 * scale
    else:
        BLOCKS: tl.constexpr = F.values // 32
        words += block // BLOCKS * F.superblock_words
        halves = words.to(tl.pointer_type(tl.float16)) + lane
        words += 8 * F.halves + lane
        span = block % BLOCKS * (32 // F.span) + HALF * 16 // F.span
        shift = span % 4 * 8
        scale = tl.load(halves).to(tl.float32)
        if F.halves == 2:
            offset = tl.load(halves + 16).to(tl.float32)

        if F.scales == "bytes":
            scale *= (tl.load(words + span // 4 * 16) >> shift).to(tl.int8).to(tl.float32)
        elif F.scales == "nibbles":
            both = tl.load(words + span // 4 * 16) >> shift
            scale *= (both & 15).to(tl.float32)
            offset *= -(both >> 4 & 15).to(tl.float32)
        elif F.scales == "six bits":
            # The last four spans have their low nibbles in word 2, and their top bits above those of the first four.
            steps, minima, nibbles = tl.load(words) >> shift, tl.load(words + 16) >> shift, tl.load(words + 32) >> shift
            scale *= tl.where(span < 4, steps & 63, nibbles & 15 | steps >> 2 & 48).to(tl.float32)
            offset *= -tl.where(span < 4, minima & 63, nibbles >> 4 & 15 | minima >> 2 & 48).to(tl.float32)
        if F.halves == 1:
            offset = scale * -F.zero
    return scale, offset


@triton.jit
def weights(data, first_row, rows, first_column, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of float32 weights, [ROWS, COLUMNS]. What lies outside the matrix repeats some of it."""
    row = first_row + tl.arange(0, ROWS)[:, None]
    panel, lane = panel_at(data, row // 16, rows, F), row % 16
    if F.is_float:
        tile = floats(panel, lane, tl.minimum(first_column + tl.arange(0, COLUMNS)[None, :], F.columns - 1), F)
    else:
        # Joining keeps a whole block in the thread that loaded it, so its scales are worked out once.
        block = tl.minimum(first_column // 32 + tl.arange(0, COLUMNS // 32)[None, :], F.blocks - 1)
        groups = codes(panel, lane, block, F)
        values = ()
        for half in tl.static_range(2):
            if half == 0 or F.span == 16:
                scale, offset = scales(panel, lane, block, half, F)
            for i in tl.static_range(16):
                # As the low bits of 2 ** 23, a code becomes a float without the slow instruction for that.
                bits = groups[4 * half + i // 4] >> 8 * (i % 4) & 255 | 0x4B000000
                values += ((bits.to(tl.float32, bitcast=True) - 8388608.0) * scale + offset,)
        for level in tl.static_range(5):
            joined = ()
            for i in tl.static_range(16 >> level):
                joined += (tl.join(values[i], values[i + (16 >> level)]),)
            values = joined
        # This reduction costs nothing. It hides the joins, on seeing which Triton gives a product operand layouts that
        # take half as many instructions again.
        tile = tl.max(tl.reshape(values[0], (ROWS, COLUMNS, 1)), 2)
    return tile
