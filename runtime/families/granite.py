"""Granite, dense and MoE: Llama, with factors on the embeddings, attention's scores, each block and the logits."""

from dataclasses import replace

from edge_rag.runtime.families.blocks import Attention, add_experts, checked, decoder, feed_forward
from edge_rag.runtime.families.config import NAMES, Config, Family
from edge_rag.runtime.graph import Builder, Graph, Moe


def build(config: Config) -> Graph:
    attention, residual = Attention.read(config, config.is_gguf), config.factor("residual_multiplier", "residual_scale")
    attention = replace(attention, scale=config.factor("attention_multiplier", "attention.scale", attention.scale))
    if not config.settings.get("rope.scaling.finetuned", bool, True):  # which GGUF borrows, as a switch
        attention = replace(attention, rope=None)
    moe = None
    if experts := config.amount("num_local_experts", "expert_count") * (config.is_gguf or config.kind != "granite"):
        used = config.count("num_experts_per_tok", "expert_used_count")
        moe = checked(config, Moe(experts, used, config.feed_forward, normalized=True, scale=residual))
    shared = config.amount("shared_intermediate_size", "expert_shared_feed_forward_length")

    def layer(g: Builder, index: int) -> None:
        g.add(g.scale(attention(g, g.norm(g.x, "attn_norm")), residual))
        x = g.norm(g.x, "ffn_norm")
        if not moe:
            g.add(g.scale(feed_forward(g, x, config.feed_forward), residual))
            return
        if shared:
            g.add(g.scale(feed_forward(g, x, shared, "_shexp"), residual))
        add_experts(g, x, moe)

    return decoder(
        config,
        layer,
        windowed="sliding_attention" in config.layer_types,
        embedding_scale=config.factor("embedding_multiplier", "embedding_scale"),
        logit_scale=1 / config.factor("logits_scaling", "logit_scale"),
    )


_DENSE = {"max_position_embeddings": 2048, "attention_multiplier": 1}
_MOE = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2}
FAMILY = Family(
    "Granite",
    architectures=("granite", "granitemoe"),
    model_types={"granite": _DENSE, "granitemoe": _MOE, "granitemoeshared": _MOE},
    build=build,
    names=NAMES
    | {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
        # As transformers holds them.
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    },
    reads=("attention.scale", "embedding_scale", "residual_scale", "logit_scale", "expert_count"),
)
