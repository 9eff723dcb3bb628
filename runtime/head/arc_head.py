"""Logits from a compressed head, with the best few computed again from the checkpoint's own rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.head.dense import HEAD_BATCH, Product
from edge_rag.runtime.head.factors import RANK, Factors, padded_width
from edge_rag.runtime.weights.rows import TensorRows

RESCORED = 64


class ArcHead:
    """A `Head`. With no `rows`, nothing is rescored and the disk is never read."""

    def __init__(self, factors: Factors, machine: _engine.Machine, rows: TensorRows | None) -> None:
        self._rows = rows
        self._scales = factors.scales
        vocabulary, width, columns = factors.vocabulary, factors.width, padded_width(factors.width) + RANK
        self._extended = np.zeros((HEAD_BATCH, columns), np.float32)
        self._projection = Product(_engine.matrix("F16", RANK, width, factors.projection), RANK, width, machine)
        self._panels = Product(_engine.matrix("ARC", vocabulary, columns, factors.panels), vocabulary, columns, machine)

    def logits(self, states: NDArray[np.float32], output: NDArray[np.float32]) -> None:
        extended = self._extended[: len(states)]
        extended[:, : states.shape[1]] = states
        extended[:, -RANK:] = self._projection.of(states)
        output[:] = self._panels.of(extended * self._scales)
        if self._rows:
            rescore(self._rows, states, output)


@dataclass
class ArcWeights:
    """A compressed head as any back end is given it."""

    factors: Factors
    checkpoint: Checkpoint
    rescoring: bool

    def take(self) -> Factors:
        """For a device that makes its own copy: the host's then goes with the caller's last reference."""
        factors = self.factors
        del self.factors
        return factors


def rescore(
    rows: TensorRows, states: NDArray[np.float32], output: NDArray[np.float32], among: NDArray[np.intp] | None = None
) -> None:
    """Replace each state's best logits in `output` with exact ones: the best of all, or of the tokens `among`."""
    exact = np.empty((RESCORED, rows.shape[1]), np.float32)
    for state, logits in zip(states, output, strict=True):
        tokens = best_tokens(logits, RESCORED) if among is None else among[best_tokens(logits[among], RESCORED)]
        rows.read(tokens.tolist(), exact)
        # Not BLAS, whose order of summing may depend on its threads.
        logits[tokens] = np.einsum("ij,j->i", exact[: len(tokens)], state)


def exact_rows(checkpoint: Checkpoint, machine: _engine.Machine) -> TensorRows:
    return TensorRows(checkpoint.tensors[checkpoint.graph.head_weight], machine)


def best_tokens(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The places of the `count` largest, the earlier first among equals. Fewer, if some are not numbers."""
    if len(logits) <= count:
        return np.arange(len(logits))
    # The largest of each of many sets give a floor that few others reach, far sooner than a partition of them all.
    sets = min(16 * count, len(logits))
    peaks = logits[: len(logits) // sets * sets].reshape(-1, sets).max(axis=0)
    reaching = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return reaching[np.argsort(-logits[reaching], kind="stable")[:count]]
