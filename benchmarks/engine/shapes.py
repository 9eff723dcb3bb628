"""Some layers of published models that are not like Llama, with random weights in the types of their usual files.

The vocabulary is cut with the layers, to GPT-2's, so that the head keeps about its share of a token's time.
"""

from collections.abc import Callable
from pathlib import Path

from benchmarks.peers import llama_cpp_peer
from benchmarks.shared.random_gguf import Settings, Tensors, Type, write_random_gguf

Shapes = dict[str, tuple[tuple[int, ...], Type]]
Model = tuple[str, Settings, Tensors]

_VOCABULARY = 50257


def _common(width: int, layers: int, heads: int, kv_heads: int, head_size: int, base: float) -> Settings:
    return {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": base,
    }


def _typed(kind: Type, **shapes: tuple[int, ...]) -> Shapes:
    """Vectors are always F32."""
    return {f"{name}.weight": (shape, kind if shape[1:] else Type.F32) for name, shape in shapes.items()}


def _in_layers(layers: list[Shapes]) -> Shapes:
    return {f"blk.{index}.{name}": form for index, layer in enumerate(layers) for name, form in layer.items()}


def _gemma_4_e4b() -> Model:
    """12 layers of 42, of which 5 share KV where 18 do."""
    width, inner, extra, windowed, own = 2560, 10240, 256, [index not in (6, 11) for index in range(12)], 7
    settings = _common(width, 12, 8, 2, 512, 1e6) | {
        "feed_forward_length": inner,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": 12 - own,
        "embedding_length_per_layer_input": extra,
        "final_logit_softcapping": 30.0,
    }

    def layer(index: int, size: int) -> Shapes:
        shapes = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"), (width,))
        kept = _typed(Type.Q4_0, attn_k=(2 * size, width), attn_v=(2 * size, width), attn_k_norm=(size,))
        return (
            _typed(Type.Q4_0, **shapes, attn_q=(8 * size, width), attn_q_norm=(size,), attn_output=(width, 8 * size))
            | _typed(Type.Q4_0, ffn_gate=(inner, width), ffn_up=(inner, width), ffn_down=(width, inner))
            | _typed(Type.Q4_0, inp_gate=(extra, width), proj=(width, extra))
            | (kept if index < own else {})
        )

    tensors = _typed(Type.Q6_K, token_embd=(_VOCABULARY, width), per_layer_token_embd=(_VOCABULARY, 12 * extra))
    tensors |= _typed(Type.F16, per_layer_model_proj=(12 * extra, width), per_layer_proj_norm=(extra,))
    tensors |= _typed(Type.F32, output_norm=(width,), rope_freqs=(256,))
    return "gemma4", settings, tensors | _in_layers([layer(at, 256 if windowed[at] else 512) for at in range(12)])


def _qwen_3_5_4b() -> Model:
    """8 layers of 32."""
    width, inner = 2560, 9216
    settings = _common(width, 8, 16, 4, 256, 1e7) | {
        "feed_forward_length": inner,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    }
    both = _typed(Type.Q4_K, ffn_gate=(inner, width), ffn_up=(inner, width), ffn_down=(width, inner))
    both |= _typed(Type.F32, attn_norm=(width,), post_attention_norm=(width,))
    attention = _typed(Type.Q4_K, attn_q=(8192, width), attn_k=(1024, width), attn_output=(width, 4096))
    attention |= _typed(Type.Q6_K, attn_v=(1024, width), attn_q_norm=(256,), attn_k_norm=(256,))
    delta = _typed(Type.Q4_K, attn_qkv=(8192, width), attn_gate=(4096, width), ssm_out=(width, 4096))
    delta |= _typed(Type.Q8_0, ssm_alpha=(32, width), ssm_beta=(32, width)) | _typed(Type.F32, ssm_conv1d=(8192, 4))
    delta |= _typed(Type.F32, ssm_norm=(128,)) | dict.fromkeys(("ssm_a", "ssm_dt.bias"), ((32,), Type.F32))
    layers = _in_layers([both | (attention if index % 4 == 3 else delta) for index in range(8)])
    return "qwen35", settings, _typed(Type.Q6_K, token_embd=(_VOCABULARY, width), output_norm=(width,)) | layers


def _gpt_oss_20b() -> Model:
    """4 layers of 24."""
    width, experts = 2880, 32
    settings = _common(width, 4, 64, 8, 64, 150000.0) | {
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": 4,
        "attention.sliding_window": 128,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    layer = _typed(Type.Q8_0, attn_q=(4096, width), attn_k=(512, width), attn_v=(512, width), attn_output=(width, 4096))
    layer |= _typed(Type.MXFP4, **{f"ffn_{part}_exps": (experts, width, width) for part in ("gate", "up", "down")})
    layer |= _typed(Type.F32, ffn_gate_inp=(experts, width))
    layer |= {name.replace("weight", "bias"): (shape[:-1], Type.F32) for name, (shape, _) in layer.items()}
    layer |= _typed(Type.F32, attn_norm=(width,), post_attention_norm=(width,), attn_sinks=(64,))
    outer = _typed(Type.Q8_0, token_embd=(_VOCABULARY, width), output=(_VOCABULARY, width), output_norm=(width,))
    return "gpt-oss", settings, outer | _in_layers([layer] * 4)


SHAPES: dict[str, Callable[[], Model]] = {
    "gemma-4-e4b-shape": _gemma_4_e4b,
    "qwen3.5-4b-shape": _qwen_3_5_4b,
    "gpt-oss-20b-shape": _gpt_oss_20b,
}


def shape_file(name: str) -> Path:
    path = llama_cpp_peer.cache_folder() / f"{name}.gguf"
    if not path.exists():
        write_random_gguf(partial := path.with_suffix(".partial"), *SHAPES[name](), "gpt-2")
        partial.rename(path)
    return path
