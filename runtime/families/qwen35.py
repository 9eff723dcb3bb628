"""Qwen3.5 and 3.6, dense and MoE. Three layers in four follow the delta rule, and the fourth has gated attention."""

from dataclasses import replace

import numpy as np

from edge_rag.runtime.checkpoint import views
from edge_rag.runtime.checkpoint.settings import damaged
from edge_rag.runtime.checkpoint.splitting import cut, put, shift_norms, take
from edge_rag.runtime.families.blocks import Attention, add_experts, checked, decoder, feed_forward
from edge_rag.runtime.families.config import NAMES, Config, Family
from edge_rag.runtime.graph import Builder, DeltaRule, DeltaState, Graph, Moe, Value, layer_group

# They deal a head's pairs among an image's axes. For text, all the axes have the token's position.
_SECTIONS = ("mrope_section", "mrope_interleaved", "rope.dimension_sections")


def build(config: Config) -> Graph:
    attention, state, recurrent, moe = _attention(config), _state(config), _recurrent(config), _moe(config)

    def layer(g: Builder, index: int) -> None:
        x = g.norm(g.x, "attn_norm")
        g.add(_delta_net(g, x, state) if recurrent[index] else attention(g, x))
        x = g.norm(g.x, "post_attention_norm")
        if not moe:
            g.add(feed_forward(g, x, config.feed_forward))
            return
        shared = config.count("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
        g.add(g.gate(feed_forward(g, x, shared, "_shexp"), g.linear(x, "ffn_gate_inp_shexp", 1), "sigmoid"))
        add_experts(g, x, moe)

    return decoder(config, layer)


def _attention(config: Config) -> Attention:
    config.settings.expect("attention_bias", False)
    config.settings.expect("attn_output_gate", True)
    return replace(Attention.read(config, neighbours=False, partial=0.25, own=_SECTIONS), qk_norm=True, gated=True)


def _state(config: Config) -> DeltaState:
    key_heads = config.count("linear_num_key_heads", "ssm.group_count")
    heads = config.count("linear_num_value_heads", "ssm.time_step_rank")
    if heads % key_heads:
        raise damaged(config.settings.path, f"its {heads} value heads cannot share {key_heads} key heads")
    value_size = config.count("linear_value_head_dim", "ssm.inner_size") // (heads if config.is_gguf else 1)
    key_size = config.count("linear_key_head_dim", "ssm.state_size")
    taps = config.count("linear_conv_kernel_dim", "ssm.conv_kernel")
    tiled = config.settings.get("ssm.v_head_reordered", bool, config.is_gguf)
    return DeltaState(key_heads, heads, key_size, value_size, taps, tiled)


def _recurrent(config: Config) -> list[bool]:
    if kinds := config.kinds_of_layers("full_attention", "linear_attention"):
        return [kind == "linear_attention" for kind in kinds]
    interval = config.settings.count("full_attention_interval", 4)
    return config.flags("", "attention.recurrent_layers", lambda index: (index + 1) % interval != 0)


def _moe(config: Config) -> Moe | None:
    if "moe" not in config.kind:
        config.settings.expect("expert_count", 0)
        return None
    moe = Moe(
        experts=config.count("num_experts", "expert_count"),
        used=config.count("num_experts_per_tok", "expert_used_count"),
        feed_forward=config.count("moe_intermediate_size", "expert_feed_forward_length"),
        normalized=True,
        scale=config.factor("", "expert_weights_scale"),
    )
    return checked(config, moe)


def _delta_net(g: Builder, x: Value, state: DeltaState) -> Value:
    heads, inner = state.value_heads, state.value_heads * state.value_size
    widths = {"attn_qkv": state.mixed_width, "attn_gate": inner, "ssm_beta": heads, "ssm_alpha": heads}
    mixed, gates, strengths, decays = g.linears(x, widths)
    convolution = g.weight("ssm_conv1d", state.taps * state.mixed_width)
    weights = convolution, g.weight("ssm_a", heads), g.weight("ssm_dt", heads, suffix="bias")
    read = g.emit(DeltaRule((mixed, strengths, decays), (g.value(inner),), weights, state))
    return g.linear(g.gate(g.norm_heads(read, "ssm_norm", state.value_size), gates, "silu"), "ssm_out", g.x.width)


def split(config: Config) -> None:
    tensors, attention, state = config.tensors, _attention(config), _state(config)
    heads, size, taps, mixed = attention.heads, attention.head_size, state.taps, state.mixed_width
    if not config.is_gguf:
        shift_norms(tensors, but="ssm_norm.weight")
    for index, is_recurrent in enumerate(_recurrent(config)[: config.layers]):
        name = f"{layer_group(index)}.{{}}.weight".format
        if gate := take(tensors, name("ffn_gate_inp_shexp"), (1, config.width), (config.width,)):
            put(tensors, name("ffn_gate_inp_shexp"), replace(gate, shape=(1, config.width)))
        if not is_recurrent:  # each head's queries are followed by its gates
            rows = {"q": 2 * heads * size, "k": attention.kv_heads * size, "v": attention.kv_heads * size}
            cut(tensors, name("attn_qkv"), {name(f"attn_{part}"): count for part, count in rows.items()}, config.width)
            if both := take(tensors, name("attn_q"), (rows["q"], config.width)):
                put(tensors, name("attn_q"), views.part_of_each_head(both, heads, 0, size))
                put(tensors, name("attn_gate"), views.part_of_each_head(both, heads, size, size))
            continue
        inner, pair = state.value_heads * state.value_size, (name("ssm_beta"), name("ssm_alpha"))
        cut(tensors, name("attn_qkv_gate"), {name("attn_qkv"): mixed, name("attn_gate"): inner}, config.width)
        cut(tensors, name("ssm_beta_alpha"), dict.fromkeys(pair, state.value_heads), config.width)
        if convolution := take(tensors, name("ssm_conv1d"), (mixed, taps), (mixed, 1, taps)):
            put(tensors, name("ssm_conv1d"), views.computed(convolution, np.transpose))
        if rates := take(tensors, f"{layer_group(index)}.ssm_a", (state.value_heads,)):
            put(tensors, name("ssm_a"), rates if config.is_gguf else views.computed(rates, lambda logs: -np.exp(logs)))


_DENSE = {"max_position_embeddings": 32768, "head_dim": 256, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16}
_DENSE |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MOE = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "num_key_value_heads": 2}
FAMILY = Family(
    "Qwen3.5 or 3.6",
    architectures=("qwen35", "qwen35moe"),
    model_types={
        "qwen3_5_text": _DENSE | {"num_key_value_heads": 4},
        "qwen3_5_moe_text": _DENSE | _MOE | {"shared_expert_intermediate_size": 512},
    },
    with_vision=("qwen3_5", "qwen3_5_moe"),
    build=build,
    names=NAMES
    | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    },
    reads=("expert_count", "partial_rotary_factor"),
    split=split,
)
