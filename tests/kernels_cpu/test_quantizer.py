"""Our own quantization: it must beat plain rounding to the same grid, and survive odd rows."""

import numpy as np
import pytest

from edge_rag.kernels_cpu._engine import Machine
from tests.kernels_cpu.harness import every_level, pack, read_rows

# Bits, columns that share a scale, and whether they also share an offset.
GRIDS = {
    "Q4_K": (4, 32, True),
    "Q5_K": (5, 32, True),
    "Q6_K": (6, 16, False),
    "Q5_0": (5, 32, False),
    "Q8_0": (8, 32, False),
}


def quantized(level, kind, weights, source_type="F32"):
    machine, (rows, columns) = Machine(level, 2), weights.shape
    return read_rows(machine, pack(machine, source_type, weights.view(np.uint8), columns, to=kind), rows, columns)


def plainly_rounded(weights, bits, span, affine):
    """With exact scales, which no real format has."""
    spans = weights.reshape(-1, span)
    low = spans.min(axis=1, keepdims=True) if affine else 0
    reach = np.abs(spans - low).max(axis=1, keepdims=True)
    scale = reach / (2**bits - 1 if affine else 2 ** (bits - 1) - 1)
    return (np.rint((spans - low) / scale) * scale + low).reshape(weights.shape)


@every_level
@pytest.mark.parametrize("kind", GRIDS)
def test_the_search_beats_plain_rounding(level, kind):
    weights = (0.02 * np.random.default_rng(0).standard_t(8, (83, 768))).astype(np.float32)
    error = np.mean((quantized(level, kind, weights) - weights) ** 2)
    plain = np.mean((plainly_rounded(weights, *GRIDS[kind]) - weights) ** 2)
    assert error < (1.02 if kind == "Q8_0" else 0.9) * plain


@every_level
@pytest.mark.parametrize("kind", GRIDS)
def test_odd_rows_keep_their_values(level, kind):
    noise = np.random.default_rng(0).standard_normal(512)
    spike = np.where(np.arange(512) == 5, 50, 0)
    rows = [
        0 * noise,
        0 * noise + 1,
        0 * noise - 1,
        np.abs(noise),
        -np.abs(noise),
        spike,
        -spike,
        1e3 * noise,
        1e-2 * noise,
    ]
    weights = np.float32([*rows, 1e-38 * noise])
    errors = np.abs(quantized(level, kind, weights) - weights).max(axis=1)
    assert (errors <= 2.5 * np.abs(weights).max(axis=1) / 2 ** GRIDS[kind][0] + 1e-30).all()


@every_level
def test_halves_quantize_as_their_values_do(level):
    halves = np.random.default_rng(0).standard_normal((20, 256)).astype(np.float16)
    np.testing.assert_array_equal(quantized(level, "Q4_K", halves, "F16"), quantized(level, "Q4_K", np.float32(halves)))
