"""The whole runtime, from a model's files to its logits and its text, against transformers."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.peers import llama_cpp_peer
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.generation import Generator
from edge_rag.runtime.options import Sampling
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer
from tests.support.numpy_backend import reference_engine
from tests.support.reference_models import (
    FORMS,
    GREEDY_TOKENS,
    RANDOM_MODELS,
    SMOLLM2_QUESTION,
    random_model,
    smollm2,
)

# The largest error in any logit, over the logits' standard deviation. The NumPy engine differs from transformers only
# in the order of float32 sums. The native one also keeps keys and values in 16 bits.
FLOAT32_ROUNDING = 2e-4
FLOAT16_ROUNDING = 1e-2


def error(engine, expected):
    pieces = [expected.tokens[start : start + engine.batch] for start in range(0, len(expected.tokens), engine.batch)]
    logits = np.concatenate([engine.extend(piece, logits=len(piece)) for piece in pieces])
    return np.abs(logits - expected.logits).max() / expected.logits.std()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_random_models(name, form, tmp_path):
    expected = random_model(name, form)
    checkpoint, context = open_checkpoint(expected.path), len(expected.tokens)
    assert (len(checkpoint.files) > 1) == (form in ("sharded", "split"))
    assert error(reference_engine(checkpoint, context), expected) < FLOAT32_ROUNDING
    with closing(load_engine(checkpoint, tmp_path, context=context, quantize="none")) as engine:
        assert error(engine, expected) < FLOAT16_ROUNDING


@pytest.fixture(scope="module", params=["safetensors", pytest.param("gguf", marks=pytest.mark.slow)])
def real_model(request, tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("smollm2"), smollm2().path
    checkpoint = open_checkpoint(
        llama_cpp_peer.convert(path, folder / "m.gguf", "bf16") if request.param == "gguf" else path
    )
    with closing(load_engine(checkpoint, folder, context=512, quantize="none")) as engine:
        yield engine, load_tokenizer(checkpoint)


def test_smollm2_logits(real_model):
    engine, _ = real_model
    engine.truncate(0)
    assert error(engine, smollm2()) < FLOAT16_ROUNDING


def test_smollm2_logits_in_numpy():
    expected = smollm2()
    assert error(reference_engine(open_checkpoint(expected.path), len(expected.tokens)), expected) < FLOAT32_ROUNDING


@pytest.mark.parametrize("speculate", [False, True])
def test_smollm2_greedy_tokens(real_model, speculate):
    engine, tokenizer = real_model
    prompt = ChatTemplate(tokenizer).encode([Message("user", SMOLLM2_QUESTION)])
    run = Generator(engine, tokenizer).generate(prompt, GREEDY_TOKENS, speculate=speculate)
    text = "".join(run)
    assert prompt + run.tokens == smollm2().tokens
    assert text == tokenizer.decode(run.tokens)
    assert (run.stats.drafted_tokens > 0) == speculate


def test_a_seed_gives_the_same_answer_with_speculation_and_a_reused_prefix(real_model):
    engine, tokenizer = real_model
    passage = "The tenant may end the lease by giving three months of notice in writing to the landlord."
    prompt = ChatTemplate(tokenizer).encode([Message("user", f"{passage}\n\nHow may the tenant end the lease?")])
    engine.truncate(0)
    generator, sampling = (
        Generator(engine, tokenizer),
        Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.05, seed=3),
    )
    plain, drafted = (generator.generate(prompt, 32, sampling, speculate) for speculate in (False, True))
    assert "".join(plain) == "".join(drafted)
    assert drafted.stats.restored_tokens == len(prompt) - 1
    assert drafted.stats.accepted_tokens > 0
