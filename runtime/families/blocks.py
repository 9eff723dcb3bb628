"""The parts that families are made of."""

from collections.abc import Callable
from dataclasses import dataclass

from edge_rag.runtime.checkpoint.settings import damaged, unsupported
from edge_rag.runtime.families.config import Config
from edge_rag.runtime.families.rope import read_rope
from edge_rag.runtime.graph import EMBEDDING, AddExperts, Attend, Builder, Graph, KvRows, Moe, Rope, Value

MOST_EXPERTS = 1 << 17  # in all layers together; DeepSeek-V3 has 14,848


def decoder(
    config: Config,
    layer: Callable[[Builder, int], object],
    *,
    windowed: bool = False,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> Graph:
    """`layer` lists the operations of the layer with an index.

    `windowed` says that config.json's sliding window is in use. Like any in a GGUF file, it bounds the context.
    """
    context = config.count("max_position_embeddings", "context_length")
    window = config.amount("sliding_window", "attention.sliding_window") if windowed or config.is_gguf else 0
    *layers, final = (Builder(config.width, config.epsilon) for _ in range(config.layers + 1))
    for index, g in enumerate(layers):
        layer(g, index)
    # On the head's input, so that it holds for a compressed head too.
    final.scale(final.norm(final.x, "output_norm"), logit_scale)
    return Graph(
        family=config.kind,
        vocabulary=config.vocabulary,
        width=config.width,
        max_context=min(context, window or context),
        embedding_scale=embedding_scale,
        layers=tuple(g.layer() for g in layers),
        final=final.layer(),
        head_weight=EMBEDDING if config.tied_head else "output.weight",
    )


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention, with its projections."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    bias: bool  # on q, k and v
    qk_norm: bool = False

    @classmethod
    def read(cls, config: Config, neighbours: bool) -> "Attention":
        """llama.cpp's converter reorders the queries and keys of some families, so that `neighbours` are rotated."""
        heads, settings = config.heads, config.settings
        kv_heads = config.count("num_key_value_heads", "attention.head_count_kv", heads)
        if heads % kv_heads:
            raise damaged(settings.path, f"its {heads} attention heads cannot share {kv_heads} KV heads")
        size = settings.get("attention.key_length" if config.is_gguf else "head_dim", int, config.width // heads)
        settings.expect("attention.value_length", size)
        settings.expect("rope.dimension_count", size)
        rope, _ = read_rope(config, size, neighbours)
        stored_bias = "blk.0.attn_q.bias" in config.tensors or "blk.0.attn_qkv.bias" in config.tensors
        bias = stored_bias if config.is_gguf else settings.get("attention_bias", bool, False)
        return cls(heads, kv_heads, size, size**-0.5, rope, bias)

    def __call__(self, g: Builder, x: Value) -> Value:
        size, state = self.head_size, KvRows(self.kv_heads, self.head_size, self.head_size)
        widths = {"attn_q": self.heads * size, "attn_k": self.kv_heads * size, "attn_v": self.kv_heads * size}
        q, k, v = g.linears(x, widths, self.bias)
        if self.qk_norm:
            q, k = g.norm_heads(q, "attn_q_norm", size), g.norm_heads(k, "attn_k_norm", size)
        attended = g.emit(Attend((q, k, v), (g.value(q.width),), (), self.heads, state, self.scale, self.rope))
        return g.linear(attended, "attn_output", g.x.width)


def feed_forward(g: Builder, x: Value, inner: int, suffix: str = "") -> Value:
    """SwiGLU."""
    return g.linear(g.gated_linear(x, f"ffn_gate{suffix}", f"ffn_up{suffix}", inner), f"ffn_down{suffix}", g.x.width)


def add_experts(g: Builder, x: Value, moe: Moe, shared: int = 0, biased: bool = False) -> None:
    """Ends a layer. `shared` is the inner width of the experts that every token uses, side by side."""
    logits = g.linear(x, "ffn_gate_inp", moe.experts)
    bias = (g.weight("exp_probs_b", moe.experts, suffix="bias"),) if biased else ()
    if shared:
        g.add(feed_forward(g, x, shared, "_shexp"))
    g.emit(AddExperts((g.x, x, logits), (g.x,), bias, moe))


def checked(config: Config, moe: Moe) -> Moe:
    path, (group_size, spare) = config.settings.path, divmod(moe.experts, moe.groups)
    if config.layers * moe.experts > MOST_EXPERTS:
        raise unsupported(path, f"more than {MOST_EXPERTS:,} experts ({config.layers} layers of {moe.experts})")
    if spare or moe.groups_used > moe.groups or moe.used > moe.groups_used * group_size:
        groups = f" in {moe.groups_used} of {moe.groups} groups" if moe.groups > 1 else ""
        raise damaged(path, f"a token cannot use {moe.used} of {moe.experts} experts{groups}")
    return moe


def has_router(config: Config, index: int) -> bool:
    """GGUF tells the layers that have experts by their tensors."""
    return f"blk.{index}.ffn_gate_inp.weight" in config.tensors
