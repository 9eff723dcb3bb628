"""Small random mixtures of experts, with transformers' logits. They are made and kept as in reference_models.py."""

import json
import math
import shutil

import numpy as np

from tests.support.reference_models import GRANITE_FACTORS, convert, made_once, reference, save_logits
from tests.support.small_gguf import TRAINING_TEXT

_SHAPE = {
    "vocab_size": 448,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 3,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_QWEN = {"num_experts": 12, "num_key_value_heads": 2, "head_dim": 48, "norm_topk_prob": True}
_DEEPSEEK = {"n_routed_experts": 12, "first_k_dense_replace": 1, "kv_lora_rank": 96, "q_lora_rank": 64}
_DEEPSEEK |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48, "n_group": 4, "topk_group": 2}
_GRANITE = GRANITE_FACTORS | {"num_local_experts": 12, "num_key_value_heads": 2, "intermediate_size": 64}
_V2 = _DEEPSEEK | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0}
_LITE = _DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "kv_lora_rank": 64, "v_head_dim": 80}


def _yarn(rotated, overall):
    stretch = {"factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
    return {"rope_parameters": {"rope_type": "yarn", "mscale": rotated, "mscale_all_dim": overall, **stretch}}


_OUT_OF_GGUF = {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 1e-2, **_yarn(1.4, 0.5)}

# By name: transformers' model type, the type of the stored weights, what differs from _SHAPE, and the forms made.
# Those without a GGUF form have settings that the converter drops.
_MODELS = {
    "qwen3-moe": ("qwen3_moe", "bf16", _QWEN, "safetensors stacked fp8 gguf"),
    "qwen3-moe-alternating": (
        "qwen3_moe",
        "f32",
        _QWEN | {"norm_topk_prob": False, "num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        "safetensors",
    ),
    "deepseek-v2-lite": ("deepseek_v2", "f16", _LITE | _yarn(0.707, 0.707), "safetensors gguf unsplit"),
    "deepseek-v2": ("deepseek_v2", "f32", _V2, "safetensors gguf"),
    "deepseek-v3": ("deepseek_v3", "f32", _DEEPSEEK | _yarn(1.0, 1.0), "safetensors fp8 gguf fused unsplit"),
    "deepseek-v3-tuned": ("deepseek_v3", "bf16", _DEEPSEEK | _OUT_OF_GGUF, "safetensors"),
    "granite-moe": ("granitemoe", "bf16", _GRANITE, "safetensors stacked gguf"),
    "granite-moe-shared": ("granitemoeshared", "f32", _GRANITE | {"shared_intermediate_size": 96}, "safetensors gguf"),
}
MIXTURES = [(name, form) for name, (*_, forms) in _MODELS.items() for form in forms.split()]
_PATHS = {
    "safetensors": "whole",  # a tensor for each expert, as models are published
    "stacked": "stacked",  # a tensor for all of a layer's experts, as transformers holds them
    "fp8": "fp8",
    "gguf": "model.gguf",
    "fused": "fused.gguf",  # ffn_gate_up_exps
    "unsplit": "unsplit.gguf",  # attn_kv_b, as older converters wrote it
    "unsplit-q8": "unsplit-q8.gguf",
}
_FP8_BLOCK = (40, 48)  # so that blocks straddle heads, and the last ones are cut short


def mixture_model(name, form):
    folder = made_once("mixtures", _make_models) / name
    return reference(folder / _PATHS[form], folder / "fp8" if form == "fp8" else folder)


def _make_models(root):
    import conversion.base
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)
    # The converter knows pre-tokenizers by a hash of what real vocabularies make of a text.
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    tokenizer = _train_tokenizer()
    for seed, (name, (model_type, precision, settings, forms)) in enumerate(_MODELS.items()):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SHAPE | settings))
        for tensor_name, tensor in model.state_dict().items():
            tensor.normal_(*(1.0, 0.2) if "norm" in tensor_name else (0.0, 0.1))
        model.to({"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[precision])

        folder, forms = root / name, forms.split()
        whole = folder / "whole"
        model.save_pretrained(whole)
        tokenizer.save_pretrained(whole)
        _save_expected(whole, folder)
        if model_type == "deepseek_v3":
            _as_published(whole)
        if "stacked" in forms:
            shutil.copytree(whole, folder / "stacked")
            model.save_pretrained(folder / "stacked", save_original_format=False)
        if "fp8" in forms:
            _save_fp8(whole, folder / "fp8")
        if "gguf" in forms:
            convert(whole, folder / "model.gguf", "--outtype", precision)
        if "fused" in forms:
            _save_fused(folder)
        if "unsplit" in forms:
            _save_unsplit(folder, model, "unsplit")
            _save_unsplit(folder, model, "unsplit-q8")


def _train_tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TRAINING_TEXT], _SHAPE["vocab_size"], 1, False, ["<|endoftext|>"])
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")


def _save_expected(source, folder):
    """A choice of experts that rounding could tip would upset its token's logits, so such tokens are redrawn."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = torch.randint(_SHAPE["vocab_size"], (90,))
    unsure = torch.ones(len(tokens), dtype=torch.bool)

    def shake(router, inputs, outputs):
        rows = inputs[0].reshape(len(tokens), -1).repeat(30, 1, 1)
        chosen = router.forward(rows + 0.004 * torch.randn_like(rows))[2].reshape(30, len(tokens), -1)
        unsure.logical_or_((chosen.sort().values != outputs[2].sort().values).any(2).any(0))

    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "moe.router")):
            module.register_forward_hook(shake)
    while unsure.any():
        first = int(unsure.nonzero()[0])
        tokens[first] = torch.randint(_SHAPE["vocab_size"], ())
        unsure.zero_()
        with torch.no_grad():
            model(tokens[None])
    save_logits(model, tokens.tolist(), folder)


def _edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _as_published(folder):
    """DeepSeek-V3's files hold one more layer, which predicts a further token, and name their routing."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    last, extra = (f"model.layers.{_SHAPE['num_hidden_layers'] + step}." for step in (-1, 0))
    tensors |= {name.replace(last, extra): tensor.clone() for name, tensor in tensors.items() if last in name}
    tensors[f"{extra}enorm.weight"] = tensors["model.norm.weight"].clone()
    tensors[f"{extra}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "rewritten", {"format": "pt"})
    (folder / "rewritten").replace(folder / "model.safetensors")
    _edit_config(folder, num_nextn_predict_layers=1, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)


def _save_fp8(source, folder):
    """The expected logits are those of transformers on the values that torch reads from the FP8 codes."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    stored = {name: tensor.float() for name, tensor in load_file(source / "model.safetensors").items()}
    exact = dict(stored)
    for name, tensor in list(stored.items()):
        if "proj" in name:
            # Scales that differ widely, so that taking a neighbour's would show.
            blocks = [math.ceil(size / step) for size, step in zip(tensor.shape, _FP8_BLOCK, strict=True)]
            scales = 2 ** -torch.empty(blocks).uniform_(-2, 9)
            spread = torch.kron(scales, torch.ones(_FP8_BLOCK))[: len(tensor), : tensor.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (tensor / spread).to(torch.float8_e4m3fn), scales
            exact[name] = stored[name].float() * spread
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    _save_expected(folder, folder)
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": _FP8_BLOCK}
    _edit_config(folder, quantization_config=scheme)


def _save_fused(folder):
    """As the converter's --fuse-gate-up-exps does, which it allows only for some architectures."""
    fields, tensors = read_gguf(folder / "model.gguf")
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        (gates, kind), (ups, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = np.concatenate([gates, ups], axis=1), kind
    write_gguf(folder / _PATHS["fused"], fields, tensors)


def _save_unsplit(folder, model, form):
    import gguf

    fields, tensors = read_gguf(folder / "model.gguf")
    fields["deepseek2.attention.head_count_kv"] = fields["deepseek2.attention.head_count"]
    for part in "key", "value":
        fields[f"deepseek2.attention.{part}_length"] = fields.pop(f"deepseek2.attention.{part}_length_mla")
    kind = gguf.GGMLQuantizationType["Q8_0" if form == "unsplit-q8" else "F32"]
    for index, layer in enumerate(model.model.layers):
        del tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"]
        values = layer.self_attn.kv_b_proj.weight.detach().float().numpy()
        tensors[f"blk.{index}.attn_kv_b.weight"] = gguf.quantize(values, kind), kind
    write_gguf(folder / _PATHS[form], fields, tensors)


def read_gguf(path):
    import gguf

    reader = gguf.GGUFReader(path)
    fields = {key: (field.contents(), *field.types) for key, field in reader.fields.items() if "GGUF" not in key}
    return fields, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write_gguf(path, fields, tensors):
    import gguf

    writer = gguf.GGUFWriter(path, fields.pop("general.architecture")[0])
    for key, field in fields.items():
        writer.add_key_value(key, *field)
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
