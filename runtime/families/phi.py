"""Phi-3 and Phi-4: Llama with fused matrices, heads that are partly rotated, and LongRoPE.

LongRoPE has one set of frequencies for short texts and another for long ones. Cached keys cannot change from one to the
other, so the context that is asked for decides, as in llama.cpp.
"""

import math
from dataclasses import replace

from edge_rag.runtime.checkpoint.settings import unsupported
from edge_rag.runtime.checkpoint.splitting import cut_gate_and_up
from edge_rag.runtime.families.blocks import Attention, decoder, feed_forward
from edge_rag.runtime.families.config import NAMES, Config, Family
from edge_rag.runtime.families.rope import divided, rope_section, stored_divisors
from edge_rag.runtime.graph import Builder, Graph

_TRAINED = "original_max_position_embeddings"
_KINDS = ("short", "long")
_LONGROPE = ("rope_type", "type", "short_factor", "long_factor", "factor", "attention_factor")


def build(config: Config) -> Graph:
    settings, context = config.settings, config.count("max_position_embeddings", "context_length")
    if 0 < config.amount("sliding_window", "attention.sliding_window") < context:
        raise unsupported(settings.path, "a sliding window in every layer")
    scaling = rope_section(settings)
    if config.is_gguf:
        stretched = "rope_factors_long.weight" in config.tensors
    else:
        stretched = scaling.get("rope_type", str, scaling.get("type", str, "default")) in ("longrope", "su", "yarn")
    if not stretched:
        return _graph(config, Attention.read(config, neighbours=False, partial=1.0))

    plain = {key: value for key, value in scaling.values.items() if key not in _LONGROPE}
    unscaled = {**settings.values, "rope_scaling": None, "rope_parameters": plain, "rope.scaling.attn_factor": None}
    attention = Attention.read(config.having(unscaled), neighbours=False, partial=1.0)
    rope = attention.rope
    assert rope
    trained = config.count(_TRAINED, "rope.scaling.original_context_length", scaling.count(_TRAINED, 4096))
    if config.is_gguf:
        magnitude = settings.positive("rope.scaling.attn_factor", 1.0)
        divisors = [stored_divisors(config, f"rope_factors_{kind}.weight") for kind in _KINDS]
    else:
        factor = max(scaling.positive("factor", context / trained), 1)
        magnitude = scaling.positive("attention_factor", math.sqrt(1 + math.log(factor, max(trained, 2))))
        divisors = [scaling.get(f"{kind}_factor", list) for kind in _KINDS]
    ropes = (
        replace(
            rope,
            frequencies=divided(settings, rope.frequencies, each, "a list of LongRoPE's factors"),
            magnitude=magnitude,
        )
        for each in divisors
    )
    short, long = (_graph(config, replace(attention, rope=each)) for each in ropes)
    return replace(short, max_context=trained, longer=long) if trained < context else short


def _graph(config: Config, attention: Attention) -> Graph:
    def layer(g: Builder, index: int) -> None:
        g.add(attention(g, g.norm(g.x, "attn_norm")))
        g.add(feed_forward(g, g.norm(g.x, "ffn_norm"), config.feed_forward))

    return decoder(config, layer)


def split(config: Config) -> None:
    cut_gate_and_up(config.tensors, config.layers, config.feed_forward, config.width)
    for kind in _KINDS:
        config.tensors.pop(f"rope_factors_{kind}.weight", None)


FAMILY = Family(
    "Phi-3 or Phi-4",
    architectures=("phi3",),
    model_types={"phi3": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}},
    build=build,
    names=NAMES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    reads=("partial_rotary_factor",),
    split=split,
)
