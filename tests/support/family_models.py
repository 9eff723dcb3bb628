"""Small random models of the families with windows, recurrent states and the like, with transformers' logits.

They are made and kept as in reference_models.py. Every prompt is several times as long as a window.
"""

import json
import shutil
from dataclasses import replace

from edge_rag.runtime.checkpoint import open_checkpoint
from tests.support import mixture_models, reference_models
from tests.support.reference_models import convert, made_once, reference, save_logits
from tests.support.small_gguf import TRAINING_TEXT

TOKENS = 90
_SHAPE = {
    "vocab_size": 448,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"head_dim": 32, "sliding_window": 24, "final_logit_softcapping": 3.0}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 7, "query_pre_attn_scalar": 32}
_GEMMA3["rope_parameters"] = {
    _SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 2000.0},
}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": 448}
_GEMMA4_E = _GEMMA4 | {"num_hidden_layers": 7, "layer_types": [_SLIDING, _FULL] * 2 + [_SLIDING, _SLIDING, _FULL]}
_GEMMA4_E |= {"num_kv_shared_layers": 3, "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
_GEMMA4_MOE = _GEMMA4 | {"layer_types": [_SLIDING, _SLIDING, _FULL], "hidden_size_per_layer_input": 0}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 64}
_QWEN = {"num_hidden_layers": 5, "head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_QWEN["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
_QWEN["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_QWEN_MOE = _QWEN | _ROUTED | {"num_experts": 12, "shared_expert_intermediate_size": 96}
_YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 500.0, "beta_fast": 32.0, "beta_slow": 1.0}
_GPT_OSS = {"num_hidden_layers": 4, "head_dim": 32, "sliding_window": 24, "num_local_experts": 16}
_GPT_OSS |= {"num_experts_per_tok": 3, "intermediate_size": 96}
_GPT_OSS["rope_parameters"] = _YARN | {"original_max_position_embeddings": 512, "truncate": False}
_MINISTRAL = {"head_dim": 48, "max_position_embeddings": 256, "tie_word_embeddings": True}
_MINISTRAL["rope_parameters"] = _YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
_MINISTRAL["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_GLM_MOE = _ROUTED | {"n_routed_experts": 12, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1}
_GLM_MLA = _GLM_MOE | {"num_key_value_heads": 4, "kv_lora_rank": 96, "q_lora_rank": 64, "v_head_dim": 48}
_GLM_MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}


def _phi(trained):
    factors = {"short_factor": [1 + pair / 9 for pair in range(12)], "long_factor": [2.0 + pair for pair in range(12)]}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75, **factors}
    return {"original_max_position_embeddings": trained, "rope_parameters": rope, "sliding_window": 262144}


# By name: transformers' model type, what differs from _SHAPE, and the forms made besides safetensors and GGUF.
_MODELS = {
    "gemma3": ("gemma3_text", _GEMMA3, "vision"),
    "gemma4-e": ("gemma4_text", _GEMMA4_E, "vision"),
    "gemma4-moe": ("gemma4_text", _GEMMA4_MOE, ""),
    "qwen35": ("qwen3_5_text", _QWEN, "vision"),
    "qwen35-moe": ("qwen3_5_moe_text", _QWEN_MOE, "stacked"),
    "gpt-oss": ("gpt_oss", _GPT_OSS, ""),
    "gpt-oss-mxfp4": ("gpt_oss", _GPT_OSS, ""),
    "phi-short": ("phi3", _phi(1024), ""),
    "phi-long": ("phi3", _phi(64), ""),
    "ministral3": ("ministral3", _MINISTRAL, "vision"),
    "glm4": ("glm4", {"head_dim": 32}, ""),
    "glm4-moe": ("glm4_moe", _GLM_MOE | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}, ""),
    "glm4-flash": ("glm4_moe_lite", _GLM_MLA, ""),
    "glm5": ("glm_moe_dsa", _GLM_MLA | {"index_topk": 128, "index_head_dim": 128, "index_n_heads": 2}, ""),
}
NAMES = list(_MODELS)
FAMILY_MODELS = [(name, form) for name, (*_, more) in _MODELS.items() for form in f"safetensors gguf {more}".split()]
_PATHS = {"safetensors": "whole", "gguf": "model.gguf", "vision": "vision", "stacked": "stacked"}
_SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_WITH_VISION = {
    "gemma3_text": ("gemma3", _SMALL_TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4_text": ("gemma4", _SMALL_TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}),
    "qwen3_5_text": ("qwen3_5", {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}),
    "ministral3": ("mistral3", _SMALL_TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 2}),
}


def opened(name, form="gguf", context=TOKENS):
    """Its checkpoint, with the graph for a context."""
    checkpoint = open_checkpoint(family_model(name, form).path)
    return replace(checkpoint, graph=checkpoint.graph.longer) if context > checkpoint.graph.max_context else checkpoint


def family_model(name, form="gguf"):
    folder = made_once("families", _make_models) / name
    return reference(folder / _PATHS[form], folder)


def _make_models(root):
    for name in NAMES:
        _make_model(root / name)


def _make_model(folder):
    import conversion.base
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(NAMES.index(folder.name))
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    (kind, settings, forms), whole = _MODELS[folder.name], folder / "whole"
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(_SHAPE | settings)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        tensor.normal_(*_spread(kind, name))
    in_mxfp4 = _round_experts(model) if "mxfp4" in folder.name else {}
    model.save_pretrained(whole)
    _save_tokenizer(kind, whole)
    save_logits(model, _sure_tokens(model), folder)
    if in_mxfp4:
        _save_mxfp4(whole, in_mxfp4)
    if "stacked" in forms:
        shutil.copytree(whole, folder / "stacked")
        model.save_pretrained(folder / "stacked", save_original_format=False)
    if "vision" in forms:
        _save_with_vision(model, folder / "vision")
    if kind.startswith("glm"):
        mixture_models._edit_config(whole, num_nextn_predict_layers=0)
    convert(whole, folder / "model.gguf", "--outtype", "f32", *["--no-mtp"] * kind.startswith("qwen"))


def _spread(kind, name):
    """The usual start (norms of one, biases of zero, faint attention) would hide most mistakes."""
    if name.endswith(("A_log", "dt_bias")):  # some heads then remember the whole prompt
        return -1.5, 1.0
    if name.endswith(("sinks", "gate_up_proj_bias")):  # which reaches gpt-oss's clamps
        return 0.0, 4.0
    if kind == "gemma4_text" and name.endswith(("q_norm.weight", "k_norm.weight")):  # its scores have no other scale
        return 0.45, 0.1
    if "norm" in name or name.endswith(("scale", "scalar")):
        return float(not kind.startswith(("gemma3", "qwen")) or "linear_attn" in name), 0.2
    return 0.0, 0.4 if "conv1d" in name else 0.04 if kind == "gpt_oss" and "down_proj" in name else 0.1


def _sure_tokens(model):
    """A choice of experts that rounding could tip would upset its token's logits, so such tokens are redrawn."""
    import torch

    tokens, unsure = torch.randint(3, 448, (TOKENS,)), torch.ones(TOKENS, dtype=torch.bool)

    def shake(router, inputs, outputs):
        rows = inputs[0].reshape(TOKENS, -1).repeat(20, 1)
        chosen = router.forward(rows + 0.004 * rows.std() * torch.randn_like(rows))[2].reshape(20, TOKENS, -1)
        unsure.logical_or_((chosen.sort().values != outputs[2].sort().values).any(2).any(0))

    routers = [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "router"))]
    hooks = [router.register_forward_hook(shake) for router in routers]
    while unsure.any():
        tokens[int(unsure.nonzero()[0])] = torch.randint(3, 448, ())
        unsure.zero_()
        with torch.no_grad():
            model(tokens[None])
    for hook in hooks:
        hook.remove()
    return tokens.tolist()


def _save_tokenizer(kind, folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaTokenizer, PreTrainedTokenizerFast

    if kind.startswith(("gemma", "phi", "ministral")):
        (folder / "tokenizer.model").write_bytes(reference_models._train_sentencepiece())
        tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    else:
        trained, special = ByteLevelBPETokenizer(), ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]
        trained.train_from_iterator([TRAINING_TEXT], _SHAPE["vocab_size"], 1, False, special)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")
    tokenizer.chat_template = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
    tokenizer.save_pretrained(folder)


def _save_with_vision(text_model, folder):
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, tower = _WITH_VISION[text_model.config.model_type]
    tied = text_model.config.tie_word_embeddings
    parts = {"text_config": text_model.config.to_dict(), "vision_config": tower, "tie_word_embeddings": tied}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **parts))
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder)
    _save_tokenizer(text_model.config.model_type, folder)


def _round_experts(model):
    """Gives the experts random MXFP4 weights, with the values that transformers reads from them."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensor.shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8) - int("down" in name)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored


def _save_mxfp4(folder, stored):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if f"{name}_blocks" not in stored}
    (folder / "model.safetensors").unlink()
    save_file(tensors | stored, folder / "model.safetensors", {"format": "pt"})
    mixture_models._edit_config(folder, quantization_config={"quant_method": "mxfp4"})
