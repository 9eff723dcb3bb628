import hashlib

import numpy as np
import pytest

from edge_rag.index.quantizer import Quantizer, code_bits
from edge_rag.kernels_cpu import _search


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("dimensions", [100, 384, 768])
@pytest.mark.parametrize("lean", [0, 2])
def test_estimates_are_unbiased_and_err_as_stated(dimensions, lean):
    random = np.random.default_rng(0)
    axis, query = unit(random.standard_normal((2, dimensions)))
    vectors = unit(unit(random.standard_normal((256, dimensions))) + 0.4 * query + lean * axis)
    query = unit(query + lean * axis)
    quantizer = Quantizer(axis)
    index = _search.Index(quantizer.bits // 64)
    index.load_codes(0, b"\xff" * 32 + quantizer.encode(vectors).tobytes())
    probe = quantizer.probe(query)
    errors = index.estimates(probe.weights, probe.lean, range(256)) - vectors @ query
    assert abs(errors.mean()) < probe.error / 4
    assert 0.7 < errors.std() / probe.error < 1.15


@pytest.mark.parametrize("dimensions", [384, 512, 768, 1024])
def test_a_code_is_under_four_percent_of_float32(dimensions):
    assert code_bits(dimensions) / 8 + 2 <= 0.04 * 4 * dimensions


def test_the_rotation_is_that_of_format_version_1():
    """Its entries are exact binary fractions. If they change, every stored code becomes noise."""
    weights = Quantizer(np.eye(384, dtype=np.float32)[0]).probe(np.eye(384, dtype=np.float32)[1]).weights
    assert hashlib.sha256(np.packbits(weights > 0).tobytes()).hexdigest()[:16] == "6b6e3e3f922d6975"


def test_a_vector_on_the_axis_has_a_code():
    axis = np.eye(64, dtype=np.float32)[0]
    assert Quantizer(axis).encode(axis[None])[0, -2:].tolist() == [127, 1]
