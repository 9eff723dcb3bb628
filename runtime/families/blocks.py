"""The parts that families are made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from edge_rag.runtime.checkpoint.settings import damaged, unsupported
from edge_rag.runtime.families.config import Config
from edge_rag.runtime.families.rope import read_rope, rope_section
from edge_rag.runtime.graph import (
    EMBEDDING,
    Activation,
    AddExperts,
    Attend,
    AttendShared,
    Builder,
    Graph,
    KvRows,
    Moe,
    Rope,
    Value,
)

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

    `windowed` says that config.json's sliding window is in use. Like any in a GGUF file, it bounds the context,
    unless the layers have it themselves.
    """
    context = config.count("max_position_embeddings", "context_length")
    window = config.amount("sliding_window", "attention.sliding_window") if windowed or config.is_gguf else 0
    *layers, final = (Builder(config.width, config.epsilon) for _ in range(config.layers + 1))
    for index, g in enumerate(layers):
        layer(g, index)
    # On the head's input, so that it holds for a compressed head too.
    final.scale(final.norm(final.x, "output_norm"), logit_scale)
    graph = Graph(
        family=config.kind,
        vocabulary=config.vocabulary,
        width=config.width,
        max_context=context,
        embedding_scale=embedding_scale,
        layers=tuple(g.layer() for g in layers),
        final=final.layer(),
        head_weight=EMBEDDING if config.tied_head else "output.weight",
    )
    return (
        replace(graph, max_context=min(context, window))
        if window and not any(op.window for op in graph.attentions)
        else graph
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
    v_norm: bool = False
    keys_as_values: bool = False  # before either's norm
    output_bias: bool = False
    gated: bool = False  # by the sigmoid of one more projection
    sinks: bool = False
    window: int = 0
    query_rope: Rope | None = None
    source: int | None = None  # the layer whose keys and values it uses, having none of its own

    @classmethod
    def read(
        cls, config: Config, neighbours: bool, partial: float | None = None, own: tuple[str, ...] = ()
    ) -> "Attention":
        """llama.cpp's converter reorders the queries and keys of some families, so that `neighbours` are rotated.

        A family that may rotate only part of a head gives its usual share as `partial`. For `own`, see `read_rope`.
        """
        heads, settings = config.heads, config.settings
        kv_heads = config.count("num_key_value_heads", "attention.head_count_kv", heads)
        if heads % kv_heads:
            raise damaged(settings.path, f"its {heads} attention heads cannot share {kv_heads} KV heads")
        size = settings.get("attention.key_length" if config.is_gguf else "head_dim", int, config.width // heads)
        settings.expect("attention.value_length", size)
        rotated = size
        if partial is None:
            settings.expect("rope.dimension_count", size)
        else:
            share = rope_section(settings).positive(key := "partial_rotary_factor", settings.positive(key, partial))
            rotated, own = settings.count("rope.dimension_count", int(size * share)), (*own, key)
        if rotated > size:
            raise damaged(settings.path, f"it rotates {rotated} of a head's {size} elements")
        rope, _ = read_rope(config, rotated, neighbours, own=own)
        stored_bias = "blk.0.attn_q.bias" in config.tensors or "blk.0.attn_qkv.bias" in config.tensors
        bias = stored_bias if config.is_gguf else settings.get("attention_bias", bool, False)
        return cls(heads, kv_heads, size, size**-0.5, rope, bias)

    def __call__(self, g: Builder, x: Value) -> Value:
        size, state = self.head_size, KvRows(self.kv_heads, self.head_size, self.head_size)
        widths = {"attn_q": self.heads * size, "attn_k": self.kv_heads * size, "attn_v": self.kv_heads * size}
        widths = dict(list(widths.items())[: 1 if self.source is not None else 2 if self.keys_as_values else 3])
        inputs = list(g.linears(x, widths | {"attn_gate": self.heads * size} if self.gated else widths, self.bias))
        gates = inputs.pop() if self.gated else None
        if self.v_norm and self.source is None:
            inputs[2:] = [g.norm_heads(inputs[-1], "attn_v_norm", size, in_place=not self.keys_as_values)]
        for value, name in zip(inputs, ("attn_q_norm", "attn_k_norm") * self.qk_norm, strict=False):
            g.norm_heads(value, name, size)
        sinks = (g.weight("attn_sinks", self.heads),) if self.sinks else ()
        op = Attend(
            tuple(inputs),
            (g.value(inputs[0].width),),
            sinks,
            self.heads,
            state,
            self.scale,
            self.rope,
            self.window,
            self.query_rope,
        )
        attended = g.emit(op if self.source is None else AttendShared(**vars(op), source=self.source))
        if gates:
            g.gate(attended, gates, "sigmoid")
        return g.linear(attended, "attn_output", g.x.width, self.output_bias)


def feed_forward(g: Builder, x: Value, inner: int, suffix: str = "", activation: Activation = "silu") -> Value:
    """By default, SwiGLU."""
    gated = g.gated_linear(x, f"ffn_gate{suffix}", f"ffn_up{suffix}", inner, activation)
    return g.linear(gated, f"ffn_down{suffix}", g.x.width)


def add_experts(g: Builder, x: Value, moe: Moe, shared: int = 0, biased: bool = False) -> None:
    """Ends a layer. `shared` is the inner width of the experts that every token uses, side by side."""
    logits = g.linear(x, "ffn_gate_inp", moe.experts, moe.biases)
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
