"""Qwen2, with biases on q, k and v; Qwen3, which norms each head of q and k instead; and Qwen3's MoE."""

from dataclasses import replace

from edge_rag.runtime.families.blocks import Attention, add_experts, checked, decoder, feed_forward, has_router
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.graph import Builder, Graph, Moe


def build(config: Config) -> Graph:
    attention = replace(Attention.read(config, neighbours=False), qk_norm=config.kind != "qwen2")
    if config.kind == "qwen2" and not config.is_gguf:
        attention = replace(attention, bias=True)
    moe = _moe(config)

    def layer(g: Builder, index: int) -> None:
        g.add(attention(g, g.norm(g.x, "attn_norm")))
        if moe and _has_experts(config, index):
            add_experts(g, g.norm(g.x, "ffn_norm"), moe)
        else:
            g.add(feed_forward(g, g.norm(g.x, "ffn_norm"), config.feed_forward))

    return decoder(config, layer, windowed=_windowed(config))


def _moe(config: Config) -> Moe | None:
    settings = config.settings
    if not config.kind.endswith("moe"):
        settings.expect("expert_count", 0)
        return None
    settings.expect("expert_gating_func", 1)
    settings.expect("expert_group_count", 0, 1)
    moe = Moe(
        experts=config.count("num_local_experts" if "num_local_experts" in settings else "num_experts", "expert_count"),
        used=config.count("num_experts_per_tok", "expert_used_count"),
        feed_forward=config.count("moe_intermediate_size", "expert_feed_forward_length"),
        normalized=settings.get("expert_weights_norm" if config.is_gguf else "norm_topk_prob", bool, config.is_gguf),
        scale=config.factor("", "expert_weights_scale"),
    )
    return checked(config, moe)


def _has_experts(config: Config, index: int) -> bool:
    if config.is_gguf:
        return has_router(config, index)
    step, dense = config.settings.count("decoder_sparse_step", 1), config.settings.get("mlp_only_layers", list, [])
    return (index + 1) % step == 0 and index not in dense


def _windowed(config: Config) -> bool:
    kinds, settings = config.layer_types, config.settings
    some = "sliding_attention" in kinds if kinds else settings.get("max_window_layers", int, 28) < config.layers
    return settings.get("use_sliding_window", bool, False) and (some or config.kind == "qwen3_moe")


_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_MOE_DEFAULTS = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
FAMILY = Family(
    "Qwen2, Qwen3",
    architectures=("qwen2", "qwen3", "qwen3moe"),
    model_types={"qwen2": _DEFAULTS, "qwen3": _DEFAULTS | {"head_dim": 128}, "qwen3_moe": _DEFAULTS | _MOE_DEFAULTS},
    build=build,
    reads=("expert_count",),
)
