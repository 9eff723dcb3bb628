"""The gated delta rule on every instruction set, against float64."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu._engine import MOST_PENDING, Action, Machine
from edge_rag.runtime.graph import DeltaState
from tests.kernels_cpu.harness import LEVELS, blank, every_level, run
from tests.support.numpy_backend import delta_rule

SMALL = DeltaState(1, 2, 16, 32, 3, tiled=False)


class Layer:
    """Its heads range from those that forget at once to those that remember everything."""

    def __init__(self, shape, level=LEVELS[0], threads=1):
        rng, self.shape, self.machine = np.random.default_rng(0), shape, Machine(level, threads)
        rates = -np.geomspace(1e-4, 60, shape.value_heads, dtype=np.float32)
        convolution = rng.standard_normal(shape.taps * shape.mixed_width, np.float32)
        self.weights = [convolution, rates, rng.standard_normal(shape.value_heads, np.float32)]
        self.memory = np.full(_engine.recurrence_bytes(*astuple(shape)[:5], MOST_PENDING), 0xFF, np.uint8)  # NaNs
        self.state = _engine.recurrence(*astuple(shape), self.memory)

    def inputs(self, tokens, seed=1):
        rng, heads = np.random.default_rng(seed), self.shape.value_heads
        return [
            2 * rng.standard_normal((tokens, width), np.float32) for width in (self.shape.mixed_width, heads, heads)
        ]

    def run(self, inputs, position):
        output = blank(len(inputs[0]), self.shape.value_heads * self.shape.value_size)
        vectors = list(map(_engine.vector, self.weights))
        return run(self.machine, Action.DELTA_RULE, [*inputs, output], vectors, lengths=[position], state=self.state)


@every_level
@pytest.mark.parametrize(
    "shape",
    [
        SMALL,
        DeltaState(2, 6, 128, 128, 4, True),
        DeltaState(2, 6, 48, 96, 8, False),
        DeltaState(1, 1, 512, 32, 1, True),
    ],
)
def test_it_is_right_and_does_not_depend_on_batch_or_threads(level, shape):
    layer = Layer(shape, level, 3)
    inputs = layer.inputs(110)
    inputs[0][7], inputs[2][9], inputs[2][11] = 0, 300, -300
    together = layer.run(inputs, 0)
    expected = delta_rule(shape, *(each.astype(np.float64) for each in (*inputs, *layer.weights)))
    np.testing.assert_allclose(together, expected, atol=1e-5 * np.abs(expected).max())

    layer, start = Layer(shape, level), 0
    for count in 1, 1, 2, 33, 1, 32, 40:
        some = slice(start, start + count)
        np.testing.assert_array_equal(layer.run([each[some] for each in inputs], start), together[some])
        start += count


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, MOST_PENDING)), min_size=1, max_size=6))
def test_the_last_tokens_of_a_run_can_be_taken_back(runs):
    layer, kept, found = Layer(SMALL), Layer(SMALL).inputs(0), []
    for seed, (count, back) in enumerate(runs):
        inputs, staying = layer.inputs(count, seed), max(count - back, 0)
        found += list(layer.run(inputs, len(found))[:staying])
        kept = [np.vstack([earlier, new[:staying]]) for earlier, new in zip(kept, inputs, strict=True)]
    last = layer.inputs(1, 99)
    found += list(layer.run(last, len(found)))
    np.testing.assert_array_equal(found, Layer(SMALL).run(list(map(np.vstack, zip(kept, last, strict=True))), 0))


def test_what_does_not_fit_is_refused():
    layer = Layer(SMALL)
    with pytest.raises(ValueError, match="not at that position"):
        layer.run(layer.inputs(1), 5)
    layer.run(layer.inputs(50), 0)
    for position in 50 - MOST_PENDING - 1, 51, -1:
        with pytest.raises(ValueError, match="not at that position"):
            layer.run(layer.inputs(1), position)
    with pytest.raises(ValueError, match="do not fit"):
        layer.run(layer.inputs(1)[::-1], 0)
    with pytest.raises(ValueError, match="do not fit"):
        _engine.recurrence(*astuple(SMALL), layer.memory[:-64])
    for shape in (2, 3, 16, 32, 4), (0, 2, 16, 32, 4), (1, 2, 24, 32, 4), (1, 2, 16, 48, 4), (1, 2, 16, 32, 9):
        with pytest.raises(ValueError, match=r"recurrent|taps"):
            _engine.recurrence_bytes(*shape, 0)
