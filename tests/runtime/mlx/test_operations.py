"""Single operations in MLX, against NumPy."""

import numpy as np
import pytest

from edge_rag.runtime.graph import Moe
from tests.support import numpy_backend

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("count", [1, 3, 8, 9, 40])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 2, 64), (4, 4, 128), (40, 1, 64), (6, 2, 48)])
def test_attention_is_fused_on_metal_or_else_bounded_and_in_float32(mx, monkeypatch, heads, kv_heads, size, count):
    from edge_rag.runtime.backends.mlx import attention

    fused, whole = [], mx.fast.scaled_dot_product_attention

    def checked(queries, keys, values, **options):
        """The conditions are those of MLX's ScaledDotProductAttention::use_fallback."""
        tokens, group = queries.shape[2], heads // kv_heads
        fused.append(size in (64, 80, 128) if tokens > 8 else size in (64, 96, 128, 256) and tokens * group <= 32)
        if queries.dtype == mx.float16:
            assert fused[-1]
        else:
            assert heads * tokens * keys.shape[2] <= 5000
        return whole(queries, keys, values, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", checked)
    monkeypatch.setattr(attention, "SCORE_FLOATS", 5000)
    random, length = np.random.default_rng(0), count + 21
    shapes = (heads, count, size), (kv_heads, length, size), (kv_heads, length, size)
    queries, keys, values = (random.standard_normal(shape).astype(np.float16) for shape in shapes)
    found = attention.attention(mx.array(queries), mx.array(keys), mx.array(values), size**-0.5)

    keys, values = (np.repeat(each, heads // kv_heads, axis=0).astype(float) for each in (keys, values))
    shares = np.tril(np.exp(queries @ keys.swapaxes(1, 2) * size**-0.5), length - count)
    np.testing.assert_allclose(np.array(found), shares / shares.sum(axis=-1, keepdims=True) @ values, atol=0.01)
    assert all(fused) or size == 48 or heads == 40


def test_rows_beyond_float16_go_through_a_float16_product(mx):
    from edge_rag.runtime.backends.mlx.layout import Form
    from edge_rag.runtime.backends.mlx.matrices import Weight, gated

    random = np.random.default_rng(0)
    weight = Weight(Form((32, 64), "float16", 8), tuple(mx.quantize(mx.random.normal((32, 64), mx.float16), 32, 8)))
    gates, ups = (random.standard_normal((2, 3, 64)) * np.array([[2000], [1], [0]])).astype(np.float16)
    inner = np.maximum(gates, 0).astype(float) * ups
    inner[1] = gates[1] / (1 + np.exp(-gates[1].astype(float))) * ups[1]
    expected = inner @ np.array(weight.floats()).T
    found = np.array(weight.times(gated(mx.array(gates), mx.array(ups))))
    assert np.abs(expected).max() > 1e6
    assert (np.abs(found - expected).max(axis=1) <= 0.02 * expected.std(axis=1)).all()


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "rule", [{}, {"normalized": True}, {"groups": 4, "groups_used": 2, "scale": 2.5}, {"sigmoid": True, "groups": 2}]
)
def test_routing(mx, rule, biased):
    from edge_rag.runtime.backends.mlx.experts import route

    random, mixture = np.random.default_rng(0), Moe(16, 3, 32, **rule)
    logits, bias = random.standard_normal((50, 16), np.float32), random.random(16, np.float32) / 8 if biased else None
    logits[0] = 0  # of equals, the first is chosen
    chosen, shares = route(mixture, mx.array(logits), mx.array(bias) if biased else None)
    weights = np.zeros_like(logits)
    np.put_along_axis(weights, np.array(chosen), np.array(shares), axis=1)
    np.testing.assert_allclose(weights, numpy_backend.route(mixture, logits, bias), atol=1e-6)


def test_limits_follow_the_open_models_and_are_put_back(mx):
    from edge_rag.runtime.backends.mlx.lease import Lease

    before, first, second = mx.get_memory_limit(), Lease(10**8), Lease(10**7)
    second.widen(5)
    assert mx.get_memory_limit() == 11 * 10**7 + 5
    first.close()
    assert mx.get_memory_limit() == 10**7 + 5
    second.close()
    assert mx.get_memory_limit() == before


def test_metal_running_out_of_memory_is_a_clear_error(mx):
    from edge_rag.runtime.backends.mlx.lease import Lease
    from edge_rag.runtime.errors import ModelFault

    lease = Lease(None)
    with pytest.raises(ModelFault, match="lower --memory"), lease.working():
        # As Metal raises it. MLX's CPU build has no such error: it crashes if the system refuses it memory.
        raise RuntimeError("[metal::malloc] Attempting to allocate 17179869184 bytes.")
    lease.close()
