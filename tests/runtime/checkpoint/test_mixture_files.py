import json
import shutil

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from edge_rag.runtime.backends.cpu import check_shape
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from tests.runtime.checkpoint.test_hugging_face import ODD_VALUES, change_json, change_tensors, with_one_value_replaced
from tests.support.mixture_models import mixture_model, read_gguf, write_gguf
from tests.support.reference_models import random_model


def copy_of(name, form, tmp_path):
    return shutil.copytree(mixture_model(name, form).path, tmp_path / "model", dirs_exist_ok=True)


def changed_gguf(tmp_path, metadata, change_tensors=lambda tensors: None):
    fields, tensors = read_gguf(mixture_model("deepseek-v3", "gguf").path)
    for key, value in metadata.items():
        fields.pop(f"deepseek2.{key}", None)
        if value is not None:
            fields[f"deepseek2.{key}"] = (value, gguf.GGUFValueType.get_type(value))
    change_tensors(tensors)
    write_gguf(tmp_path / "m.gguf", fields, tensors)
    return tmp_path / "m.gguf"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"attention_bias": True}, "attention_bias"),
        ({"n_group": 5}, "cannot use 3 of 12 experts in 2 of 5 groups"),
        ({"num_experts_per_tok": 7}, "cannot use 7 of 12"),
        ({"n_routed_experts": 2**30}, "more than 131,072 experts"),
        ({"n_routed_experts": 16}, r"ffn_gate_inp.weight has the shape \(12, 128\)"),
        ({"n_shared_experts": 2}, "ffn_gate_shexp.weight has the shape"),
        ({"first_k_dense_replace": 2}, "blk.1.ffn_gate.weight is missing"),
        ({"v_head_dim": 32}, "attn_kv_b.weight' has the shape"),
        ({"num_nextn_predict_layers": 0}, "the tensor 'blk.3."),
    ],
)
def test_a_folder_is_refused_with_its_cause(changes, named, tmp_path):
    folder = copy_of("deepseek-v3", "safetensors", tmp_path)
    change_json(folder / "config.json", changes)
    with pytest.raises(ModelFault, match=named):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        (None, "F8_E4M3 without block scales"),
        ({"quant_method": "fp8"}, "do not fit its blocks"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "do not fit its blocks"),
        ({"quant_method": "fp8", "weight_block_size": [40, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [40, 48], "fmt": "e5m2"}, "e5m2"),
    ],
)
def test_fp8_is_refused_without_scales_that_fit(scheme, named, tmp_path):
    folder = copy_of("qwen3-moe", "fp8", tmp_path)
    change_json(folder / "config.json", {"quantization_config": scheme})
    with pytest.raises(ModelFault, match=named):
        open_checkpoint(folder)


def test_fp8_is_refused_in_the_head(tmp_path):
    path = copy_of("qwen3-moe", "fp8", tmp_path) / "model.safetensors"
    name = b"model.layers.0.self_attn.o_proj.weight"
    # The head takes that matrix's place in the header, and gives its own to a tensor of no use.
    changed = path.read_bytes().replace(b"lm_head.weight", b"lm_head.unused")
    path.write_bytes(changed.replace(b'"%s"' % name, b'"lm_head.weight"'.ljust(len(name) + 2)))
    with pytest.raises(ModelFault, match="outside its layers"):
        open_checkpoint(path.parent)


def test_a_missing_expert_is_named(tmp_path):
    folder = copy_of("deepseek-v2", "safetensors", tmp_path)
    change_tensors(folder, {"model.layers.2.mlp.experts.7.up_proj.weight": None})
    with pytest.raises(ModelFault, match=r"blk\.2\.exp\.7\.ffn_up\.weight is missing"):
        open_checkpoint(folder)


def test_a_latent_that_the_kernels_cannot_take_is_refused(tmp_path):
    folder = copy_of("deepseek-v2", "safetensors", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    narrower = {name: values[:40] for name, values in tensors.items() if ".q_a_" in name}
    change_tensors(
        folder, narrower | {name: values[:, :40].copy() for name, values in tensors.items() if "q_b" in name}
    )
    change_json(folder / "config.json", {"q_lora_rank": 40})
    with pytest.raises(ModelFault, match="latent of 40"):
        check_shape(open_checkpoint(folder))


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"expert_gating_func": 3}, "expert_gating_func"),
        ({"expert_count": 8}, r"ffn_gate_exps.weight' has the shape \(12, 64, 128\)"),
        ({"expert_group_used_count": 5}, "in 5 of 4 groups"),
        ({"attention.key_length_mla": 16}, "key_length_mla"),
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"nextn_predict_layers": 3}, "nextn_predict_layers"),
    ],
)
def test_a_gguf_file_is_refused_with_its_cause(metadata, named, tmp_path):
    with pytest.raises(ModelFault, match=named):
        open_checkpoint(changed_gguf(tmp_path, metadata))


def test_a_gguf_file_may_hold_the_further_layer_and_be_silent_on_scoring(tmp_path):
    def add_layer(tensors):
        tensors["blk.3.nextn.enorm.weight"] = tensors["blk.3.attn_norm.weight"] = tensors["output_norm.weight"]

    path = changed_gguf(tmp_path, {"block_count": 4, "nextn_predict_layers": 1, "expert_gating_func": None}, add_layer)
    assert open_checkpoint(path).graph == open_checkpoint(mixture_model("deepseek-v3", "gguf").path).graph


def test_quantized_keys_are_turned_as_the_converter_turns_them():
    old, new = (open_checkpoint(mixture_model("deepseek-v3", form).path) for form in ("unsplit-q8", "gguf"))
    turned, ready = (checkpoint.tensors["blk.1.attn_k_b.weight"] for checkpoint in (old, new))
    assert (turned.type.name, turned.shape) == ("F16", ready.shape)
    # Half a step of Q8_0, for weights of up to 0.5.
    np.testing.assert_allclose(turned.read_rows(0, 384).view("f2"), ready.read_rows(0, 384).view("f4"), atol=0.5 / 254)


@given(st.sampled_from(["fp8", "unsplit-q8"]), st.sampled_from(["k_b", "v_b", "q_rope", "k_rope"]), st.data())
def test_any_rows_of_a_view_are_those_of_the_whole(form, part, data):
    tensor = open_checkpoint(mixture_model("deepseek-v3", form).path).tensors[f"blk.1.attn_{part}.weight"]
    start = data.draw(st.integers(0, tensor.rows - 1))
    stop = data.draw(st.integers(start + 1, tensor.rows))
    rows = tensor.read_rows(start, stop)
    assert rows.shape == (stop - start, tensor.row_bytes)
    assert np.array_equal(rows, tensor.read_rows(0, tensor.rows)[start:stop])


@settings(max_examples=150)
@given(st.sampled_from(["qwen3-moe", "deepseek-v3"]), st.randoms(use_true_random=True), ODD_VALUES)
def test_a_folder_with_any_odd_setting_is_refused_or_usable(tmp_path, name, random, replacement):
    folder, source = tmp_path / name, mixture_model(name, "fp8").path
    if not folder.exists():
        shutil.copytree(source, folder)
    original = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(with_one_value_replaced(original, random, replacement)))
    try:
        graph = open_checkpoint(folder).graph
    except ModelFault as fault:
        assert str(folder) in str(fault)
    else:
        assert 1 <= graph.moe.used <= graph.moe.experts
        assert np.isfinite([graph.moe.scale, graph.layers[0].attention.scale]).all()


@settings(max_examples=150)
@given(st.sampled_from(["smollm3", "granite", "granite-moe-shared"]), st.randoms(use_true_random=True), ODD_VALUES)
def test_any_odd_factor_or_pattern_is_refused_or_usable(tmp_path, name, random, replacement):
    folder, source = tmp_path / name, (mixture_model if "moe" in name else random_model)(name, "safetensors").path
    if not folder.exists():
        shutil.copytree(source, folder)
    original = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(with_one_value_replaced(original, random, replacement)))
    try:
        graph = open_checkpoint(folder).graph
    except ModelFault as fault:
        assert str(folder) in str(fault)
    else:
        ops = [op for layer in (*graph.layers, graph.final) for op in layer.ops]
        factors = [graph.embedding_scale, *(getattr(op, key, 1) for op in ops for key in ("factor", "scale"))]
        assert all(0 < np.float32(factor) < np.inf for factor in factors)
