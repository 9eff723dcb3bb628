"""Files as Ollama's converter writes them, made here from llama.cpp's by the differences that Ollama's source lists."""

from dataclasses import replace
from datetime import date

import gguf
import numpy as np
import pytest

from edge_rag.runtime.checkpoint import ollama, open_checkpoint
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer
from tests.runtime.test_against_transformers import FLOAT32_ROUNDING, error
from tests.runtime.text.test_chat_template import CONVERSATION, TEMPLATES, real_source, real_template, with_template
from tests.support import small_gguf
from tests.support.family_models import TOKENS, family_model
from tests.support.numpy_backend import reference_engine

# For each model: its architecture there, other names for keys, other values, and other endings for tensors' names.
DIALECTS = {
    "gemma3": (
        "gemma3",
        {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"},
        {"attention.layer_norm_rms_epsilon": None},
        {},
    ),
    "gemma4-moe": ("gemma4", {}, {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "qwen35": (
        "qwen35",
        {},
        {"attention.head_count_kv": [0, 0, 0, 2, 0], "rope.mrope_interleaved": True, "ssm.v_head_reordered": True},
        {"ssm_dt.bias": "ssm_dt"},
    ),
    "gpt-oss": (
        "gptoss",
        {},
        {"rope.scaling.type": None, "rope.scaling.yarn_truncate": None, "expert_feed_forward_length": None},
        {"attn_sinks.weight": "attn_sinks", "attn_output.": "attn_out.", "post_attention_norm": "ffn_norm"},
    ),
    "ministral3": (
        "mistral3",
        {"rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast", "attention.temperature_scale": "rope.scaling_beta"}
        | {"rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim"},
        {"rope.scaling.mscale": 1.0},
        {},
    ),
}


def as_ollamas(name, path):
    (kind, keys, values, endings), reader = DIALECTS[name], gguf.GGUFReader(family_model(name).path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): metadata.pop(key) for key in list(metadata) if key.startswith(prefix)}
    assert own.keys() >= keys.keys()
    metadata |= {f"{kind}.{keys.get(key, key)}": value for key, value in (own | values).items()}
    metadata |= {"general.architecture": kind, "tokenizer.chat_template": None}
    if kind.startswith("gemma"):
        metadata["tokenizer.ggml.model"] = "llama"
        for key, extra in ("tokens", "<image_soft_token>"), ("scores", 0.0), ("token_type", 4):
            metadata[f"tokenizer.ggml.{key}"].append(extra)
    tensors = {"v.patch_embd.weight": np.zeros((4, 4), np.int8)} if kind != "gptoss" else {}
    for tensor in reader.tensors:
        theirs = next((tensor.name.replace(*pair) for pair in endings.items() if pair[0] in tensor.name), tensor.name)
        tensors[theirs] = np.array(tensor.data), tensor.tensor_type
    return small_gguf.write(path, metadata, tensors)


@pytest.mark.parametrize("name", DIALECTS)
def test_logits_are_transformers_and_there_is_a_template(name, tmp_path):
    checkpoint = open_checkpoint(as_ollamas(name, tmp_path / "blob"))
    checkpoint = replace(checkpoint, graph=checkpoint.graph.longer or checkpoint.graph)
    assert error(reference_engine(checkpoint, TOKENS), family_model(name)) < FLOAT32_ROUNDING
    tokenizer = load_tokenizer(checkpoint)
    assert "the rent" in tokenizer.decode(ChatTemplate(tokenizer).encode([Message("user", "the rent")]))


@pytest.mark.parametrize(
    ("kind", "real"),
    [
        ("gemma4", "google-gemma-4-31B-it"),
        ("qwen35", "Qwen3.5-4B"),
        ("gptoss", "openai-gpt-oss-120b"),
        ("mistral3", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
@pytest.mark.parametrize("thinking", [False, True])
def test_our_templates_give_the_prompts_of_the_real_ones(kind, real, thinking):
    tokenizer, (real_tokenizer, expected) = (
        with_template(ollama._FAMILIES[kind]({}, {}), *TEMPLATES[real]),
        real_template(real),
    )
    assert tokenizer.marks == real_tokenizer.marks
    # Without a system message, Ministral's own template adds one.
    for messages in [CONVERSATION, CONVERSATION[1:]][: 1 + (kind != "mistral3")]:
        asked = messages, thinking, date(2026, 1, 2)
        assert ChatTemplate(tokenizer).encode(*asked) == expected.encode(*asked)


def test_gemma_3_has_gemma_2s_turns():
    ours, real = (
        ChatTemplate(with_template(each)) for each in (ollama._gemma3({}, {}), real_source("google-gemma-2-2b-it"))
    )
    assert ours.encode(CONVERSATION) == real.encode(CONVERSATION)
