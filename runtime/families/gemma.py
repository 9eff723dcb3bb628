"""Gemma 3 and Gemma 4: a norm before and after each block, GELU, and windows in most layers.

Gemma 4 gives its windowed and global layers heads of different sizes. In its E models each layer has an embedding of
its own, and the late layers attend to earlier ones' rows. Its mixture has experts beside the dense network.
"""

from dataclasses import replace

import numpy as np

from edge_rag.runtime.checkpoint import views
from edge_rag.runtime.checkpoint.settings import damaged, unsupported
from edge_rag.runtime.checkpoint.splitting import cut, put, shift_norms, take
from edge_rag.runtime.families.blocks import Attention, checked, decoder, feed_forward, has_router
from edge_rag.runtime.families.config import NAMES, Config, Family
from edge_rag.runtime.graph import AddExperts, Builder, Graph, Moe, Value, layer_group

_SLIDING, _FULL = "sliding_attention", "full_attention"
_CAP = "final_logit_softcapping"
_LAYERS_OF_27B = 62  # whose scale on attention's scores no GGUF file gives


def build(config: Config) -> Graph:
    settings, fourth, windowed = config.settings, _is_fourth(config), _windowed(config)
    for key in "hidden_activation", "hidden_act":
        settings.expect(key, "gelu_pytorch_tanh")
    settings.expect("use_bidirectional_attention", False, "vision")
    settings.expect("attn_logit_softcapping", 0)
    settings.expect("attention_bias", False)
    own = _own_layers(config)
    extra = config.amount("hidden_size_per_layer_input", "embedding_length_per_layer_input")
    attentions = [_attention(config, index, windowed[index]) for index in range(config.layers)]

    def layer(g: Builder, index: int) -> None:
        attention = attentions[index]
        if index >= own:
            sources = [at for at in range(own) if windowed[at] == windowed[index]]
            if not sources:
                raise damaged(settings.path, f"layer {index} has no earlier layer whose KV it could share")
            attention = replace(attention, source=sources[-1])
        g.add(g.norm(attention(g, g.norm(g.x, "attn_norm")), "post_attention_norm"))
        embedding = _layer_embedding(g, index, extra) if extra else None
        inner = config.count_at(index, "intermediate_size", "feed_forward_length")
        inner *= 2 if index >= own and settings.get("use_double_wide_mlp", bool, False) else 1
        result = feed_forward(g, g.norm(g.x, "ffn_norm"), inner, activation="gelu")
        if has_router(config, index) if config.is_gguf else settings.get("enable_moe_block", bool, False):
            result = _with_experts(g, config, result)
        g.add(g.norm(result, "post_ffw_norm"))
        if embedding:
            g.gate(embedding, g.linear(g.x, "inp_gate", extra), "gelu")
            g.add(g.norm(g.linear(embedding, "proj", g.x.width), "post_norm"))
        if fourth:
            g.scale(g.x, _layer_scale(config, index))

    cap = settings.positive(_CAP) if np.any(settings.values.get(_CAP)) else 0.0
    graph = decoder(config, layer, embedding_scale=config.width**0.5)
    return replace(graph, logit_cap=cap, layer_embedding=extra * config.layers)


def _is_fourth(config: Config) -> bool:
    return config.kind.startswith("gemma4")


def _own_layers(config: Config) -> int:
    """The first so many keep their own rows."""
    return config.layers - config.amount("num_kv_shared_layers", "attention.shared_kv_layers")


def _windowed(config: Config) -> list[bool]:
    if not config.amount("sliding_window", "attention.sliding_window"):
        return [False] * config.layers
    windowed = config.windowed_layers(period=6)
    if _is_fourth(config) and not config.is_gguf:  # transformers insists
        windowed[-1] = False
    return windowed


def _attention(config: Config, index: int, windowed: bool) -> Attention:
    settings, fourth = config.settings, _is_fourth(config)
    own = _layer_in_gguf(config, index, windowed) if config.is_gguf else _layer_in_json(config, index, windowed)
    attention = Attention.read(own, neighbours=False)
    if fourth:
        scale = 1.0
    elif config.is_gguf:
        scale = (config.width // config.heads if config.layers == _LAYERS_OF_27B else attention.head_size) ** -0.5
    else:
        scale = settings.positive("query_pre_attn_scalar") ** -0.5
    if config.is_gguf:
        has_values = any(f"{layer_group(index)}.attn_{name}.weight" in config.tensors for name in ("v", "qkv"))
    else:
        has_values = windowed or not settings.get("attention_k_eq_v", bool, False)
    window = config.count("sliding_window", "attention.sliding_window") if windowed else 0
    keys_as_values = fourth and not has_values
    return replace(attention, scale=scale, qk_norm=True, window=window, v_norm=fourth, keys_as_values=keys_as_values)


def _layer_in_gguf(config: Config, index: int, windowed: bool) -> Config:
    """As if all the model's layers were like this one. Only global layers have their rope scaled."""
    values = dict(config.settings.values)
    local = {key.removesuffix("_swa"): values.pop(key) for key in list(values) if key.endswith("_swa")}
    values["attention.head_count_kv"] = config.count_at(index, "", "attention.head_count_kv", config.heads)
    if not windowed:
        return config.having(values)
    values = {key: value for key, value in values.items() if not key.startswith(("rope.scal", "rope.freq_base"))}
    return replace(config.having(values | local), tensors={})


def _layer_in_json(config: Config, index: int, windowed: bool) -> Config:
    settings, values = config.settings, dict(config.settings.values)
    rope = dict(settings.section("rope_parameters").section(_SLIDING if windowed else _FULL).values)
    rope |= {} if windowed else settings.section("rope_scaling").values
    values |= {"rope_parameters": rope, "rope_scaling": None}
    if windowed:
        values["rope_theta"] = settings.positive("rope_local_base_freq", 10000.0)
    if "per_layer_config" in settings:
        changes = settings.section("per_layer_config")
        for key in changes.values:
            for name, value in changes.section(key).values.items() if key.isdecimal() and int(key[:9]) == index else ():
                if name not in ("head_dim", "num_key_value_heads"):
                    raise unsupported(settings.path, f"a different {name[:40]!r} for each layer")
                values[name] = value
    elif _is_fourth(config) and not windowed:
        values["head_dim"] = settings.count("global_head_dim", 512)
        if settings.get("attention_k_eq_v", bool, False) and "num_global_key_value_heads" in settings:
            values["num_key_value_heads"] = settings.count("num_global_key_value_heads")
    return config.having(values)


def _layer_embedding(g: Builder, index: int, size: int) -> Value:
    """The mean, times sqrt(2), of the token's own and a projection of its first embedding."""
    width = g.x.width
    projected = g.scale(g.linear(g.embedded(0, width), "per_layer_model_proj", size), width**-0.5)
    own = g.scale(g.embedded(width + index * size, size), size**0.5)
    return g.scale(g.add(g.norm(projected, "per_layer_proj_norm"), to=own), 0.5**0.5)


def _with_experts(g: Builder, config: Config, dense: Value) -> Value:
    moe = Moe(
        experts=config.count("num_experts", "expert_count"),
        used=config.count("top_k_experts", "expert_used_count"),
        feed_forward=config.count("moe_intermediate_size", "expert_feed_forward_length"),
        normalized=True,
        scaled=True,
        activation="gelu",
    )
    dense, routed = g.norm(dense, "post_ffw_norm_1"), g.scale(g.norm(g.x, "ffn_gate_inp_norm"), g.x.width**-0.5)
    logits, inputs = g.linear(routed, "ffn_gate_inp", moe.experts), g.norm(g.x, "pre_ffw_norm_2")
    total, scales = g.scale(routed, 0.0), g.weight("ffn_down_exps", moe.experts, suffix="scale")
    g.emit(AddExperts((total, inputs, logits), (total,), (scales,), checked(config, moe)))
    return g.add(g.norm(total, "post_ffw_norm_2"), to=dense)


def _layer_scale(config: Config, index: int) -> float:
    if not (tensor := config.tensors.get(name := f"{layer_group(index)}.layer_output_scale.weight")):
        return 1.0
    if tensor.shape != (1,) or not tensor.is_float or not np.isfinite(scale := float(tensor.floats()[0, 0])):
        raise damaged(tensor.path, f"the tensor {name} is not one number")
    return scale


def split(config: Config) -> None:
    tensors, groups = config.tensors, list(map(layer_group, range(config.layers)))
    if not _is_fourth(config):
        if not config.is_gguf:
            shift_norms(tensors)
        return
    size = config.amount("hidden_size_per_layer_input", "embedding_length_per_layer_input")
    if size:  # each layer gets its share, so that it is read, or skipped, with that layer
        shares = {f"{group}.per_layer_model_proj.weight": size for group in groups}
        cut(tensors, "per_layer_model_proj.weight", shares, config.width)
    norm = take(tensors, "per_layer_proj_norm.weight", (size,))
    for index, group in enumerate(groups):
        tensors.pop(f"{group}.layer_output_scale.weight", None)
        if norm:
            put(tensors, f"{group}.per_layer_proj_norm.weight", norm)
        if router_norm := tensors.pop(f"{group}.ffn_gate_inp.scale", None):
            put(tensors, f"{group}.ffn_gate_inp_norm.weight", router_norm)
        if index >= _own_layers(config):  # some files have these, though nothing uses them
            for name in "k", "v", "k_norm":
                tensors.pop(f"{group}.attn_{name}.weight", None)
        elif key_norm := tensors.get(f"{group}.attn_k_norm.weight"):  # the values' norm has no weights
            put(tensors, f"{group}.attn_v_norm.weight", views.computed(key_norm, np.ones_like))


_THIRD = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rope_theta": 1e6}
_THIRD |= {"max_position_embeddings": 131072, "tie_word_embeddings": True}
_FOURTH: dict[str, object] = {**_THIRD, "vocab_size": 262144}
_FOURTH["rope_parameters"] = {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
FAMILY = Family(
    "Gemma 3 or 4",
    architectures=("gemma3", "gemma4"),
    model_types={
        "gemma3_text": _THIRD | {"query_pre_attn_scalar": 256, "sliding_window": 4096},
        "gemma4_text": _FOURTH | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
        "gemma4_unified_text": _FOURTH | {"sliding_window": 1024, "max_position_embeddings": 262144},
    },
    with_vision=("gemma3", "gemma4", "gemma4_unified"),
    build=build,
    names=NAMES
    | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    },
    reads=(
        *("hidden_act", "hidden_activation", "use_bidirectional_attention", "per_layer_config"),
        *(_CAP, "expert_count", "feed_forward_length", "attention.head_count_kv"),
    ),
    split=split,
)
