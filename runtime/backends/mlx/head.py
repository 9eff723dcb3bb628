"""The output heads: the checkpoint's own, and the compressed one."""

import mlx.core as mx
import numpy as np

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.mlx import affine
from edge_rag.runtime.backends.mlx.layout import Form, Precision, arc_forms
from edge_rag.runtime.backends.mlx.matrices import Weight, host_view
from edge_rag.runtime.head.factors import PANEL_ROWS, RANK, Factors, padded_width
from edge_rag.runtime.tensors import unpacked

_PANELS_AT_ONCE = 16


class ArcProduct:
    """The compressed head's codes are kept as they are, and only rearranged, a few rows at a time."""

    def __init__(self, factors: Factors, precision: Precision, machine: _engine.Machine) -> None:
        width = factors.width
        self._residual, self._low_rank = map(_zeros, arc_forms(factors.vocabulary, width, precision))
        panel_bytes = _engine.packed_bytes("ARC", 64, padded_width(width) + RANK) * PANEL_ROWS // 64
        panels = factors.panels.reshape(-1, panel_bytes)
        for first in range(0, len(panels), _PANELS_AT_ONCE):
            some = panels[first : first + _PANELS_AT_ONCE]
            _fill(self._residual, first * PANEL_ROWS, affine.arc_residual(some, width))
            _fill(self._low_rank, first * PANEL_ROWS, affine.arc_low_rank(some))

        projection = unpacked(machine, _engine.matrix("F16", RANK, width, factors.projection), range(RANK), width)
        self._projection = mx.array(projection.T * factors.scales[-RANK:])
        self._scales = mx.array(factors.scales[:width])
        self._padding = padded_width(width) - width

    def times(self, states: mx.array) -> mx.array:
        states = states.astype(mx.float32)
        residual = self._residual.times(mx.pad(states * self._scales, [(0, 0), (0, self._padding)]))
        return residual + self._low_rank.times(states @ self._projection)


def _zeros(form: Form) -> Weight:
    return Weight(form, tuple(mx.zeros(shape, getattr(mx, kind)) for kind, shape, _ in form.parts))


def _fill(weight: Weight, first: int, rows: affine.Affine) -> None:
    codes = affine.bit_stream(rows.codes, weight.form.bits).reshape(len(rows.codes), -1).view(np.uint32)
    for array, values in zip(weight.arrays, (codes, rows.scales, rows.offsets), strict=True):
        place = host_view(array)[first : first + len(values)]
        place[:] = values[: len(place)]
