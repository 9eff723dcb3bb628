"""Ministral 3: Llama with YaRN, whose queries grow each time that the text passes the length it was trained on."""

from dataclasses import replace

from edge_rag.runtime.families.blocks import Attention, decoder, feed_forward
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.families.rope import rope_section, yarn_magnitude
from edge_rag.runtime.graph import Builder, Graph

_OWN = (
    "mscale",
    "mscale_all_dim",
    "llama_4_scaling_beta",
    "max_position_embeddings",
    "rope.scaling.yarn_log_multiplier",
)


def build(config: Config) -> Graph:
    attention = Attention.read(config, neighbours=config.is_gguf, own=_OWN)
    rope, scaling = attention.rope, config if config.is_gguf else config.having(rope_section(config.settings).values)
    assert rope
    # Unlike DeepSeek's, these two only ever stand as a ratio.
    overall = scaling.factor("mscale_all_dim", "rope.scaling.yarn_log_multiplier", 0.0)
    rotated = scaling.factor("mscale", "", float(config.is_gguf))
    if overall and rotated and not {"attention_factor", "rope.scaling.yarn_attn_factor"} & {*scaling.settings.values}:
        factor = scaling.factor("factor", "rope.scaling.factor")
        rope = replace(rope, magnitude=yarn_magnitude(factor, rotated) / yarn_magnitude(factor, overall))
    attention = replace(attention, rope=rope)
    if growth := scaling.factor("llama_4_scaling_beta", "attention.temperature_scale", 0.0):
        trained = scaling.count("original_max_position_embeddings", "rope.scaling.original_context_length")
        longer = _graph(config, replace(attention, query_rope=replace(rope, growth=(growth, trained))))
        if trained < longer.max_context:  # before which the queries are as they were, and any back end will do
            return replace(_graph(config, attention), max_context=trained, longer=longer)
    return _graph(config, attention)


def _graph(config: Config, attention: Attention) -> Graph:
    def layer(g: Builder, index: int) -> None:
        g.add(attention(g, g.norm(g.x, "attn_norm")))
        g.add(feed_forward(g, g.norm(g.x, "ffn_norm"), config.feed_forward))

    return decoder(config, layer, windowed=True)


FAMILY = Family(
    "Ministral 3",
    architectures=("mistral3",),
    model_types={
        "ministral3": {
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
        }
    },
    with_vision=("mistral3",),
    build=build,
    reads=("attention.temperature_scale",),
)
