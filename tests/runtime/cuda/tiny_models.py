"""Random models that need no package beyond the runtime's own, and plans that place them as a test wishes."""

from dataclasses import replace

import numpy as np

from edge_rag.runtime.backends import cuda
from edge_rag.runtime.backends.cuda.plan import Tier
from edge_rag.runtime.config import Latent, Mixture, ModelConfig
from edge_rag.runtime.self_check import random_model
from tests.support.numpy_backend import reference_engine

CONTEXT = 128
LLAMA = ModelConfig(
    architecture="llama",
    vocabulary=96,
    width=64,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=16,
    feed_forward=96,
    max_context=4096,
    norm_epsilon=1e-5,
    rope_frequencies=tuple(100 ** (-pair / 8) for pair in range(8)),
    rope_magnitude=1.0,
    rope_pairs_neighbours=True,
    attention_bias=False,
    qk_norm=False,
    tied_head=True,
)
QWEN = replace(LLAMA, rope_pairs_neighbours=False, attention_bias=True, qk_norm=True, tied_head=False)
QWEN_MIXTURE = replace(QWEN, attention_bias=False, mixture=Mixture((0, 1), 6, 2, 32, normalized=True))
DEEPSEEK = replace(
    LLAMA,
    kv_heads=1,
    mixture=Mixture((1,), 8, 2, 32, 32, sigmoid=True, biased=True, groups=4, groups_used=2, scale=2.0),
    latent=Latent(rank=32, query_rank=32, key_size=16, value_size=16, score_scale=32**-0.5),
)
TOKENS = np.random.default_rng(0).integers(96, size=CONTEXT).tolist()
_TIERS = {"c": Tier.CARD, "r": Tier.RAM, "d": Tier.DISK}


def make(folder, config, **changes):
    return random_model(folder / "model", replace(config, **changes))


def expected_logits(checkpoint, tokens):
    return reference_engine(checkpoint, len(tokens)).extend(tokens, len(tokens))


def planner(checkpoint, quantize="none", kv_type="f16", gpu_memory=None):
    options = {"quantize": quantize, "kv_type": kv_type, "threads": 1, "head_bytes": None}
    return cuda.planner(checkpoint, gpu_memory=gpu_memory, **options)


def placed(checkpoint, layers, experts="", slots=2, **changes):
    """A letter for each layer, and for each one's experts: on the card, in RAM or on the disk."""
    layers, experts = (tuple(_TIERS[letter] for letter in letters) for letters in (layers, experts))
    plan = planner(checkpoint).within(1 << 40, CONTEXT)
    return replace(plan, layers=layers, experts=experts, card_slots=slots, host_slots=slots, cpu_chosen=True, **changes)


def load(checkpoint, plan=None, **options):
    options = {"context": CONTEXT, "threads": 1, "quantize": "none"} | options
    return cuda.load_engine(checkpoint, checkpoint.files[0].parent, plan=plan, **options)


def run(engine, *counts):
    """The logits of TOKENS, in passes of these lengths."""
    return np.vstack([engine.extend(TOKENS[len(engine.tokens) :][:count], count) for count in counts])


def error(found, expected):
    """The worst token's, as a share of its logits' size."""
    return np.nan_to_num(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1), nan=np.inf).max()
