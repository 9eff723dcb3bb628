"""SmolLM3: Llama, but every fourth layer has no RoPE (NoPE)."""

from dataclasses import replace

from edge_rag.runtime.families.blocks import Attention, decoder, feed_forward
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.graph import Builder, Graph


def build(config: Config) -> Graph:
    settings, attention = config.settings, Attention.read(config, neighbours=config.is_gguf)
    interval = settings.count("no_rope_layer_interval", 4)
    rotated = config.flags("no_rope_layers", "attention.rope_pattern", lambda index: (index + 1) % interval != 0)

    def layer(g: Builder, index: int) -> None:
        own = attention if rotated[index] else replace(attention, rope=None)
        g.add(own(g, g.norm(g.x, "attn_norm")))
        g.add(feed_forward(g, g.norm(g.x, "ffn_norm"), config.feed_forward))

    windowed = "sliding_attention" in config.layer_types or settings.get("use_sliding_window", bool, False)
    return decoder(config, layer, windowed=windowed)


_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6}
FAMILY = Family(
    "SmolLM3",
    architectures=("smollm3",),
    model_types={"smollm3": _DEFAULTS},
    build=build,
    reads=("attention.rope_pattern",),
)
