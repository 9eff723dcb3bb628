"""Tiny random GGUF files, one for each path through the architecture. Nothing is downloaded."""

import gguf
import numpy as np

from tests.support import small_gguf
from tests.support.small_gguf import HEAD_SIZE, HEADS, KV_HEADS, LAYERS, VOCABULARY, WIDTH

DENSE = ("qk-norm", "biases", "neighbours")
MIXTURES = ("experts", "latent")
_INNER, _EXPERT_INNER = 256, 32
_EXPERTS = 20  # in each layer: more in all than the least that a plan keeps
_TYPES = gguf.GGMLQuantizationType


def write_model(path, kind, avoided=()):
    """Q8_0 takes the place of the `avoided` types."""

    def tensor(shape, form):
        return _tensor(random, shape, "Q8_0" if form in avoided else form)

    architecture, settings, layer = _KINDS[kind]()
    random = np.random.default_rng(1)
    tensors = {"token_embd.weight": tensor((VOCABULARY, WIDTH), "Q6_K")}
    tensors["output_norm.weight"] = tensor((WIDTH,), "norm")
    if kind != "qk-norm":
        tensors["output.weight"] = tensor((VOCABULARY, WIDTH), "Q8_0")
    for index in range(LAYERS):
        shapes = {"attn_norm.weight": ((WIDTH,), "norm"), "ffn_norm.weight": ((WIDTH,), "norm"), **layer(index)}
        tensors |= {f"blk.{index}.{name}": tensor(*form) for name, form in shapes.items()}

    common = {key.removeprefix("qwen3."): value for key, value in small_gguf.settings(2048).items() if "qwen3." in key}
    settings = common | {"block_count": LAYERS, "feed_forward_length": _INNER, "rope.freq_base": 500.0} | settings
    metadata = {key: value for key, value in small_gguf.settings(2048).items() if "qwen3." not in key}
    metadata |= {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in settings.items()}
    return small_gguf.write(path, metadata, tensors)


def _tensor(random, shape, form):
    if form == "norm":
        return random.uniform(0.6, 1.4, shape).astype(np.float32)
    if form in ("Q4_K", "Q6_K"):
        return small_gguf.random_blocks(random, *shape, _TYPES[form])
    values = random.normal(0, shape[-1] ** -0.5 if shape[1:] else 0.3, shape).astype(np.float32)
    return gguf.quantize(values, _TYPES[form]), _TYPES[form]


def _attention(*types):
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    shapes = {"q": (queries, WIDTH), "k": (keys, WIDTH), "v": (keys, WIDTH), "output": (WIDTH, queries)}
    return {f"attn_{name}.weight": (shape, kind) for (name, shape), kind in zip(shapes.items(), types, strict=True)}


def _feed_forward(up, down, inner=_INNER, suffix="", stack=()):
    shapes = {"gate": ((inner, WIDTH), up), "up": ((inner, WIDTH), up), "down": ((WIDTH, inner), down)}
    return {f"ffn_{name}{suffix}.weight": ((*stack, *shape), kind) for name, (shape, kind) in shapes.items()}


_QK_NORMS = {f"attn_{letter}_norm.weight": ((HEAD_SIZE,), "norm") for letter in "qk"}
_ROUTED = {"ffn_gate_inp.weight": ((_EXPERTS, WIDTH), "F32")}
_ROUTED |= _feed_forward("Q4_0", "Q8_0", _EXPERT_INNER, "_exps", [_EXPERTS])
_ROUTING = {"expert_count": _EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": _EXPERT_INNER}


def _qk_norm():
    layer = _attention("Q4_K", "Q4_K", "Q6_K", "Q4_K") | _QK_NORMS | _feed_forward("Q4_K", "Q6_K")
    return "qwen3", {}, lambda index: layer


def _biases():
    layer = _attention("Q8_0", "Q8_0", "Q5_1", "Q5_0") | _feed_forward("Q4_0", "Q4_1")
    layer |= {f"attn_{letter}.bias": (layer[f"attn_{letter}.weight"][0][:1], "F32") for letter in "qkv"}
    return "qwen2", {}, lambda index: layer


def _neighbours():
    layer = _attention("F16", "F16", "BF16", "Q8_0") | _feed_forward("Q5_0", "Q8_0")
    return "llama", {}, lambda index: layer


def _experts():
    return "qwen3moe", _ROUTING, lambda index: _attention(*["Q8_0"] * 4) | _QK_NORMS | _ROUTED


def _latent():
    """DeepSeek-V3's: a dense layer, then sigmoid routing with a bias, groups and a shared expert."""
    rank, rotated, plain, value = 64, 32, 32, 32
    settings = _ROUTING | {
        "vocab_size": VOCABULARY,
        "leading_dense_block_count": 1,
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": rank,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": value,
        "rope.dimension_count": rotated,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_group_count": 4,
        "expert_group_used_count": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.0,
    }
    attention = {
        "attn_q_a.weight": ((rank, WIDTH), "Q8_0"),
        "attn_q_a_norm.weight": ((rank,), "norm"),
        "attn_q_b.weight": ((HEADS * (plain + rotated), rank), "Q8_0"),
        "attn_kv_a_mqa.weight": ((rank + rotated, WIDTH), "Q8_0"),
        "attn_kv_a_norm.weight": ((rank,), "norm"),
        "attn_k_b.weight": ((HEADS, rank, plain), "Q8_0"),
        "attn_v_b.weight": ((HEADS, value, rank), "Q8_0"),
        "attn_output.weight": ((WIDTH, HEADS * value), "Q8_0"),
    }
    sparse = _ROUTED | _feed_forward("Q8_0", "Q8_0", _EXPERT_INNER, "_shexp")
    sparse["exp_probs_b.bias"] = (_EXPERTS,), "F32"
    return "deepseek2", settings, lambda index: attention | (sparse if index else _feed_forward("Q8_0", "Q8_0"))


_KINDS = {"qk-norm": _qk_norm, "biases": _biases, "neighbours": _neighbours, "experts": _experts, "latent": _latent}
