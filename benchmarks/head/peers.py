"""The heads that ours is compared with: the usual quantizations on our kernels, and the ARCHead paper's recipe."""

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine

Floats = NDArray[np.float32]


class FloatHead:
    """Any matrix, in float32."""

    def __init__(self, weights: Floats) -> None:
        self._weights = weights

    def logits(self, states: Floats, output: Floats) -> None:
        np.matmul(states, self._weights.T, out=output)

    def close(self) -> None:
        pass


def quantized(weights: Floats, kind: str, machine: _engine.Machine) -> tuple[_engine.Weight, int]:
    """With its bytes. We have no quantizer for Q4_0, so gguf's is used."""
    import gguf

    source_kind, source = "F32", weights.view(np.uint8)
    if kind == "Q4_0":
        source_kind, source = kind, gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_0)
    packed = np.empty(_engine.packed_bytes(kind, *weights.shape), np.uint8)
    machine.pack(source_kind, kind, weights.shape[1], source, packed)
    return _engine.matrix(kind, len(weights), weights.shape[1], packed), packed.size


def papers_recipe(weights: Floats, states: Floats) -> tuple[Floats, int]:
    """The matrix that the recipe's factors stand for, and their bytes (arXiv 2608.02703; our own implementation)."""
    rows, width = weights.shape
    right = _right_vectors(weights, 10)
    core = _rounded((weights @ right.T).T, 5).T @ _rounded(right, 8)

    groups = (weights - core).reshape(rows, -1, 64)
    scales = np.abs(groups).max(axis=2, keepdims=True) / 7
    unit = scales.max(axis=1, keepdims=True).astype(np.float16).astype(np.float32) / 15
    scales = np.maximum(np.rint(scales / unit), 1) * unit
    result = core + (np.clip(np.rint(groups / scales), -7, 7) * scales).reshape(rows, width)

    moment = states.T.astype(np.float64) @ states / len(states)
    values, vectors = np.linalg.eigh(moment + 0.001 * moment.diagonal().mean() * np.eye(width))
    error = weights - result
    metric, inverse = ((vectors * values**power) @ vectors.T for power in (0.75, -0.75))
    right = np.linalg.eigh(metric @ (error.T @ error) @ metric)[1][:, -6:].T
    left = error @ (metric @ right.T).astype(np.float32)
    result += _rounded(left.T, 8).T @ _rounded((right @ inverse).astype(np.float32), 8)
    bits = rows * (4 * width + 4 * width // 64 + 16 + 5 * 10 + 8 * 6) + 8 * 16 * width
    return np.asarray(result, np.float32), bits // 8


def _right_vectors(matrix: Floats, count: int) -> Floats:
    return np.asarray(np.linalg.eigh(matrix.T @ matrix)[1][:, -count:].T, np.float32)


def _rounded(vectors: Floats, bits: int) -> Floats:
    """Each row with a scale of its own."""
    steps = np.abs(vectors).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.asarray(np.rint(vectors / steps) * steps, np.float32)
