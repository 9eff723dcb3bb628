"""Fits a compressed head to a checkpoint's own, a piece of the vocabulary at a time.

The head becomes core + residual + correction. The core holds the head's strongest directions, which shrinks what is
left to round. The correction holds the rounding error along the states' strongest directions, so the rounding is free
to push its error there.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.head import factors as layout
from edge_rag.runtime.head.factors import PANEL_ROWS, RANK, ROW_MULTIPLE, Factors
from edge_rag.runtime.head.rounding import Feedback, Floats
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.rows import TensorRows

CORE_RANK = 10
PIECE_ROWS = 1024
SLACK_BYTES = 16 << 20  # for BLAS's buffers and the allocator's gaps, in each thread
_SAMPLE_ROWS = 2048
_SEED = 0


def working_bytes(vocabulary: int, width: int, states: int, threads: int) -> int:
    """An upper bound on what `fit` holds beside its result, the given states included."""
    width = layout.padded_width(width)
    pieces = max(3 * _SAMPLE_ROWS, 4 * threads * PIECE_ROWS)
    return 4 * (width * (width + 2 * states + pieces) + 2 * RANK * vocabulary) + threads * SLACK_BYTES


def unthreaded_products() -> AbstractContextManager[object]:
    """BLAS would ignore --threads, and most of these products are too small for it to share out well."""
    from threadpoolctl import threadpool_limits

    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits


def fit(
    rows: TensorRows,
    states: Floats,
    machine: _engine.Machine,
    threads: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Factors:
    """`states` are final states after the norm. `progress` counts rows. The result does not depend on `threads`."""
    vocabulary = rows.shape[0]
    progress(0, vocabulary)
    with unthreaded_products():
        fitting = _Fitting(rows, states)
        workers = ThreadPoolExecutor(threads, "edge-rag-head")
        try:
            for done in workers.map(fitting.round_piece, range(0, vocabulary, PIECE_ROWS)):
                progress(done, vocabulary)
        finally:
            workers.shutdown(cancel_futures=True)
    return fitting.finish(machine)


class _Fitting:
    def __init__(self, rows: TensorRows, states: Floats) -> None:
        self._rows = rows
        vocabulary, width = rows.shape
        self._padding = layout.padded_width(width) - width
        self._factors = Factors(vocabulary, width, allocate(layout.resident_bytes(vocabulary, width)))
        padded_rows = vocabulary + -vocabulary % ROW_MULTIPLE
        self._panels = self._factors.panels.reshape(padded_rows // PANEL_ROWS, -1)
        self._correction = np.zeros((RANK - CORE_RANK, padded_rows), np.float32)

        random = np.random.default_rng(_SEED)
        self._choose_core(random)
        scaled = np.pad(states, ((0, 0), (0, self._padding)))
        scaled *= self._spread
        self._strongest = _strongest_directions(scaled, RANK - CORE_RANK, random)
        for start in range(0, len(scaled), PIECE_ROWS):
            some = scaled[start : start + PIECE_ROWS]
            some -= some @ self._strongest.T @ self._strongest
        self._feedback = Feedback(scaled)

    def _choose_core(self, random: np.random.Generator) -> None:
        vocabulary, width = self._rows.shape
        chosen = np.sort(random.choice(vocabulary, min(_SAMPLE_ROWS, vocabulary), replace=False))
        sample = np.empty((len(chosen), width), np.float32)
        self._rows.read(chosen.tolist(), sample)
        sample = np.pad(_finite(sample), ((0, 0), (0, self._padding)))
        self._core = _strongest_directions(sample, CORE_RANK, random).astype(np.float16).astype(np.float32)
        weights = sample @ self._core.T
        # Whatever a row outside the sample loses to clipping stays in its residual.
        self._core_steps = _byte_steps(1.5 * weights.T)
        sample -= weights @ self._core
        # Columns are divided by their spread, so that a wide one does not coarsen its group.
        spread = np.sqrt(np.einsum("ij,ij->j", sample, sample) / len(sample))
        self._spread = np.maximum(spread, 0.1 * float(spread.mean()) or 1.0)

    def round_piece(self, start: int) -> int:
        """Returns the row after the piece."""
        stop = min(start + PIECE_ROWS, self._rows.shape[0])
        end = stop + -stop % ROW_MULTIPLE
        values = np.zeros((len(self._spread), end - start), np.float32)
        for first in range(start, stop, ROW_MULTIPLE):  # a transposition this small stays in the cache
            some = _finite(self._rows.span(first, min(first + ROW_MULTIPLE, stop))).T
            values[: len(some), first - start :][:, : some.shape[1]] = some

        low_rank = np.zeros((RANK, end - start), np.int8)
        low_rank[:CORE_RANK] = _to_bytes(self._core @ values, self._core_steps)
        values -= self._core.T @ (low_rank[:CORE_RANK] * self._core_steps[:, None])
        values /= self._spread[:, None]
        row_scales, steps, codes = self._feedback.round(values)
        self._correction[:, start:end] = self._strongest @ values
        self._panels[start // PANEL_ROWS : end // PANEL_ROWS] = layout.pack_panels(row_scales, low_rank, steps, codes)
        return stop

    def finish(self, machine: _engine.Machine) -> Factors:
        steps = _byte_steps(self._correction)
        for column, (values, step) in enumerate(zip(self._correction, steps, strict=True), CORE_RANK):
            layout.low_rank_of(self._panels)[:, column] = _to_bytes(values[None], step[None]).reshape(-1, PANEL_ROWS)

        directions = self._strongest * self._spread
        lengths = np.linalg.norm(directions, axis=1)  # taken out, so that the directions suit F16
        projection = np.vstack([self._core, directions / lengths[:, None]])[:, : self._factors.width]
        halves = np.ascontiguousarray(projection, np.float16).view(np.uint8)
        machine.pack("F16", "F16", self._factors.width, halves, self._factors.projection)
        self._factors.scales[:] = np.concatenate([self._spread, self._core_steps, steps * lengths])
        return self._factors


def _strongest_directions(rows: Floats, count: int, random: np.random.Generator) -> Floats:
    """The first right singular vectors, as rows, by subspace iteration."""
    basis = random.standard_normal((rows.shape[1], count + 8), np.float32)
    for _ in range(6):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    along = rows @ basis
    return np.ascontiguousarray((basis @ np.linalg.eigh(along.T @ along)[1][:, ::-1][:, :count]).T, np.float32)


def _byte_steps(rows: Floats) -> Floats:
    return np.asarray(np.maximum(np.abs(rows).max(axis=1) / 127, 1e-30), np.float32)


def _to_bytes(rows: Floats, steps: Floats) -> NDArray[np.int8]:
    limit = 127 * steps[:, None]
    return np.asarray(np.rint(np.clip(rows, -limit, limit) / steps[:, None]), np.int8)


def _finite(rows: Floats) -> Floats:
    if not np.isfinite(rows).all():
        raise ModelFault("The model's output head is damaged: some of it is not numbers. Download or copy it again.")
    return rows
