"""The engine on a small Q4_K_M model: against the NumPy reference, and the same bits however it is driven."""

from functools import partial

import numpy as np
import pytest

from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from edge_rag.runtime.machine import kernel_levels
from tests.support.numpy_backend import reference_engine
from tests.support.small_gguf import VOCABULARY, WIDTH, write_small_qwen3

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 300).tolist()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_small_qwen3(tmp_path_factory.mktemp("model") / "small.gguf"))


@pytest.fixture
def load(checkpoint, tmp_path):
    return partial(load_engine, checkpoint, tmp_path, context=len(TOKENS))


@pytest.mark.parametrize("level", kernel_levels())
@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_logits_are_the_references_within_the_rounding_of_activations(checkpoint, load, monkeypatch, level, kv_type):
    monkeypatch.setenv("EDGE_RAG_KERNELS", level)
    engine = load(kv_type=kv_type)
    expected = reference_engine(checkpoint, len(TOKENS)).extend(TOKENS, len(TOKENS))
    assert engine.kernels == level
    assert np.std(engine.extend(TOKENS, len(TOKENS)) - expected) < 0.03 * np.std(expected)


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_logits_depend_on_neither_batches_nor_threads_nor_forgotten_tokens(load, kv_type):
    expected = load(threads=3, kv_type=kv_type).extend(TOKENS, len(TOKENS))
    engine, rng = load(threads=1, context=400, kv_type=kv_type), np.random.default_rng(1)
    while (start := len(engine.tokens)) < len(TOKENS):
        engine.extend(TOKENS[: rng.integers(0, 20)], 0)
        engine.truncate(start)
        piece = TOKENS[start : start + rng.choice([1, 2, 5, 16, 17, 40])]
        wanted, end = rng.integers(0, len(piece) + 1), start + len(piece)
        np.testing.assert_array_equal(engine.extend(piece, wanted), expected[end - wanted : end])
    engine.truncate(0)
    np.testing.assert_array_equal(engine.extend(TOKENS, 50), expected[-50:])


def test_what_cannot_run_is_refused_and_changes_nothing(load):
    engine = load(context=8)
    engine.extend([1, 2, 3])
    with pytest.raises(ContextOverflow, match="9 tokens"):
        engine.extend([1] * 6)
    for token in (-1, VOCABULARY):
        with pytest.raises(ModelFault, match="tokenizer"):
            engine.extend([token])
    assert list(engine.tokens) == [1, 2, 3]
    engine.close()
    with pytest.raises(ModelFault, match="closed"):
        engine.extend([1])


@pytest.mark.parametrize("name", ["output_norm.weight", "blk.0.ffn_norm.weight", "blk.1.attn_norm.weight"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_numbers_give_an_error_and_no_text(tmp_path, name, value):
    weights = np.ones(WIDTH, np.float32)
    weights[7] = value
    path = write_small_qwen3(tmp_path / "damaged.gguf", tensors={name: weights})
    with pytest.raises(ModelFault, match="damaged"):
        load_engine(open_checkpoint(path), tmp_path, context=8).extend([1, 2])
