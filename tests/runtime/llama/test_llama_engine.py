import random

import numpy as np
import pytest

from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.generation import Generator
from edge_rag.runtime.llama import library
from edge_rag.runtime.llama.engine import SNAPSHOTS
from edge_rag.runtime.llama.instance import Instance
from tests.support import llama_models, reference_models
from tests.support.llama_models import RANDOM_MODELS, random_model
from tests.support.with_llama import NEEDS_LLAMA

pytestmark = NEEDS_LLAMA
each_kind = pytest.mark.parametrize("kind", RANDOM_MODELS)
TOLERANCE = 0.02  # of the logits' deviation; llama.cpp rounds keys, values and its activation functions to 16 bits


class Stop(Exception):
    pass


def error(logits, expected):
    return np.abs(logits - expected).max() / expected.std()


@each_kind
@pytest.mark.parametrize("repack", [False, True])
def test_logits_are_those_of_transformers(load, kind, repack):
    model = random_model(kind)
    assert error(load(model.path, repack=repack).extend(model.tokens, len(model.tokens)), model.logits) < TOLERANCE


def test_a_real_gpt2_continues_as_in_transformers(load):
    model = llama_models.gpt2()
    engine = load(model.path)
    prompt = engine.tokenizer.encode_raw(llama_models.GPT2_PROMPT)
    run = Generator(engine, engine.tokenizer).generate(prompt, max_tokens=16)
    assert "".join(run) and prompt + run.tokens == model.tokens


@pytest.mark.parametrize("speculate", [False, True])
def test_smollm2_answers_as_in_transformers(load, speculate):
    expected, count = reference_models.smollm2().tokens, reference_models.GREEDY_TOKENS
    engine = load(llama_models.smollm2_gguf())
    run = Generator(engine, engine.tokenizer).generate(expected[:-count], max_tokens=count, speculate=speculate)
    assert "".join(run) and run.tokens == expected[-count:]


@each_kind
def test_any_series_of_cuts_gives_the_right_logits(load, kind):
    model, draw = random_model(kind), random.Random(0)
    engine, kept_some = load(model.path), 0
    for _ in range(60):
        held = len(engine.tokens)
        engine.extend([draw.randrange(3, 448) for _ in range(draw.randint(1, 30))], draw.randint(0, 1))
        length = draw.choice([held, draw.randint(0, held)]) if held < 90 else draw.randrange(90)
        engine.truncate(length)
        start = len(engine.tokens)
        assert start == length or (engine.is_recurrent and start < length)
        assert list(engine.tokens) == model.tokens[:start] and len(engine.snapshots) <= SNAPSHOTS
        kept_some += start > 0
        end = draw.randint(start + 1, 90)
        assert error(engine.extend(model.tokens[start:end])[0], model.logits[end - 1]) < TOLERANCE
    assert kept_some > 30


@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_a_recurrent_model_learns_where_prompts_part(load, kind):
    model = random_model(kind)
    engine = load(model.path)
    generator, restored = Generator(engine, engine.tokenizer), []
    for question in 5, 6, 7, 7:
        run = generator.generate([*model.tokens[:40], *[question] * 10], max_tokens=5, speculate=False)
        list(run)
        restored.append(run.stats.restored_tokens)
    assert restored == [0, 0, 40, 49]


@each_kind
def test_a_pass_that_is_stopped_inside_llama_cpp_leaves_no_trace(load, kind, monkeypatch):
    monkeypatch.setattr("edge_rag.runtime.llama.instance._POLL_S", 0)
    model = random_model(kind)
    engine, untouched = load(model.path), load(model.path)
    for each in engine, untouched:
        each.extend(model.tokens[:40], 0)
    statuses, decode = [], library.functions().llama_decode
    monkeypatch.setattr(
        library.functions(), "llama_decode", lambda *given: statuses.append(decode(*given)) or statuses[-1]
    )

    for patience in 2, 20, 100:
        calls = iter(range(patience))

        def watch(share, calls=calls):
            if next(calls, None) is None or share == 1:
                raise Stop

        with pytest.raises(Stop):
            engine.extend([7] * 250, 0, watch)
        assert len(engine.tokens) == 40
    assert 2 in statuses  # llama.cpp's "aborted"
    assert np.array_equal(engine.extend(model.tokens[40:], 3), untouched.extend(model.tokens[40:], 3))


def test_a_cache_that_refuses_a_cut_is_computed_again(load, monkeypatch):
    model = random_model("sliding")
    engine = load(model.path)
    engine.extend(model.tokens, 0)
    monkeypatch.setattr(Instance, "cut", lambda *_: False)
    engine.truncate(50)
    assert error(engine.extend(model.tokens[50:60])[0], model.logits[59]) < TOLERANCE


def test_a_closed_engine_and_its_tokenizer_refuse_work(load):
    engine = load(random_model("sliding").path)
    engine.close()
    for use in lambda: engine.extend([5]), lambda: engine.tokenizer.encode("lease"), lambda: engine.tokenizer.piece(99):
        with pytest.raises(ModelFault, match="closed"):
            use()


def test_ggml_lists_its_devices():
    assert any(device.kind == "cpu" and device.free_bytes > 0 for _, device in library.devices())


@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_continuations_are_scored_from_one_reading_of_the_prompt(load, kind):
    model, read = random_model(kind), []
    engine, tokens = load(model.path), list(model.tokens)
    extend = engine.extend
    engine.extend = lambda some, *rest: (read.extend(some), extend(some, *rest))[1]
    continuations = [tokens[60:72], [5, 6, 7], tokens[60:61], tokens[60:72]]
    scores = Generator(engine, engine.tokenizer).score(tokens[:60], continuations)
    assert len(read) == 60 + 11 + 2 + 11 and list(engine.tokens) == tokens[:60]
    rows = np.asarray(model.logits[59:71], np.float64)
    expected = (rows - np.log(np.exp(rows).sum(axis=1, keepdims=True)))[range(12), tokens[60:72]]
    assert [scores[0], scores[2], scores[3]] == pytest.approx([expected.sum(), expected[0], expected.sum()], abs=0.05)
