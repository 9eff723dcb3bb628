"""A compressed head's arrays. The layout of its panels is in kernels_cpu/engine/formats.h.

For a hidden state h, the logits are `panels` times (h, zeros up to a whole group, projection @ h) * scales.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine

GROUP = 64  # columns of the residual that share a scale
RANK = 32  # low-rank columns: the core's, then the correction's
LEAST_STEP, GREATEST_STEP = 5, 20  # a group's step, in units of its row's scale
CENTRE = 7.5  # the code that would stand for 0
ROW_MULTIPLE = 64  # the kernels pad a matrix's rows to this
PANEL_ROWS = 16


def padded_width(width: int) -> int:
    return width + -width % GROUP


def part_bytes(vocabulary: int, width: int) -> list[int]:
    """The sizes of the parts of `Factors.memory`, in order. Each is a multiple of 64."""
    columns = padded_width(width) + RANK
    panels, projection = _engine.packed_bytes("ARC", vocabulary, columns), _engine.packed_bytes("F16", RANK, width)
    return [panels, projection, 4 * columns]


def resident_bytes(vocabulary: int, width: int) -> int:
    return sum(part_bytes(vocabulary, width))


@dataclass(frozen=True)
class Factors:
    vocabulary: int
    width: int
    memory: NDArray[np.uint8]

    @property
    def panels(self) -> NDArray[np.uint8]:
        return self._part(0)

    @property
    def projection(self) -> NDArray[np.uint8]:
        """A packed F16 matrix of RANK rows."""
        return self._part(1)

    @property
    def scales(self) -> NDArray[np.float32]:
        return self._part(2).view(np.float32)

    def _part(self, index: int) -> NDArray[np.uint8]:
        sizes = part_bytes(self.vocabulary, self.width)
        return self.memory[sum(sizes[:index]) :][: sizes[index]]


def pack_panels(
    row_scales: NDArray[np.float32], low_rank: NDArray[np.int8], steps: NDArray[np.uint8], codes: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Every array has the head's rows, a multiple of ROW_MULTIPLE, on its last axis. Gives a row for each panel."""
    rows = len(row_scales)
    nibbles = np.pad(steps - np.uint8(LEAST_STEP), ((0, -len(steps) % 8), (0, 0)))
    fours = codes.reshape(-1, 2, 4, rows)

    def by_panel(lines: NDArray[np.generic]) -> NDArray[np.uint8]:
        panels = lines.reshape(-1, rows // PANEL_ROWS, PANEL_ROWS).transpose(1, 0, 2)
        return np.ascontiguousarray(panels).reshape(rows // PANEL_ROWS, -1).view(np.uint8)

    def words(low: NDArray[np.uint8], high: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """Pairs of nibbles as bytes, and each four bytes of a row as one word."""
        octets = (low | high << 4).reshape(-1, 4, rows)
        return np.stack([octets[:, i] for i in range(4)], axis=-1).view(np.uint32)

    paired = words(nibbles[0::2], nibbles[1::2]), words(fours[:, 0], fours[:, 1])
    return np.hstack([by_panel(row_scales), by_panel(low_rank), *map(by_panel, paired)])


def low_rank_of(panels: NDArray[np.uint8]) -> NDArray[np.int8]:
    """A view of the low-rank columns of `pack_panels`' result, as [panel][column][row]."""
    start = 4 * PANEL_ROWS
    return panels[:, start : start + RANK * PANEL_ROWS].view(np.int8).reshape(len(panels), RANK, PANEL_ROWS)
