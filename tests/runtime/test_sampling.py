import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.options import Sampling
from edge_rag.runtime.sampling import PENALTY_WINDOW, Sampler

SETTINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.05, 0.7, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 40, 10**6]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 1e-6]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 1.3, 0.8]),
)


@given(settings=SETTINGS, seed=st.integers(0, 1000), spread=st.sampled_from([0.3, 4.0]))
def test_the_distribution_is_that_of_transformers(settings, seed, spread):
    import torch
    from transformers.generation import logits_process as stages

    random = np.random.default_rng(seed)
    logits = random.normal(0, spread, 3000).astype(np.float32)
    history = [int(logits.argmax()), *random.integers(0, 3000, 30).tolist()] * 2
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for stage in (
        stages.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        stages.TemperatureLogitsWarper(settings.temperature),
        stages.TopKLogitsWarper(settings.top_k or 3000),
        stages.TopPLogitsWarper(settings.top_p),
        stages.MinPLogitsWarper(settings.min_p),
    ):
        scores = stage(torch.tensor([history]), scores)

    untouched = logits.copy()
    tokens, weights = Sampler(settings).candidates(logits, history)
    ours = np.zeros(3000)
    ours[tokens] = weights / weights.sum()
    np.testing.assert_allclose(ours, scores.softmax(-1)[0], rtol=1e-3, atol=1e-9)
    assert (logits == untouched).all()


def draws(logits, count, **settings):
    sampler = Sampler(Sampling(**settings))
    return [sampler.sample(np.array(logits, np.float32), []) for _ in range(count)]


def test_draws_follow_the_distribution():
    chances = np.array([0.1, 0.6, 1e-30, 0.3])
    counts = np.bincount(draws(np.log(chances), 5000, temperature=1, seed=0), minlength=4)
    assert (abs(counts - 5000 * chances) <= 4 * np.sqrt(5000 * chances)).all()


def test_a_seed_decides_the_draws():
    runs = [draws([0] * 100, 20, temperature=1, seed=seed) for seed in (1, 1, -1, 2, None, None)]
    assert runs[0] == runs[1]
    assert len({tuple(run) for run in runs}) == 5


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-5])
def test_a_low_temperature_takes_the_likeliest(temperature):
    assert draws([1, 3e37, -np.inf, -3e37], 5, temperature=temperature) == [1] * 5


def test_an_impossible_token_is_never_drawn():
    assert set(draws([1, -np.inf, 5], 50, temperature=1e300, seed=0)) == {0, 2}


def test_the_penalty_forgets():
    sampler, logits = Sampler(Sampling(repetition_penalty=2)), np.array([3, 2, 0], np.float32)
    assert sampler.sample(logits, [0] + [2] * (PENALTY_WINDOW - 1)) == 1
    assert sampler.sample(logits, [0] + [2] * PENALTY_WINDOW) == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_a_fault(bad, temperature):
    with pytest.raises(ModelFault, match="not a number"):
        draws([1, bad, 2], 1, temperature=temperature)


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_settings_out_of_range_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Sampling(**{name: value})
