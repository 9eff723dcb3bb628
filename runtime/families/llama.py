"""Llama and Mistral, which GGUF calls "llama" too."""

from edge_rag.runtime.families.blocks import Attention, decoder, feed_forward
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.graph import Builder, Graph


def build(config: Config) -> Graph:
    attention = Attention.read(config, neighbours=config.is_gguf)

    def layer(g: Builder, index: int) -> None:
        g.add(attention(g, g.norm(g.x, "attn_norm")))
        g.add(feed_forward(g, g.norm(g.x, "ffn_norm"), config.feed_forward))

    return decoder(config, layer, windowed="sliding_attention" in config.layer_types or config.kind == "mistral")


FAMILY = Family(
    "Llama, Mistral",
    architectures=("llama",),
    model_types={
        "llama": {"max_position_embeddings": 2048},
        "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    },
    build=build,
)
