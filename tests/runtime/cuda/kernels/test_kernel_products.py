"""Every weight type through every product, against float64 products of gguf's own dequantization."""

from dataclasses import replace

import numpy as np
import pytest

from edge_rag.runtime.head.factors import pack_panels
from tests.kernels_cpu.harness import FLOAT_TYPES, SCALE_BYTES, block_values

pytestmark = pytest.mark.slow
every_type = pytest.mark.parametrize("kind", [kind for kind in (*FLOAT_TYPES, *SCALE_BYTES) if kind != "MXFP4"])


def assert_is_product(result, x, weights, exact, added=0):
    """Errors grow with the terms, and an offset can be as large as the largest weight."""
    expected = x.astype(np.float64) @ weights.T
    tolerance = 2e-6 * np.abs(x).sum(axis=1, keepdims=True) * np.abs(weights).max(axis=1) + 1e-6 * np.abs(added)
    if not exact:  # each term has two roundings to float16, and the sum may have one
        tolerance += 2e-3 * np.sqrt(x.astype(np.float64) ** 2 @ weights.T**2) + 5e-4 * np.abs(expected)
    assert (np.abs(result - expected - added) <= tolerance).all()


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def inputs(rng, tokens, columns):
    """With an activation beyond float16's range, and tokens that are tiny or zero."""
    x = rng.standard_normal((tokens, columns), np.float32)
    x[0, 1] = 3e5
    x[1:2] *= 1e-9
    x[3:4] = 0
    return x


def linear(kernels, x, matrices, workspace=None):
    outputs = [kernels.blank(len(x), matrix.rows) for matrix in matrices]
    kernels.products.linear(kernels.rows(x), matrices, outputs, kernels.workspace() if workspace is None else workspace)
    return [kernels.get(output) for output in outputs]


@every_type
def test_unpacking_gives_every_value(kernels, kind):
    columns = 3 * block_values(kind)
    matrix, weights = kernels.matrix(np.random.default_rng(0), kind, 83, columns)
    output = kernels.blank(62, columns)
    kernels.products.unpack(matrix, 21, output)
    np.testing.assert_allclose(kernels.get(output), weights[21:], rtol=1e-6, atol=1e-7 * np.abs(weights).max())


@every_type
@pytest.mark.parametrize("tokens", [3, 37])
def test_products_of_every_type(kernels, kind, tokens):
    rng, columns = np.random.default_rng(tokens), 601 + -601 % block_values(kind)
    matrix, weights = kernels.matrix(rng, kind, 83, columns)
    x = inputs(rng, tokens, columns)
    assert_is_product(*linear(kernels, x, [matrix]), x, weights, exact=tokens == 3 or kind == "F32")


@pytest.mark.parametrize("tokens", [1, 9, 131])
def test_several_matrices_of_different_types_share_an_input(kernels, any_tiles, tokens):
    rng = np.random.default_rng(tokens)
    shapes = [("Q4_0", 67), ("F32", 1), ("Q8_0", 16)]
    matrices, weights = zip(*(kernels.matrix(rng, kind, rows, 96) for kind, rows in shapes), strict=True)
    x = inputs(rng, tokens, 96)
    for result, values in zip(linear(kernels, x, matrices), weights, strict=True):
        assert_is_product(result, x, values, exact=tokens == 1)


@pytest.mark.parametrize("tokens", [1, 200])
def test_rows_as_long_as_a_real_models(kernels, tokens):
    rng = np.random.default_rng(tokens)
    matrix, weights = kernels.matrix(rng, "Q4_K", 40, 4352)
    x = inputs(rng, tokens, 4352)
    assert_is_product(*linear(kernels, x, [matrix], kernels.workspace(1 << 23)), x, weights, exact=tokens == 1)


def test_a_few_tokens_get_the_results_that_they_would_alone(kernels):
    rng = np.random.default_rng(0)
    matrix, _ = kernels.matrix(rng, "Q4_K", 20, 256)
    x = inputs(rng, kernels.tiles.FEW_TOKENS, 256)
    np.testing.assert_array_equal(linear(kernels, x, [matrix])[0][-1:], linear(kernels, x[-1:], [matrix])[0])


@pytest.fixture(params=["matvec", "tiled", "library"])
def tokens(request, kernels, monkeypatch):
    tiles = replace(kernels.launching.current_tiles(), library_tokens=9 if request.param == "library" else None)
    monkeypatch.setattr(kernels.products, "current_tiles", lambda: tiles)
    return 2 if request.param == "matvec" else 19


@pytest.mark.parametrize("workspace", [30_000, 120_000])
def test_products_are_added_whatever_the_workspace(kernels, tokens, workspace):
    rng = np.random.default_rng(0)
    matrix, weights = kernels.matrix(rng, "Q6_K", 147, 256)
    x, before = inputs(rng, tokens, 256), rng.standard_normal((tokens, 147), np.float32)
    output = kernels.rows(before)
    kernels.products.linear(kernels.rows(x), [matrix], [output], kernels.workspace(workspace), add=True)
    assert_is_product(kernels.get(output), x, weights, exact=tokens == 2, added=before)


def test_a_workspace_that_is_too_small_is_refused(kernels):
    matrix, _ = kernels.matrix(np.random.default_rng(0), "Q8_0", 16, 64)
    with pytest.raises(ValueError, match="workspace lacks"):
        linear(kernels, np.ones((20, 64)), [matrix], kernels.workspace(1000))


def test_gated_linear(kernels, tokens):
    rng = np.random.default_rng(0)
    (gate, gates), (up, ups) = kernels.matrix(rng, "Q4_K", 70, 256), kernels.matrix(rng, "Q5_K", 70, 256)
    x, output = inputs(rng, tokens, 256), kernels.blank(tokens, 70)
    kernels.products.gated_linear(kernels.rows(x), gate, up, output, kernels.workspace())
    expected = silu(x @ gates.T) * (x @ ups.T)
    tolerance = (1e-5 if tokens == 2 else 3e-3) * np.abs(expected).max(axis=1, keepdims=True)
    assert (np.abs(kernels.get(output) - expected) <= tolerance).all()


@pytest.mark.parametrize("kind", ["Q5_0", "BF16"])
def test_each_head_has_its_own_rows_and_columns(kernels, tokens, kind):
    rng = np.random.default_rng(0)
    matrix, weights = kernels.matrix(rng, kind, 3 * 48, 96)
    x, output = rng.standard_normal((tokens, 3 * 96), np.float32), kernels.blank(tokens, 3 * 48)
    kernels.products.head_linear(kernels.rows(x), matrix, output, 3, kernels.workspace())
    for parts in zip(np.hsplit(kernels.get(output), 3), np.hsplit(x, 3), np.vsplit(weights, 3), strict=True):
        assert_is_product(*parts, exact=tokens == 2)


@pytest.mark.parametrize(("vocabulary", "width"), [(17, 40), (131, 1100)])
def test_compressed_head(kernels, vocabulary, width):
    rng, rows, padded = np.random.default_rng(width), vocabulary + -vocabulary % 64, width + -width % 64
    row_scales, low_rank = (
        rng.uniform(0.001, 0.01, rows).astype(np.float32),
        rng.integers(-128, 128, (32, rows), np.int8),
    )
    steps, codes = rng.integers(5, 21, (padded // 64, rows), np.uint8), rng.integers(0, 16, (padded, rows), np.uint8)
    data = kernels.put(pack_panels(row_scales, low_rank, steps, codes).ravel())
    panels = kernels.formats.Matrix("ARC", vocabulary, padded + 32, data)
    weights = np.vstack([(codes - 7.5) * np.repeat(steps, 64, axis=0) * row_scales, low_rank]).T[:vocabulary]
    projection, factors = kernels.matrix(rng, "F16", 32, width)
    scales = np.concatenate([rng.uniform(0.5, 2, padded), rng.uniform(1e-4, 1e-3, 32)]).astype(np.float32)
    states, output = rng.standard_normal((2, width), np.float32), kernels.blank(2, vocabulary)

    kernels.products.arc_logits(
        kernels.rows(states), panels, projection, kernels.put(scales), output, kernels.workspace()
    )
    extended = np.hstack([states, np.zeros((2, padded - width)), states @ factors.T]) * scales
    assert (
        np.abs(kernels.get(output) - extended @ weights.T) <= 2e-6 * np.abs(extended) @ (1 + np.abs(weights.T))
    ).all()


@pytest.mark.parametrize(("size", "runs"), [(24, 3), (4100, 1)])
def test_norm_in_place(kernels, size, runs):
    rng = np.random.default_rng(size)
    x, weight = inputs(rng, 4, size * runs), rng.standard_normal(size, np.float32)
    rows = kernels.rows(x)
    kernels.rowwise.norm(rows, kernels.put(weight), rows, 1e-5)
    parts = x.astype(np.float64).reshape(4, runs, size)
    expected = parts / np.sqrt((parts**2).mean(axis=2, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(kernels.get(rows), expected.reshape(x.shape), rtol=1e-5)


def test_adding(kernels):
    x, other = np.random.default_rng(0).standard_normal((2, 3, 4100), np.float32)
    kernels.rowwise.add(rows := kernels.rows(x), kernels.rows(other))
    np.testing.assert_array_equal(kernels.get(rows), x + other)
