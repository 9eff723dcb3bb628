"""gpt-oss: a window in every other layer, a sink for each head, biases throughout, and experts in MXFP4."""

from dataclasses import replace

from edge_rag.runtime.checkpoint import views
from edge_rag.runtime.checkpoint.settings import damaged
from edge_rag.runtime.checkpoint.splitting import Tensors, put, take
from edge_rag.runtime.families.blocks import Attention, add_experts, checked, decoder
from edge_rag.runtime.families.config import NAMES, Config, Family
from edge_rag.runtime.graph import Builder, Graph, Moe, layer_group
from edge_rag.runtime.tensors import BYTES, StoredTensor

_BLOCK = 32  # weights that share a scale


def build(config: Config) -> Graph:
    config.settings.expect("swiglu_alpha", 1.702)
    config.settings.expect("swiglu_limit", 7)
    if config.is_gguf:  # older files do not say so
        config = config.having({"rope.scaling.yarn_truncate": False, **config.settings.values})
    attention, moe, windowed = Attention.read(config, neighbours=False), _moe(config), config.windowed_layers(period=2)
    attention = replace(attention, sinks=True, output_bias=attention.bias)
    window = config.count("sliding_window", "attention.sliding_window")

    def layer(g: Builder, index: int) -> None:
        g.add(replace(attention, window=window * windowed[index])(g, g.norm(g.x, "attn_norm")))
        add_experts(g, g.norm(g.x, "post_attention_norm"), moe)

    return decoder(config, layer)


def _moe(config: Config) -> Moe:
    moe = Moe(
        experts=config.count("num_local_experts", "expert_count"),
        used=config.count("num_experts_per_tok", "expert_used_count"),
        feed_forward=config.count("intermediate_size", "expert_feed_forward_length"),
        normalized=True,
        activation="clamped",
        biases=True,
    )
    return checked(config, moe)


def split(config: Config) -> None:
    """In safetensors the rows of the gate and up matrices alternate, and unquantized matrices are transposed."""
    tensors, moe, width = config.tensors, _moe(config), config.width
    experts, inner = moe.experts, moe.feed_forward
    for group in () if config.is_gguf else map(layer_group, range(config.layers)):
        if down := _stack(tensors, f"{group}.mlp.experts.down_proj", experts, width, inner):
            put(tensors, f"{group}.ffn_down_exps.weight", replace(down, shape=(experts, width, inner)))
        both = _stack(tensors, f"{group}.mlp.experts.gate_up_proj", experts, 2 * inner, width)
        biases = take(tensors, f"{group}.mlp.experts.gate_up_proj_bias", (experts, 2 * inner))
        for first, part in enumerate(("gate", "up")):
            if both:
                rows = views.part_of_each_head(both, experts * inner, first, 1)
                put(tensors, f"{group}.ffn_{part}_exps.weight", replace(rows, shape=(experts, inner, width)))
            if biases:
                put(tensors, f"{group}.ffn_{part}_exps.bias", views.alternate_columns(biases, first))


def _stack(tensors: Tensors, name: str, experts: int, rows: int, columns: int) -> StoredTensor | None:
    """Each expert's rows in turn."""
    if turned := take(tensors, name, (experts, columns, rows)):
        return views.each_head_transposed(turned, experts) if turned.is_float else turned
    codes = take(tensors, f"{name}_blocks", (experts, rows, columns // _BLOCK, _BLOCK // 2))
    scales = take(tensors, f"{name}_scales", (experts, rows, columns // _BLOCK))
    if not (codes and scales):
        return None
    if (codes.type, scales.type) != (BYTES, BYTES) or columns % _BLOCK:
        raise damaged(codes.path, f"the tensor {name}_blocks is not in MXFP4")
    return views.mxfp4(codes, scales)


_DEFAULTS: dict[str, object] = {"max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8}
_DEFAULTS |= {"sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": True, "rope_theta": 150000.0}
_DEFAULTS |= {"num_local_experts": 128, "num_experts_per_tok": 4}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
FAMILY = Family(
    "gpt-oss",
    architectures=("gpt-oss",),
    model_types={"gpt_oss": _DEFAULTS | {"rope_parameters": _YARN}},
    build=build,
    names={name: ours for name, ours in NAMES.items() if "experts" not in name}
    | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    },
    reads=("expert_count", "mxfp4"),
    split=split,
)
