"""Qwen3-MoE and DeepSeek, from their files to their logits, against transformers."""

from contextlib import closing

import numpy as np
import pytest

from edge_rag import Model
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from tests.runtime.test_against_transformers import FLOAT16_ROUNDING, FLOAT32_ROUNDING, error
from tests.support.mixture_models import MIXTURES, mixture_model
from tests.support.numpy_backend import reference_engine


@pytest.mark.parametrize(("name", "form"), MIXTURES)
def test_logits(name, form, tmp_path):
    expected = mixture_model(name, form)
    checkpoint, context = open_checkpoint(expected.path), len(expected.tokens)
    assert error(reference_engine(checkpoint, context), expected) < FLOAT32_ROUNDING
    with closing(load_engine(checkpoint, tmp_path, context=context, quantize="none")) as engine:
        assert error(engine, expected) < FLOAT16_ROUNDING


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_quantized_weights_and_cache_stay_close(name, tmp_path):
    """Rounding sends a few tokens to other experts, so this holds the typical token. A wrong one is off by 1."""
    expected = mixture_model(name, "fp8")
    with closing(
        load_engine(open_checkpoint(expected.path), tmp_path, context=90, quantize="q8", kv_type="q8")
    ) as engine:
        logits = engine.extend(expected.tokens, len(expected.tokens))
        layout = engine.backend.weights.layout
    assert np.median((logits - expected.logits).std(axis=1)) < 0.15 * expected.logits.std()
    assert (layout["blk.1.ffn_gate_inp.weight"].type, layout["blk.1.exp.0.ffn_up.weight"].type) == ("F32", "Q8_0")


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v2-lite"])
def test_both_formats_give_the_same_text(name):
    texts = set()
    for form, speculate in ("safetensors", False), ("gguf", True):
        with Model(mixture_model(name, form).path, quantize="none", speculate=speculate) as model:
            texts.add(model.generate("the notice period, the notice", raw=True, max_tokens=12).text)
    assert len(texts) == 1
    assert texts != {""}


def test_a_stored_latent_cache_is_restored():
    results = []
    for _ in range(2):
        with Model(mixture_model("deepseek-v3", "gguf").path) as model:
            results.append(model.generate("the notice period, " * 40, raw=True, max_tokens=8))
    assert results[1].stats.restored_tokens == results[0].stats.prompt_tokens - 1
    assert results[1].text == results[0].text
