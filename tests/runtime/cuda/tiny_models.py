"""Random models that need no package beyond the runtime's own, and plans that place them as a test wishes."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from edge_rag.runtime.backends import cuda
from edge_rag.runtime.plan import Tier
from edge_rag.runtime.self_check import random_model
from tests.support.numpy_backend import reference_engine

CONTEXT = 128
LLAMA = {"model_type": "llama", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 4096}
LLAMA |= {"rope_theta": 100, "tie_word_embeddings": True}
QWEN = LLAMA | {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": False}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MIXTURE = QWEN | _EXPERTS | {"model_type": "qwen3_moe", "attention_bias": False, "num_experts": 6}
QWEN_MIXTURE |= {"norm_topk_prob": True}
DEEPSEEK = LLAMA | _EXPERTS | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_routed_experts": 8}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "routed_scaling_factor": 2.0}
DEEPSEEK |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
SMOLLM3 = LLAMA | {"model_type": "smollm3", "no_rope_layer_interval": 2}
GEMMA = LLAMA | {"model_type": "gemma4_text", "global_head_dim": 32, "sliding_window": 12}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
GEMMA_MIXTURE = GEMMA | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
TOKENS = np.random.default_rng(0).integers(96, size=CONTEXT).tolist()


def make(folder, settings, layers=2, **changes):
    return random_model(folder / "model", settings | {"num_hidden_layers": layers} | changes)


def expected_logits(checkpoint, tokens):
    return reference_engine(checkpoint, len(tokens)).extend(tokens, len(tokens))


def planner(checkpoint, quantize="none", kv_type="f16", gpu_memory=None):
    options = {"quantize": quantize, "kv_type": kv_type, "threads": 1, "head_bytes": None}
    return cuda.planner(checkpoint, gpu_memory=gpu_memory, **options)


def placed(checkpoint, layers, experts="", slots=2, **changes):
    """A letter for each layer, and for each one's experts: on the card, in RAM or on the disk."""
    plan, sparse = planner(checkpoint).resident(CONTEXT), checkpoint.graph.moe_layers

    def tier(letter, slots=slots):
        own = tuple(index for index, each in zip(sparse, experts, strict=True) if each == letter)
        return Tier(tuple(index for index, each in enumerate(layers) if each == letter), 0, own, len(own), slots)

    return replace(plan, gpu=tier("c"), memory=tier("r"), disk=tier("d", 0), **changes)


def load(checkpoint, plan=None, cpu_tokens=0, **options):
    """Passes of up to `cpu_tokens` leave the overflow to the CPU."""
    from edge_rag.runtime.backends.cuda import loading

    options = {"context": CONTEXT, "threads": 1, "quantize": "none"} | options
    with patch.multiple(loading, measured_speeds=lambda _: None, most_tokens_for_cpu=lambda *_: (cpu_tokens,) * 2):
        return cuda.load_engine(checkpoint, checkpoint.files[0].parent, plan=plan, **options)


def run(engine, *counts):
    """The logits of TOKENS, in passes of these lengths."""
    return np.vstack([engine.extend(TOKENS[len(engine.tokens) :][:count], count) for count in counts])


def error(found, expected):
    """The worst token's, as a share of its logits' size."""
    return np.nan_to_num(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1), nan=np.inf).max()
