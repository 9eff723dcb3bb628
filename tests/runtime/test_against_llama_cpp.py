"""GGUF files against the compiled llama.cpp."""

import re
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

from benchmarks.peers.llama_cpp_binding import import_llama_cpp
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.families import rope
from edge_rag.runtime.text import load_tokenizer
from edge_rag.runtime.text.gguf_vocabulary import read_gguf_tokenizer
from edge_rag.runtime.text.splitters import SPLITTERS
from tests.support import family_models
from tests.support.mixture_models import MIXTURES, mixture_model
from tests.support.numpy_backend import reference_engine
from tests.support.reference_models import RANDOM_MODELS, random_model
from tests.support.small_gguf import TRAINING_TEXT, write_small_qwen3
from tests.support.vocabularies import TEXTS, VOCABULARIES, expected_ids, models_folder, real_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=VOCABULARIES)
def real_vocabulary(request):
    path = models_folder() / f"ggml-vocab-{request.param}.gguf"
    with closing(import_llama_cpp().Llama(str(path), vocab_only=True, verbose=False)) as oracle:
        yield real_tokenizer(request.param), oracle


@settings(max_examples=300)
@given(text=TEXTS)
def test_any_text_has_the_same_ids(real_vocabulary, text):
    ours, oracle = real_vocabulary
    assert ours.encode(text) == oracle.tokenize(text.encode(), add_bos=False)


@pytest.mark.parametrize("name", SPLITTERS)
def test_every_pre_tokenizer_cuts_as_in_llama_cpp(name):
    """Llama 3's vocabulary stands in for those that are not to hand: it has tokens that span most cuts."""
    path, key = models_folder() / "ggml-vocab-llama-bpe.gguf", "tokenizer.ggml.pre"
    ours = read_gguf_tokenizer(Settings(path, {**read_header(path).settings.values, key: name}))
    texts = [text for text, _ in expected_ids("llama-bpe")] + [TRAINING_TEXT, "getHTTPResponse iPhone's;\n//x  12345"]
    with closing(
        import_llama_cpp().Llama(str(path), vocab_only=True, kv_overrides={key: name}, verbose=False)
    ) as oracle:
        for text in texts:
            assert ours.encode_raw(text) == oracle.tokenize(text.encode()), text


def their_logits(path, tokens, **more):
    with closing(
        import_llama_cpp().Llama(
            str(path), n_ctx=128, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **more
        )
    ) as oracle:
        oracle.eval(tokens)
        return oracle.scores[: len(tokens)].copy()


def our_logits(path, tokens, cache_folder):
    with closing(load_engine(open_checkpoint(path), cache_folder, context=128)) as engine:
        return engine.extend(tokens, logits=len(tokens))


def difference(logits, expected):
    """The root mean square difference, over the logits' standard deviation."""
    return (logits - expected).std() / expected.std()


# llama.cpp ignores some of what its converter writes: YaRN's finer settings, and which of SmolLM3's layers have RoPE.
# We follow transformers there.
@pytest.mark.parametrize("name", [name for name in RANDOM_MODELS if "tuned" not in name])
def test_converted_models_have_the_same_logits(name, tmp_path):
    model = random_model(name, "gguf")
    ours, theirs = our_logits(model.path, model.tokens, tmp_path), their_logits(model.path, model.tokens)
    assert difference(ours, theirs) < 0.02  # it rounds activations to the weights' 16 bits


# llama.cpp takes queries without a latent only from models that have as many layers as DeepSeek-V2-Lite.
@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name, form in MIXTURES if form in ("gguf", "fused", "unsplit") and name != "deepseek-v2-lite"],
)
def test_mixtures_have_the_same_logits(name, form, tmp_path):
    """We make the fused and unsplit files from the converter's, so this also shows that they are sound."""
    model = mixture_model(name, form)
    ours, theirs = our_logits(model.path, model.tokens, tmp_path), their_logits(model.path, model.tokens)
    # Its rounding of activations sends a few tokens to other experts.
    assert np.median((ours - theirs).std(axis=1)) < 0.02 * theirs.std()


@pytest.mark.parametrize("name", family_models.NAMES)
def test_todays_families_have_the_same_logits(name, tmp_path, monkeypatch):
    """llama.cpp rounds the ends of gpt-oss's YaRN ramp, and knows GLM-4.7-Flash's router by the real model's size."""
    yarn = rope.yarn_frequencies
    monkeypatch.setattr(rope, "yarn_frequencies", lambda *given, **named: yarn(*given, **named | {"whole": True}))
    told = {"kv_overrides": {"deepseek2.expert_gating_func": 2}} if name == "glm4-flash" else {}
    model = family_models.family_model(name)
    with closing(load_engine(family_models.opened(name), tmp_path, context=len(model.tokens))) as engine:
        ours = engine.extend(model.tokens, len(model.tokens))
    theirs = their_logits(model.path, model.tokens, **told)
    if "mxfp4" in name:  # each rounds the experts' inputs to 8 bits in its own way
        assert np.median((ours - theirs).std(axis=1)) < 0.03 * theirs.std()
    else:
        assert difference(ours, theirs) < 0.005


def test_stop_tokens_are_llama_cpps(real_vocabulary):
    """It also stops at the tokens that pad and separate files of code, and misses DeepSeek-Coder's end of turn."""
    ours, oracle = real_vocabulary
    is_stop = partial(import_llama_cpp().llama_vocab_is_eog, oracle._model.vocab)
    theirs = {token: each.text for token, each in ours.added.items() if is_stop(token)}
    assert {ours.added[token].text for token in ours.stop_tokens - theirs.keys()} <= {"<|EOT|>"}
    assert all(re.search("(?i)pad|repo|file", theirs[token]) for token in theirs.keys() - ours.stop_tokens), theirs


def test_k_quants_have_the_same_logits(tmp_path):
    path = write_small_qwen3(tmp_path / "m.gguf")
    tokens = load_tokenizer(open_checkpoint(path)).encode(TRAINING_TEXT)[:100]
    # Each engine rounds activations to 8 bits in its own way, so each is held against unrounded arithmetic.
    exact = reference_engine(open_checkpoint(path), 128).extend(tokens, logits=len(tokens))
    assert difference(our_logits(path, tokens, tmp_path), exact) < difference(their_logits(path, tokens), exact) < 0.04
