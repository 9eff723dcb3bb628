"""Gemma, Qwen3.5, gpt-oss, Phi, Ministral and GLM, from their files to their logits, against transformers."""

import json
import math
import re
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag import Model
from edge_rag.runtime import device_choice
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.backends.cuda import costs as cuda_costs
from edge_rag.runtime.backends.mlx import costs as mlx_costs
from edge_rag.runtime.backends.setup import open_native
from edge_rag.runtime.checkpoint import gguf, open_checkpoint
from edge_rag.runtime.errors import ModelFault, Unsupported
from edge_rag.runtime.graph import LAYER_EMBEDDING
from edge_rag.runtime.weights.layout import plan_layout
from tests.runtime.checkpoint.test_hugging_face import ODD_VALUES, with_one_value_replaced
from tests.runtime.test_against_transformers import FLOAT16_ROUNDING, FLOAT32_ROUNDING, error
from tests.support.family_models import FAMILY_MODELS, NAMES, TOKENS, family_model, opened
from tests.support.numpy_backend import reference_engine

ON_GPUS = ["gemma3", "gemma4-e", "gemma4-moe", "phi-long", "glm4", "glm4-moe", "glm5"]
ON_THE_CPU_ALONE = {"qwen35": "delta_rule", "gpt-oss-mxfp4": "attend with sinks.*MXFP4", "ministral3": "query_rope"}


@pytest.mark.parametrize(("name", "form"), FAMILY_MODELS)
def test_logits(name, form, tmp_path):
    expected, checkpoint = family_model(name, form), opened(name, form)
    assert error(reference_engine(checkpoint, TOKENS), expected) < FLOAT32_ROUNDING
    with closing(load_engine(checkpoint, tmp_path, context=TOKENS, quantize="none")) as engine:
        if "mxfp4" in name:  # whose inputs are rounded to 8 bits, which sends a few tokens to other experts
            errors = engine.extend(expected.tokens, TOKENS) - expected.logits
            assert np.median(errors.std(axis=1)) < 0.03 * expected.logits.std()
        else:
            assert error(engine, expected) < FLOAT16_ROUNDING


def test_fp8_may_have_one_scale_for_a_whole_matrix(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(family_model("ministral3", "vision").path, tmp_path / "model")
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    (name,) = (name for name in tensors if re.search(r"language_model.*layers\.1\.mlp\.up_proj", name))
    scale = (tensors[name].abs().max() / 400).bfloat16()
    tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    tensors |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): torch.tensor(0.1)}
    save_file(tensors, folder / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    found = open_checkpoint(folder).tensors["blk.1.ffn_up.weight"].floats()
    np.testing.assert_array_equal(found, tensors[name].float() * scale.float())


def test_prompt_tokens_skip_the_layers_that_keep_nothing_and_per_layer_embeddings_stay_in_their_file(tmp_path):
    checkpoint, expected = opened("gemma4-e"), family_model("gemma4-e")
    assert LAYER_EMBEDDING not in plan_layout(checkpoint, "q4")
    with closing(load_engine(checkpoint, tmp_path, context=TOKENS, quantize="none")) as engine:
        # Only the late layers, whose networks are twice as wide, have this buffer.
        (late,) = (value for value in checkpoint.graph.values if value.width == 320)
        (rows := engine.backend.compiler.buffer(late)).fill(np.nan)
        found = engine.extend(expected.tokens, 2)
        assert np.flatnonzero(np.isfinite(rows).any(axis=1)).tolist() == [TOKENS - 2, TOKENS - 1]
    assert np.abs(found - expected.logits[-2:]).max() < FLOAT16_ROUNDING * expected.logits.std()


@pytest.mark.parametrize(("name", "full_layers"), [("gemma3", 1), ("gemma4-e", 2), ("qwen35", 1), ("gpt-oss", 2)])
def test_only_the_layers_that_keep_every_token_grow_with_the_context(name, full_layers):
    checkpoint = opened(name)
    short, long = (cpu.planner(checkpoint).resident(context).kv_bytes for context in (1024, 2048))
    assert long - short == 1024 * full_layers * checkpoint.graph.kv.heads * 4 * checkpoint.graph.kv.key_size


@pytest.mark.parametrize(("name", "named"), ON_THE_CPU_ALONE.items())
def test_a_gpu_refuses_by_name_what_it_lacks_and_auto_takes_the_cpu(name, named, monkeypatch):
    with pytest.raises(Unsupported, match=f"CUDA back end lacks: .*{named}"):
        cuda_costs.planner(opened(name))
    with pytest.raises(Unsupported, match=f"MLX back end lacks: .*{named}"):
        mlx_costs.planner(opened(name), mlx_costs.Hardware("float16", 0))

    monkeypatch.setattr(device_choice, "choose", lambda *_: "cuda")
    events, how = [], {"context": TOKENS, "with_library": False, "head": "dense", "threads": 1, "engine": "native"}
    with Model(family_model(name).path, device="auto", progress=events.append, **how) as model:
        assert model.device == "cpu" and model.generate("Rent", raw=True, max_tokens=1).stats.prompt_tokens
    assert any(re.search(f"CPU is used in place of CUDA.*{named}", event.message) for event in events)


def test_the_context_that_is_asked_for_chooses_longropes_factors():
    expected, how = family_model("phi-long"), {"with_library": False, "head": "dense", "threads": 1, "device": "cpu"}
    with Model(expected.path, context=TOKENS, **how) as model:
        assert error(model.session.loaded.engine, expected) < FLOAT16_ROUNDING
    with Model(expected.path, **how) as model:
        assert (model.context, model.session.longest_context) == (64, 4096)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_glm_5_runs_only_where_its_indexer_would_choose_every_key(form):
    assert opened("glm5", form).graph.max_context == 128


def assert_refused_or_usable(path):
    try:
        checkpoint = open_native(path)
    except ModelFault as fault:
        assert path.stem in str(fault) or path.parent.name in str(fault)
    else:
        graph = checkpoint.graph
        assert all(math.isfinite(op.scale) for op in graph.attentions) and math.isfinite(graph.logit_cap)
        assert all(np.isfinite(rope.rotations(3, 1)).all() for rope in graph.ropes)
        assert cpu.planner(checkpoint).smallest().total_bytes > 0


@settings(max_examples=300)
@given(st.sampled_from(NAMES), st.randoms(use_true_random=True), ODD_VALUES)
def test_a_folder_with_any_odd_setting_is_refused_or_usable(tmp_path, name, random, replacement):
    folder, source = tmp_path / name, family_model(name, "safetensors").path
    if not folder.exists():
        shutil.copytree(source, folder)
    original = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(with_one_value_replaced(original, random, replacement)))
    assert_refused_or_usable(folder)


_ODD_IN_GGUF = [None, 0, 1, 3, -1, 2**40, 0.0, 0.5, math.nan, True, "x", np.zeros(0, int), np.zeros(9, int), np.ones(9)]


@settings(max_examples=300)
@given(st.sampled_from(NAMES), st.randoms(use_true_random=True), st.sampled_from(_ODD_IN_GGUF))
def test_a_gguf_file_with_any_odd_setting_is_refused_or_usable(monkeypatch, name, random, replacement):
    path = family_model(name).path
    _, (header,) = gguf.read_parts(path)
    values = header.settings.values
    key = random.choice([key for key in values if key.startswith(values["general.architecture"])])
    changed = replace(header, settings=replace(header.settings, values={**values, key: replacement}))
    with monkeypatch.context() as patch:
        patch.setattr(gguf, "read_parts", lambda _: (path.stem, [changed]))
        assert_refused_or_usable(path)
