"""The fit and the head that it gives, against float64 products of gguf's own dequantization."""

import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.kernels_cpu._engine import Machine
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.head import check, factors, fit
from edge_rag.runtime.head.arc_head import RESCORED, ArcHead, best_tokens
from edge_rag.runtime.head.rounding import Feedback
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.options import Sampling
from edge_rag.runtime.sampling import Sampler
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.rows import TensorRows
from tests.kernels_cpu.harness import every_level, random_rows

MACHINE = start_machine(1)


@pytest.fixture
def stored(tmp_path):
    """Writes a head in some type, and gives its reader and its values."""
    opened = []

    def store(weights, kind="BF16", source=None):
        gguf_type = gguf.GGMLQuantizationType[kind]
        source = gguf.quantize(weights.astype(np.float32), gguf_type) if source is None else source
        path = tmp_path / f"{len(opened)}.bin"
        path.write_bytes(b"padding" + source.tobytes())
        opened.append(TensorRows(StoredTensor(path, 7, TENSOR_TYPES[kind], weights.shape), MACHINE))
        return opened[-1], gguf.dequantize(source, gguf_type).astype(np.float64)

    yield store
    for rows in opened:
        rows.close()


def like_a_head(vocabulary, width):
    """A few strong directions, over columns of unequal spread."""
    rng = np.random.default_rng(0)
    strong = rng.normal(size=(vocabulary, 4)) @ rng.normal(size=(4, width))
    return 0.05 * (strong + rng.normal(size=(vocabulary, width)) * rng.uniform(0.5, 2, width))


def like_states(count, width, seed):
    """A common mean, and variance that falls off along directions which every seed shares."""
    shared = np.random.default_rng(1)
    directions = np.linalg.qr(shared.normal(size=(width, width)))[0] * (20 / np.arange(1, width + 1) ** 0.6)
    states = np.random.default_rng(seed).normal(size=(count, width)) @ directions.T + shared.normal(size=width)
    return states.astype(np.float32)


def logits_of(head, states, vocabulary):
    output = np.empty((len(states), vocabulary), np.float32)
    head.logits(states, output)
    return output


def error_of(made, weights, states):
    found = logits_of(ArcHead(made, MACHINE, None), states, len(weights))
    return np.sqrt(np.mean((found - states @ weights.T) ** 2))


def test_it_beats_q4_0_on_new_states_and_owes_that_to_its_calibration(stored):
    rows, weights = stored(like_a_head(1500, 256))
    new = like_states(32, 256, seed=3)
    error = error_of(fit.fit(rows, like_states(2000, 256, seed=2), MACHINE), weights, new)
    blind = fit.fit(rows, np.random.default_rng(0).standard_normal((2000, 256), np.float32), MACHINE)
    plain = stored(weights, "Q4_0")[1]
    assert error < 0.35 * np.sqrt(np.mean((new @ (plain - weights).T) ** 2))
    assert error < 0.6 * error_of(blind, weights, new)


def test_feedback_lowers_the_error_that_the_states_see_and_reports_it_truly():
    states = like_states(2000, 192, seed=2)
    values = np.random.default_rng(0).standard_normal((192, 64), np.float32)
    costs = []
    for seen in (states, np.eye(192, dtype=np.float32)):
        error = values.copy()
        scales, steps, codes = Feedback(seen).round(error)
        np.testing.assert_allclose(values - (codes - 7.5) * np.repeat(steps, 64, axis=0) * scales, error, atol=1e-5)
        assert codes.max() == 15 and 5 <= steps.min() <= steps.max() <= 20
        costs.append(np.mean((states @ error) ** 2))
    assert costs[0] < 0.4 * costs[1]


@pytest.mark.parametrize(("vocabulary", "width", "states"), [(1, 16, 1), (31, 48, 5), (1025, 80, 40), (200, 576, 9)])
def test_awkward_shapes_and_scant_calibration_still_give_a_four_bit_head(stored, vocabulary, width, states):
    rows, weights = stored(like_a_head(vocabulary, width))
    made, new = fit.fit(rows, like_states(states, width, seed=2), MACHINE), like_states(32, width, seed=3)
    assert error_of(made, weights, new) < 0.12 * np.sqrt(np.mean((new @ weights.T) ** 2))
    best = logits_of(ArcHead(made, MACHINE, rows), new, vocabulary).argmax(axis=1)
    np.testing.assert_array_equal(best, (new @ weights.T).argmax(axis=1))


def test_unused_rows_dead_columns_and_empty_states_do_no_harm(stored):
    weights = like_a_head(300, 128)
    weights[200:], weights[:, 5], weights[7] = 0, 0, 30 * weights[7]
    rows, weights = stored(weights)
    new = like_states(32, 128, seed=3)
    for states in (like_states(300, 128, seed=2), np.zeros((4, 128), np.float32)):
        with np.errstate(all="raise", under="ignore"):
            made = fit.fit(rows, states, MACHINE)
        assert error_of(made, weights, new) < 0.1 * np.sqrt(np.mean((new @ weights.T) ** 2))


def test_a_head_with_a_nan_is_refused(stored):
    weights = like_a_head(3000, 64)
    weights[2999, 3] = np.nan
    with pytest.raises(ModelFault, match=r"damaged.*again"):
        fit.fit(stored(weights, "F32")[0], like_states(50, 64, seed=2), MACHINE, threads=2)


def test_the_fit_is_the_same_on_any_threads_and_reports_progress(stored):
    rows, states, reports = stored(like_a_head(2500, 64))[0], like_states(200, 64, seed=2), []
    alone = fit.fit(rows, states, MACHINE, 1, lambda *report: reports.append(report))
    np.testing.assert_array_equal(alone.memory, fit.fit(rows, states, MACHINE, 3).memory)
    assert reports == [(0, 2500), (1024, 2500), (2048, 2500), (2500, 2500)]


def test_the_fit_and_the_check_hold_no_more_than_they_declare(stored):
    vocabulary, width = 30_000, 256
    rows, states = stored(np.resize(like_a_head(999, width), (vocabulary, width)))[0], like_states(500, width, seed=2)
    tracemalloc.start()
    try:
        made = fit.fit(rows, states, MACHINE)
        assert tracemalloc.get_traced_memory()[1] < fit.working_bytes(vocabulary, width, 500, 1) - fit.SLACK_BYTES
        tracemalloc.reset_peak()
        check.check(ArcHead(made, MACHINE, rows), rows, states)
        assert tracemalloc.get_traced_memory()[1] < check.working_bytes(vocabulary, width, 0) - fit.SLACK_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_K", "Q6_K"])
def test_the_best_logits_are_the_checkpoints_own_whatever_its_type(stored, kind):
    source, weights = random_rows(np.random.default_rng(0), kind, 700, 256)
    rows, _ = stored(weights, kind, source)
    np.testing.assert_allclose(rows.span(3, 700), weights[3:], rtol=1e-6, atol=1e-7 * np.abs(weights).max())
    made, new = fit.fit(rows, like_states(300, 256, seed=2), MACHINE), like_states(20, 256, seed=3)
    pure, rescored = (logits_of(ArcHead(made, MACHINE, each), new, 700) for each in (None, rows))
    best = np.zeros(pure.shape, bool)
    np.put_along_axis(best, np.argsort(-pure)[:, :RESCORED], True, axis=1)
    np.testing.assert_allclose(rescored[best], (new @ weights.T)[best], atol=1e-5 * np.abs(pure).max())
    np.testing.assert_array_equal(rescored[~best], pure[~best])


@every_level
def test_logits_do_not_depend_on_the_batch_or_the_threads(stored, level):
    rows, states = stored(like_a_head(900, 192))[0], like_states(32, 192, seed=3)
    made = fit.fit(rows, like_states(300, 192, seed=2), MACHINE)
    together = logits_of(ArcHead(made, Machine(level, 3), rows), states, 900)
    alone = ArcHead(made, Machine(level, 1), rows)
    for count in (1, 2, 5, 17):
        np.testing.assert_array_equal(logits_of(alone, states[-count:], 900), together[-count:])


def test_samples_and_penalties_agree_with_the_exact_head(stored):
    rows, weights = stored(like_a_head(2000, 128))
    head = ArcHead(fit.fit(rows, like_states(500, 128, seed=2), MACHINE), MACHINE, rows)
    states = like_states(32, 128, seed=3)
    sampler = Sampler(Sampling(temperature=0.8, top_k=10, repetition_penalty=2))
    for found, exact in zip(logits_of(head, states, 2000), (states @ weights.T).astype(np.float32), strict=True):
        history = np.argsort(-exact)[:8].tolist()
        (tokens, chances), (wanted, wanted_chances) = (sampler.candidates(each, history) for each in (found, exact))
        np.testing.assert_array_equal(tokens, wanted)
        np.testing.assert_allclose(chances, wanted_chances, rtol=1e-3)


def test_the_check_measures_divergence_and_can_fail(stored):
    rows, weights = stored(like_a_head(600, 128))
    states = like_states(100, 128, seed=3)
    made = fit.fit(rows, like_states(500, 128, seed=2), MACHINE)
    assert check.check(ArcHead(made, MACHINE, rows), rows, states).passed

    made.scales[128:] = 0
    head = ArcHead(made, MACHINE, None)
    found, exact = np.vstack([logits_of(head, some, 600) for some in np.split(states, 4)]), states @ weights.T
    p, q = (np.exp(each) / np.exp(each).sum(axis=1, keepdims=True) for each in (exact, found.astype(np.float64)))
    result = check.check(head, rows, states)
    assert result.divergence == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=1e-3)
    assert result.agreement == np.mean(p.argmax(axis=1) == q.argmax(axis=1))
    assert not result.passed


@given(st.integers(1, 3000), st.integers(1, 5000), st.integers(0, 99))
def test_the_best_tokens_are_those_of_a_stable_sort(size, distinct, seed):
    logits = np.random.default_rng(seed).integers(0, distinct, size).astype(np.float32)
    assert sorted(best_tokens(logits, 32)) == sorted(np.argsort(-logits, kind="stable")[:32])


@pytest.mark.parametrize(("vocabulary", "width", "most"), [(49152, 2048, 0.265), (151936, 4096, 0.26)])
def test_its_size_against_bf16(vocabulary, width, most):
    assert 0.25 < factors.resident_bytes(vocabulary, width) / (2 * vocabulary * width) <= most
