"""GLM-4 rotates half of each head, and norms each block's result. Its MoE has DeepSeek-V3's router instead.

GLM-4.7-Flash and GLM-5 are DeepSeek-V3 throughout, but that GLM-5 attends only to the keys that an indexer chooses. In
a context no longer than their number it chooses all, so that is the longest here, and the indexer is left out.
"""

from dataclasses import replace

from edge_rag.runtime.checkpoint.splitting import cut_gate_and_up
from edge_rag.runtime.families import deepseek
from edge_rag.runtime.families.blocks import Attention, decoder, feed_forward
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.graph import Builder, Graph, layer_group

_INDEXED = ("glm-dsa", "glm_moe_dsa")
_LATENT = (*_INDEXED, "glm4_moe_lite")


def build(config: Config) -> Graph:
    if config.kind in _INDEXED:
        config.kinds_of_layers("indexed_attention", "deepseek_sparse_attention", "full_attention")
        graph = deepseek.build(config.having({**config.settings.values, "layer_types": None}))
        return replace(graph, max_context=min(graph.max_context, config.count("index_topk", "attention.indexer.top_k")))
    if config.kind in _LATENT:
        return deepseek.build(config)
    attention = Attention.read(config, neighbours=config.kind == "glm4", partial=0.5)
    if config.kind != "glm4":
        stored = "blk.0.attn_q_norm.weight" in config.tensors
        attention = replace(attention, qk_norm=config.settings.get("use_qk_norm", bool, stored))

    def layer(g: Builder, index: int) -> None:
        attended = attention(g, g.norm(g.x, "attn_norm"))
        if config.kind == "glm4":
            g.add(g.norm(attended, "post_attention_norm"))
            g.add(g.norm(feed_forward(g, g.norm(g.x, "ffn_norm"), config.feed_forward), "post_ffw_norm"))
        else:
            g.add(attended)
            deepseek.add_feed_forward(g, config, index, biased=True)

    return decoder(config, layer)


def split(config: Config) -> None:
    tensors = config.tensors
    if config.kind in _LATENT:
        for name in [name for name in tensors if ".indexer." in name]:
            del tensors[name]
        deepseek.split(config)
    elif config.kind == "glm4":
        cut_gate_and_up(tensors, config.layers, config.feed_forward, config.width)
    for group in map(layer_group, range(config.layers)) if config.kind == "glm4moe" else ():
        if norm := tensors.pop(f"{group}.post_attention_norm.weight", None):
            tensors[f"{group}.ffn_norm.weight"] = norm


_MOE = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_MOE |= {"norm_topk_prob": True, "num_experts_per_tok": 8, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
_MLA = _MOE | {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
FAMILY = Family(
    "GLM-4 or 5",
    architectures=("glm4", "glm4moe", "glm-dsa"),
    model_types={
        "glm4": {"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128}
        | {"rms_norm_eps": 1.5625e-07, "attention_bias": True},
        "glm4_moe": _MOE | {"num_key_value_heads": 8},
        "glm4_moe_lite": _MLA | {"q_lora_rank": 768, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8},
        "glm_moe_dsa": _MLA
        | {"q_lora_rank": 2048, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "index_topk": 2048},
    },
    build=build,
    names={
        **deepseek.FAMILY.names,
        "post_self_attn_layernorm": "post_attention_norm",
        "post_mlp_layernorm": "post_ffw_norm",
        "mlp.gate_up_proj": "ffn_up",
    },
    reads=("expert_count", "partial_rotary_factor"),
    split=split,
)
