"""The choice of engine, and what is refused before llama.cpp is needed. None of this needs the llama extra."""

import numpy as np
import pytest

from edge_rag import InputError, Model, ModelError
from edge_rag.models import stored_models
from edge_rag.runtime import Host, ModelFiles, Options, llama, open_model
from edge_rag.runtime.llama import library
from tests.support.family_models import family_model
from tests.support.small_gguf import write_small_qwen3

TERNARY = (np.zeros((256, 66), np.uint8), 35)
BEYOND_NATIVE = {
    "the architecture 'gemma2'": {"metadata": {"general.architecture": "gemma2"}},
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


@pytest.mark.parametrize(
    ("name", "options", "has_gpu", "reason"),
    [
        ("qwen35", {"device": "auto"}, True, "only on the CPU (delta_rule"),
        ("qwen35", {"device": "cuda"}, True, "only on the CPU (delta_rule"),
        ("qwen35", {"device": "auto"}, False, None),
        ("qwen35", {"device": "cpu"}, True, None),
        ("qwen35", {"device": "auto", "engine": "native"}, True, None),
        ("gemma3", {"device": "auto"}, True, None),
        ("glm5", {"context": 129}, False, "only in a context of up to 128"),
        ("glm5", {"context": 128}, False, None),
    ],
)
def test_it_takes_a_file_for_the_sake_of_its_gpu_or_a_longer_context(
    tmp_path, monkeypatch, name, options, has_gpu, reason
):
    monkeypatch.setattr(llama, "is_installed", lambda: True)
    monkeypatch.setattr(library, "gpus", lambda: ["a card"] * has_gpu)
    events, host = [], Host("1", tmp_path, tmp_path, tmp_path)
    setup = open_model(
        ModelFiles(name, family_model(name).path), None, Options(progress=events.append, **options), host
    )
    assert setup.engine == ("llama" if reason else "native")
    assert [reason in event.message for event in events] == [True] * bool(reason)


def test_a_damaged_file_stays_with_the_native_engine(tmp_path, no_extra):
    with pytest.raises(ModelError, match="is damaged"):
        Model(write_small_qwen3(tmp_path / "model.gguf", tensors={"blk.1.attn_q.weight": None}))
