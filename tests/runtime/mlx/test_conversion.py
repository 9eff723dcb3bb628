"""GGUF's types in MLX's form, against the gguf package. These read the bytes themselves, and need no MLX."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.runtime.backends.mlx import affine
from edge_rag.runtime.backends.mlx.conversion import encoded
from edge_rag.runtime.backends.mlx.layout import KEPT_BITS, WIDENED_BITS, Form, MlxTensor, whole_lines
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from tests.kernels_cpu.harness import FLOAT_TYPES, random_rows

ROWS, COLUMNS = 600, 512  # more than one piece, and the last one short


def codes_in(stream, bits):
    return np.unpackbits(stream.ravel(), bitorder="little").reshape(-1, bits) @ 2 ** np.arange(bits)


def converted(folder, kind, precision):
    """The weights after conversion, and before."""
    source, expected = random_rows(np.random.default_rng(0), kind, ROWS, COLUMNS)
    source.tofile(folder / "tensor")
    tensor = StoredTensor(folder / "tensor", 0, TENSOR_TYPES[kind], (ROWS, COLUMNS))
    form = Form(tensor.shape, precision, (KEPT_BITS | WIDENED_BITS).get(kind, 0))
    pieces = encoded(start_machine(1), tensor, MlxTensor(kind, tensor.shape, 0, form.size, form))
    data, arrays, offset = b"".join(piece.tobytes() for piece in pieces), [], 0
    assert len(data) == form.size
    for dtype, _, size in form.parts:
        arrays.append(np.frombuffer(data[offset : offset + size], dtype))
        offset += whole_lines(size)
    if form.bits:
        codes = codes_in(arrays[0].view(np.uint8), form.bits).reshape(-1, form.group)
        arrays = [codes * arrays[1][:, None].astype(float) + arrays[2][:, None]]
    return arrays[0].reshape(ROWS, COLUMNS), expected


def test_every_type_has_a_form():
    assert {*KEPT_BITS, *WIDENED_BITS, *FLOAT_TYPES} == set(TENSOR_TYPES) - {"MXFP4"}  # which is refused


@pytest.mark.parametrize("kind", [*KEPT_BITS, *FLOAT_TYPES])
def test_kept_types_lose_at_most_the_rounding_of_their_scales(kind, tmp_path):
    weights, expected = converted(tmp_path, kind, "float32")
    np.testing.assert_allclose(weights, expected, rtol=0, atol=2e-7 * np.abs(expected).max())
    weights, _ = converted(tmp_path, kind, "float16")
    exact = kind not in ("Q4_K", "Q5_K", "IQ4_XS", "F32", "BF16")
    assert (weights - expected).std() <= (1e-7 if exact else 2**-11) * expected.std()


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("kind", WIDENED_BITS)
def test_widened_types_are_off_by_at_most_half_a_step(kind, precision, tmp_path):
    weights, expected = (each.reshape(-1, 32) for each in converted(tmp_path, kind, precision))
    half_step = np.ptp(expected, axis=1) / (2 ** WIDENED_BITS[kind] - 1) / 2
    assert (np.abs(weights - expected).max(axis=1) <= half_step + 2**-10 * np.abs(expected).max(axis=1)).all()


def test_a_group_of_equal_weights_survives_rounding():
    rows = affine.rounded(np.array([[0.0] * 32 + [0.25] * 32], np.float32), 8, "float16")
    assert (rows.codes.max(), rows.scales.max(), rows.offsets.tolist()) == (0, 0, [[0, 0.25]])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([4, 5, 8]), st.binary(min_size=64, max_size=64))
def test_codes_become_one_stream_of_bits(bits, data):
    codes = np.frombuffer(data, np.uint8).reshape(2, 32) >> 8 - bits
    assert codes_in(affine.bit_stream(codes, bits), bits).tolist() == codes.ravel().tolist()
