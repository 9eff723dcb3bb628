"""One-bit codes (RaBitQ), from which a cosine is estimated with a known error.

A unit vector is split into its *lean*, its part along a fixed axis, and the rest. The rest is rotated into up to a
sixth more dimensions than it has, and only the signs are kept, with the *scale* that makes their estimate unbiased.

The axis is the direction that all of an embedder's vectors share. It comes from the embedder and not from the
library, so a code suits whatever is added later, and is the same wherever and whenever its text is embedded.

Everything here is part of the stored format.
"""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_LEAN_STEP = 1 / 127
_SCALE_STEP = 1.4 / 255
_MIXING_ROUNDS = 4
_REFINEMENTS = 4
# An estimate's standard deviation, times the root of the number of bits, where query and chunk have no lean.
_ERROR = 0.70


@dataclass(frozen=True)
class Probe:
    """A query, as the native index takes it.

    `error` is the standard deviation of its estimates. `spread` is how widely its cosines range: 1 for an embedder
    whose vectors share nothing, and less for one that puts all texts close together.
    """

    weights: Floats
    lean: float
    error: float
    spread: float


def code_bits(dimensions: int) -> int:
    return max(dimensions * 7 // 6, dimensions + 63) // 64 * 64


@cache
def _rotation(bits: int) -> Floats:
    """Orthogonal, from sign flips, shuffles and Hadamard blocks. NumPy's generators may change; SHAKE won't."""
    block = np.ones((1, 1), np.float32)
    while len(block) < 64:
        block = np.block([[block, block], [block, -block]])
    matrix: NDArray[Any] = np.eye(bits, dtype=np.float32)
    for number in range(_MIXING_ROUNDS):
        noise = np.frombuffer(hashlib.shake_256(f"edge-rag rotation {number}".encode()).digest(8 * bits), "<u8")
        matrix = matrix[:, np.argsort(noise, kind="stable")] * np.where(noise & 1, 1, -1).astype(np.float32)
        matrix = (matrix.reshape(bits, -1, 64) @ (block / 8)).reshape(bits, bits)
    return matrix


class Quantizer:
    def __init__(self, axis: Floats) -> None:
        self.bits = code_bits(len(axis))
        self._axis = axis / np.linalg.norm(axis)
        self._frame, self._spare = np.split(_rotation(self.bits), [len(axis)])

    def _split(self, vectors: Floats) -> tuple[Floats, Floats]:
        lean = vectors @ self._axis
        return lean, (vectors - lean[..., None] * self._axis) @ self._frame

    def encode(self, vectors: Floats) -> NDArray[np.uint8]:
        """A row for each vector: its bits, lowest first, then its lean as int8 and its scale as uint8."""
        lean, rest = self._split(vectors)
        length = np.maximum(np.linalg.norm(rest, axis=1), 1e-9)
        target = rest * (self.bits**0.5 / length)[:, None]
        signs = np.sign(target)
        # No query has a part in the spare dimensions, so rounding error that is pushed into them costs nothing.
        for _ in range(_REFINEMENTS):
            signs = np.sign(target + signs @ self._spare.T @ self._spare)
        scale = length * self.bits / np.maximum((target * signs).sum(axis=1), 1)
        return np.column_stack(
            (
                np.packbits(signs > 0, axis=1, bitorder="little"),
                np.rint(lean / _LEAN_STEP).astype(np.int8).view(np.uint8),
                np.rint(scale / _SCALE_STEP).clip(1, 255).astype(np.uint8),
            )
        )

    def probe(self, query: Floats) -> Probe:
        lean, rest = self._split(query)
        weights = (rest * (_SCALE_STEP / self.bits**0.5)).astype(np.float32)
        # Both grow with the rests of the query and of the chunk, and the two are about as long.
        spread = max(float(rest @ rest), 1e-3)
        error = _ERROR * spread / self.bits**0.5 + _LEAN_STEP * abs(float(lean)) / 4
        return Probe(weights, float(lean) * _LEAN_STEP, error, spread)
