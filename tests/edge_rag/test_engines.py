"""The choice of engine, and what is refused before llama.cpp is needed. None of this needs the llama extra."""

import numpy as np
import pytest

from edge_rag import InputError, Model, ModelError
from edge_rag.models import stored_models
from edge_rag.runtime import llama
from tests.support.small_gguf import write_small_qwen3

TERNARY = (np.zeros((256, 66), np.uint8), 35)
BEYOND_NATIVE = {
    "the architecture 'gemma3'": {"metadata": {"general.architecture": "gemma3"}},
    "the tokenizer 'rwkv'": {"metadata": {"tokenizer.ggml.model": "rwkv"}},
    "the pre-tokenizer 'falcon'": {"metadata": {"tokenizer.ggml.pre": "falcon"}},
    "the tensor type TQ2_0": {"tensors": {"blk.0.attn_q.weight": TERNARY}},
}
NOT_FOR_CHAT = {
    "reads images": {"general.architecture": "clip"},
    "the type 'adapter'": {"general.type": "adapter"},
    "embedding or reranking": {"qwen3.pooling_type": 3},
    "an encoder": {"general.architecture": "bert", "bert.attention.causal": False},
    "no vocabulary": {"tokenizer.ggml.model": "none"},
}


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setattr(llama, "is_installed", lambda: False)


@pytest.mark.parametrize("feature", BEYOND_NATIVE)
def test_without_the_extra_the_error_gives_the_cause_and_the_command(tmp_path, no_extra, feature):
    path = write_small_qwen3(tmp_path / "model.gguf", **BEYOND_NATIVE[feature])
    with pytest.raises(ModelError, match=rf'uses {feature}, .* run: pip install "\.\[llama\]"$'):
        Model(path)
    with pytest.raises(ModelError, match=f"uses {feature}, .* Drop --engine native"):
        Model(path, engine="native")
    assert stored_models.delete_prepared(str(path)) == 0


@pytest.mark.parametrize("what", NOT_FOR_CHAT)
def test_nobody_is_told_to_install_it_for_a_file_that_cannot_chat(tmp_path, no_extra, what):
    with pytest.raises(ModelError, match=f"{what}.*, so it cannot write answers"):
        Model(write_small_qwen3(tmp_path / "model.gguf", metadata=NOT_FOR_CHAT[what]))


def test_asking_for_it_without_the_extra_downloads_nothing(no_extra):
    with pytest.raises(ModelError, match=r"--engine llama needs the llama extra"):
        Model("someone/absent-GGUF", engine="llama", offline=True)


def test_it_needs_a_gguf_file(tmp_path, monkeypatch):
    monkeypatch.setattr(llama, "is_installed", lambda: True)
    with pytest.raises(InputError, match="Name one with --model"):
        Model(engine="llama")
    with pytest.raises(InputError, match="only GGUF files"):
        Model(tmp_path, engine="llama")


def test_a_damaged_file_stays_with_the_native_engine(tmp_path, no_extra):
    with pytest.raises(ModelError, match="is damaged"):
        Model(write_small_qwen3(tmp_path / "model.gguf", tensors={"blk.1.attn_q.weight": None}))
