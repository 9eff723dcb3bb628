"""Scoring, reading and moving cached rows on every instruction set, against float64."""

import numpy as np
import pytest

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import Machine
from tests.kernels_cpu.harness import blank, every_level
from tests.kernels_cpu.test_attention import as_cached, attend, empty_cache

every_kv_type = pytest.mark.parametrize("kv_type", ["f16", "q8"])


def filled_head(machine, kv_type, capacity, k, v):
    head = empty_cache(kv_type, 1, k.shape[1], capacity)
    attend(machine, head, [0], k, k, v)
    return head


def read(machine, head, first, count, size):
    keys, values = blank(count, size), blank(count, size)
    machine.read_kv(head, first, keys, values)
    return keys, values


@every_level
@every_kv_type
@pytest.mark.parametrize("seed", range(6))
def test_scores_are_the_largest_weighted_attention_within_the_chosen_rows(level, kv_type, seed):
    rng, machine, size, group = np.random.default_rng(seed), Machine(level, 1 + seed % 3), 32, 1 + seed % 2
    count, window, own_back, gap = rng.integers(1, 20), rng.integers(1, 150), rng.integers(70), rng.integers(70)
    window_back = window + gap + own_back
    lengths = window_back + np.array([0, 2, rng.integers(200)], np.int32)
    rows = [rng.standard_normal((2, length + count, size), np.float32) for length in lengths]
    heads = [filled_head(machine, kv_type, len(k) + 1100 * (seed % 2), k, v) for k, v in rows]
    queries = 3 * rng.standard_normal((count, 3 * group * size), np.float32)
    weights = rng.uniform(0.5, 2, count).astype(np.float32)
    scores = np.full((3 * group, window), 0.001, np.float32)
    machine.score(_engine.joined_kv_cache(heads), lengths, queries, weights, 4, window_back, own_back, scores)

    expected = np.full(scores.shape, 0.001)
    for query_head, token in np.ndindex(3 * group, count):
        length, keys = lengths[query_head // group], as_cached(rows[query_head // group][0], kv_type, size)
        first = length - window_back
        seen = [*range(first, first + window), *range(min(4, first)), *range(length - own_back, length + token + 1)]
        attention = np.exp(keys[seen] @ queries[token].reshape(-1, size)[query_head] / size**0.5)
        expected[query_head] = np.maximum(expected[query_head], weights[token] * attention[:window] / attention.sum())
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


@every_level
@every_kv_type
@pytest.mark.parametrize("capacities", [(150, 1100), (1100, 171), (1008, 1009)])
def test_rows_are_read_and_moved_exactly_between_small_and_large_heads(level, kv_type, capacities):
    rng, machine = np.random.default_rng(0), Machine(level, 2)
    k, v = rng.standard_normal((2, 150, 48), np.float32)
    source = filled_head(machine, kv_type, capacities[0], k, v)
    held = read(machine, source, 0, 150, 48)
    np.testing.assert_allclose(held, [as_cached(k, kv_type, 48), as_cached(v, kv_type, 48)], rtol=1e-6)
    for rows, first in [(np.arange(150), 0), (np.arange(5, 150), 21), (np.flatnonzero(rng.random(150) < 0.6), 3)]:
        target = empty_cache(kv_type, 1, 48, capacities[1])
        _engine.copy_kv(source, rows.astype(np.int32), target, first)
        np.testing.assert_array_equal(read(machine, target, first, len(rows), 48), np.array(held)[:, rows])


@every_kv_type
def test_attention_does_not_depend_on_a_heads_capacity(kv_type):
    rng, machine = np.random.default_rng(0), Machine("portable", 2)
    q, k, v = rng.standard_normal((3, 131, 96), np.float32)
    uneven = _engine.joined_kv_cache([empty_cache(kv_type, 1, 32, capacity) for capacity in (131, 2000, 500)])
    expected = attend(machine, empty_cache(kv_type, 3, 32, 1500), [0] * 3, q, k, v)
    np.testing.assert_array_equal(attend(machine, uneven, [0] * 3, q, k, v), expected)
    with pytest.raises(ValueError, match="full"):
        attend(machine, uneven, [1, 0, 0], q, k, v)


def test_nothing_reaches_outside_a_head():
    machine, head = Machine("portable", 1), empty_cache("f16", 1, 16, 8)

    def score(length=6, sinks=4, window_back=4, own_back=0, scores=(1, 4), weights=2):
        lengths, ones = np.array([length], np.int32), np.ones(weights, np.float32)
        machine.score(head, lengths, blank(2, 16), ones, sinks, window_back, own_back, blank(*scores))

    score()
    for misuse in (
        lambda: score(length=7),
        lambda: score(window_back=7),
        lambda: score(own_back=1),
        lambda: score(own_back=-1),
        lambda: score(sinks=-1),
        lambda: score(scores=(2, 4)),
        lambda: score(weights=3),
        lambda: read(machine, head, 7, 2, 16),
        lambda: read(machine, head, 0, 2, 32),
        lambda: _engine.copy_kv(head, np.array([8], np.int32), head, 0),
        lambda: _engine.copy_kv(head, np.array([0, 1], np.int32), head, 7),
        lambda: _engine.copy_kv(head, np.array([0], np.int32), empty_cache("q8", 1, 16, 8), 0),
        lambda: _engine.joined_kv_cache([head, empty_cache("f16", 1, 32, 8)]),
        lambda: _engine.joined_kv_cache([]),
    ):
        with pytest.raises(ValueError, match=r"\w"):
            misuse()
