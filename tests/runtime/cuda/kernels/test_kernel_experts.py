"""Routing against the reference back end's, and experts against float64 products of gguf's dequantization."""

import numpy as np
import pytest

from edge_rag.runtime.graph import Moe
from edge_rag.runtime.weights.layout import PackedTensor
from tests.kernels_cpu.harness import random_rows
from tests.support import numpy_backend

pytestmark = pytest.mark.slow

every_rule = pytest.mark.parametrize(
    "mixture",
    [
        Moe(1, 1, 0),
        Moe(60, 4, 0, normalized=True),
        Moe(30, 6, 0, groups=5, groups_used=2, scale=16),
        Moe(36, 5, 0, sigmoid=True, groups=6, groups_used=3, normalized=True, scale=2.5),
        Moe(5, 2, 0, sigmoid=True, groups=5, groups_used=2),
    ],
)


def route(kernels, mixture, logits, bias):
    chosen, shares = (kernels.put(np.full((len(logits), mixture.used), -1, kind)) for kind in (np.int32, np.float32))
    kernels.routing.route(kernels.rows(logits), bias if bias is None else kernels.put(bias), mixture, chosen, shares)
    return chosen.cpu().numpy(), shares.cpu().numpy()


@every_rule
def test_routing_follows_the_reference(kernels, mixture):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((131, mixture.experts), np.float32)
    logits[0], logits[1] = 0, logits[1].round()  # ties
    bias = rng.normal(-1, 0.2, mixture.experts).astype(np.float32) if mixture.sigmoid else None
    weights = np.zeros_like(logits)
    np.put_along_axis(weights, *route(kernels, mixture, logits, bias), axis=1)
    np.testing.assert_allclose(weights, numpy_backend.route(mixture, logits, bias), rtol=1e-5)


@every_rule
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_logits_still_choose_experts_that_exist(kernels, mixture):
    logits = np.repeat([[np.nan], [np.inf], [-np.inf]], mixture.experts, axis=1)
    chosen, _ = route(kernels, mixture, logits, np.zeros(mixture.experts, np.float32) if mixture.sigmoid else None)
    assert all(len(set(each) & set(range(mixture.experts))) == mixture.used for each in chosen)


def check_experts(kernels, tokens, first_offset=0):
    """Five experts lie in the pool backwards. One is left out, one is never chosen, and one always is."""
    rng, width, hidden = np.random.default_rng(tokens), 256, 96
    shapes = [("Q4_K", hidden, width), ("Q6_K", hidden, width), ("Q5_0", width, hidden)]
    rows = [[random_rows(rng, *shape) for shape in shapes] for _ in range(5)]
    packed = [
        [kernels.packed(k, source, c) for (k, _, c), (source, _) in zip(shapes, each, strict=True)] for each in rows
    ]
    edges = np.cumsum([0, *map(len, packed[0])]).tolist()
    places = [PackedTensor(kind, tuple(shape), edge, 0) for (kind, *shape), edge in zip(shapes, edges, strict=False)]
    data = kernels.put(np.concatenate([part for each in packed[::-1] for part in each]))
    pool = data.new_empty(first_offset + len(data))
    pool[first_offset:] = data
    offsets = first_offset + edges[-1] * np.arange(5, dtype=np.int64)[::-1]
    offsets[3] = -1
    chosen = np.array([rng.permutation([2, *rng.choice([0, 3, 4], 2, replace=False)]) for _ in range(tokens)], np.int32)
    shares = rng.uniform(0.1, 1, chosen.shape).astype(np.float32)
    x, inputs = rng.standard_normal((2, tokens, width))
    inputs[0] *= 100  # its hidden values are beyond float16

    result, experts = kernels.rows(x), kernels.experts.Experts(pool, kernels.put(offsets), *places)
    operands = kernels.rows(inputs), kernels.put(chosen), kernels.put(shares)
    kernels.experts.add_experts(result, *operands, experts, kernels.workspace(1 << 22))
    for (token, rank), expert in np.ndenumerate(chosen):
        if expert != 3:
            (_, gate), (_, up), (_, down) = rows[expert]
            gates = gate @ inputs[token]
            x[token] += shares[token, rank] * down @ (gates * (1 + np.tanh(gates / 2)) / 2 * (up @ inputs[token]))
    tolerance = (1e-5 if tokens <= kernels.tiles.FEW_TOKENS else 3e-3) * np.abs(x).max(axis=1, keepdims=True)
    assert (np.abs(kernels.get(result) - x) <= tolerance).all()


# Rows of visits that are left out hold whatever the workspace did, and are narrowed with the others.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [1, 3, 9, 35])
def test_experts_are_added(kernels, tokens):
    check_experts(kernels, tokens)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_may_lie_beyond_four_gigabytes(kernels, tokens):
    check_experts(kernels, tokens, first_offset=1 << 32)


def test_visits_are_sorted_into_runs_of_one_expert(kernels):
    chosen = np.random.default_rng(0).choice([0, 2, 3, 5], 2100, p=[0.9, 0.01, 0.04, 0.05]).astype(np.int32)
    visits = kernels.launching.Visits(kernels.put(chosen), kernels.put(np.array([0, 0, 0, -1, 0, 0, 0], np.int64)), 1)
    order = kernels.experts._sorted_visits(visits, 16, kernels.workspace().zero_())[0].cpu().numpy()
    own = [np.flatnonzero(chosen == expert) for expert in (0, 2, 5)]
    expected = np.concatenate([np.pad(each, (0, -len(each) % 16), constant_values=-1) for each in own])
    np.testing.assert_array_equal(order, np.pad(expected, (0, len(order) - len(expected)), constant_values=-1))
