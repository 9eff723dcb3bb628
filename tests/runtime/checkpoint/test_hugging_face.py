import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.text import load_tokenizer
from tests.support.reference_models import random_model, smollm2_folder


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(random_model("qwen2", "safetensors").path, tmp_path / "model")


def change_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: data for name, data in tensors.items() if data is not None}, folder / "model.safetensors")


def test_a_snapshot_is_named_after_its_repository():
    assert open_checkpoint(smollm2_folder()).name == "SmolLM2-135M-Instruct"


def test_a_weights_file_stands_for_its_folder(folder):
    assert vars(open_checkpoint(folder / "model.safetensors")) == vars(open_checkpoint(folder))


def test_the_older_spelling_of_rope_settings(folder):
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    change_json(folder / "config.json", {"rope_parameters": None, "rope_theta": 500, "rope_scaling": scaling})
    ours, expected = (
        open_checkpoint(folder).graph,
        open_checkpoint(random_model("qwen2-yarn", "safetensors").path).graph,
    )
    assert ours.ropes == expected.ropes


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"sliding_window": 50, "use_sliding_window": False}, 256),
        ({"sliding_window": 50, "use_sliding_window": True, "layer_types": None, "max_window_layers": 2}, 256),
        ({"sliding_window": 50, "use_sliding_window": True, "layer_types": None, "max_window_layers": 1}, 50),
        ({"sliding_window": 50, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, 50),
        ({"model_type": "mistral", "architectures": None, "attention_bias": True, "sliding_window": 50}, 50),
        ({"model_type": "mistral", "architectures": None, "attention_bias": True, "sliding_window": None}, 256),
    ],
)
def test_a_sliding_window_in_use_bounds_the_context(folder, changes, context):
    change_json(folder / "config.json", changes)
    assert open_checkpoint(folder).graph.max_context == context


def test_a_tied_head_is_dropped_only_if_it_is_a_copy(folder):
    change_json(folder / "config.json", {"tie_word_embeddings": True})
    assert open_checkpoint(folder).graph.head_weight == "output.weight"
    change_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    assert open_checkpoint(folder).graph.head_weight == "token_embd.weight"
    change_tensors(folder, {"model.embed_tokens.weight": None})
    assert open_checkpoint(folder).graph.head_weight == "token_embd.weight"


def test_the_fingerprint_covers_the_configuration(folder):
    before = open_checkpoint(folder).fingerprint
    change_json(folder / "config.json", {"rms_norm_eps": 1e-4})
    assert open_checkpoint(folder).fingerprint != before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "architecture 'gemma2'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "'hidden_act' = 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"mrope_section": [1, 2]}}, "mrope_section"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"vocab_size": 500}, r"token_embd.weight has the shape \(448, 128\)"),
        ({"hidden_size": "128"}, "'hidden_size' cannot be '128'"),
    ],
)
def test_settings_are_refused_by_name(folder, changes, named):
    change_json(folder / "config.json", changes)
    with pytest.raises(ModelFault, match=named):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.layers.0.self_attn.o_proj.bias": np.zeros(128, np.float32)}, "blk.0.attn_output.bias"),
        ({"score.weight": np.zeros((1, 128), np.float32)}, "score.weight"),
        ({"model.norm.weight": np.zeros(128, np.int8)}, "tensor type 'I8'"),
        ({"lm_head.weight": None}, "output.weight is missing"),
    ],
)
def test_tensors_are_refused_by_name(folder, changes, named):
    change_tensors(folder, changes)
    with pytest.raises(ModelFault, match=named):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "foreign", "nested"])
def test_a_bad_file_is_named(folder, name, damage):
    path = folder / name
    data = {"empty": b"", "cut": path.read_bytes()[:-9], "foreign": bytes(range(256)), "nested": b"[" * 100_000}
    path.unlink() if damage == "missing" else path.write_bytes(data[damage])
    with pytest.raises(ModelFault, match=name):
        load_tokenizer(open_checkpoint(folder))


def test_shards_must_all_be_there_and_beside_their_index(tmp_path):
    folder = shutil.copytree(random_model("qwen2", "sharded").path, tmp_path / "model")
    shard = open_checkpoint(folder).files[1]
    shard.unlink()
    with pytest.raises(ModelFault, match=f"{shard.name} does not exist"):
        open_checkpoint(folder)
    change_json(folder / "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "../other.safetensors"}})
    with pytest.raises(ModelFault, match="not the name of a file beside it"):
        open_checkpoint(folder)


ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 3, 2**31 - 1, 10**400, 1e-320, float("nan"), "", "\ud800", [], [[]], [0, 10**30], {}, {"1": 1}]
)


def with_one_value_replaced(value, random, replacement):
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    key = random.choice(keys)
    descend = isinstance(value[key], dict | list) and value[key] and random.random() < 0.8
    value[key] = with_one_value_replaced(value[key], random, replacement) if descend else replacement
    return value


@settings(max_examples=400)
@given(
    name=st.sampled_from(["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]),
    random=st.randoms(use_true_random=True),
    replacement=ODD_VALUES,
)
def test_a_folder_with_any_odd_value_is_refused_or_usable(folder, name, random, replacement):
    original = (folder / name).read_bytes()
    start, end = (8, 8 + int.from_bytes(original[:8], "little")) if name == "model.safetensors" else (0, len(original))
    changed = json.dumps(with_one_value_replaced(json.loads(original[start:end]), random, replacement)).encode()
    (folder / name).write_bytes(len(changed).to_bytes(8, "little")[:start] + changed + original[end:])
    try:
        checkpoint = open_checkpoint(folder)
        tokenizer = load_tokenizer(checkpoint)
        tokens = tokenizer.encode_raw("Is the rent due?</s> ☃")
        tokenizer.decode(range(checkpoint.graph.vocabulary))
    except ModelFault as fault:
        assert str(folder) in str(fault)
    else:
        assert all(0 <= token < checkpoint.graph.vocabulary for token in tokens)
        assert all(np.isfinite(rope.frequencies).all() for rope in checkpoint.graph.ropes)
    finally:
        (folder / name).write_bytes(original)
