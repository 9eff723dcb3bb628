"""The settings of experts and of latent attention, from config.json and from GGUF's metadata."""

from collections.abc import Callable, Container

from edge_rag.runtime.checkpoint.settings import Settings, damaged, unsupported
from edge_rag.runtime.config import Latent, Mixture

MOST_EXPERTS = 1 << 17  # in all layers together; DeepSeek-V3 has 14,848


def hugging_face_mixture(settings: Settings) -> Mixture | None:
    architecture, layers = settings.get("model_type", str), settings.count("num_hidden_layers")
    if architecture == "qwen3_moe":
        experts = settings.count("num_local_experts", settings.count("num_experts"))
        step, dense = settings.count("decoder_sparse_step", 1), settings.get("mlp_only_layers", list, [])
        mixture = Mixture(
            layers=_sparse_layers(settings, layers, experts, lambda at: (at + 1) % step == 0 and at not in dense),
            experts=experts,
            used=settings.count("num_experts_per_tok"),
            feed_forward=settings.count("moe_intermediate_size"),
            normalized=settings.get("norm_topk_prob", bool, False),
        )
        return _checked(settings, mixture)
    if not architecture.startswith("deepseek"):
        return None

    third = architecture == "deepseek_v3"
    settings.expect("moe_layer_freq", 1)
    settings.expect("scoring_func", "sigmoid" if third else "softmax")
    settings.expect("topk_method", *(["noaux_tc"] if third else ["greedy", "group_limited_greedy"]))
    if not third:  # transformers ignores this, and DeepSeek's own code does not
        settings.expect("norm_topk_prob", False)
    grouped = third or settings.values.get("topk_method") == "group_limited_greedy"
    experts, inner = settings.count("n_routed_experts"), settings.count("moe_intermediate_size")
    leading = _amount(settings, "first_k_dense_replace")
    mixture = Mixture(
        layers=_sparse_layers(settings, layers, experts, lambda at: at >= leading),
        experts=experts,
        used=settings.count("num_experts_per_tok"),
        feed_forward=inner,
        shared_feed_forward=inner * _amount(settings, "n_shared_experts"),
        sigmoid=third,
        biased=third,
        groups=settings.count("n_group") if grouped else 1,
        groups_used=settings.count("topk_group") if grouped else 1,
        normalized=settings.get("norm_topk_prob", bool, False),
        scale=settings.positive("routed_scaling_factor"),
    )
    return _checked(settings, mixture)


def gguf_mixture(settings: Settings, architecture: str, layers: int, tensors: Container[str]) -> Mixture | None:
    if architecture not in ("qwen3moe", "deepseek2"):
        settings.expect("expert_count", 0)
        return None
    if not _amount(settings, "expert_count"):
        return None
    experts, inner = settings.count("expert_count"), settings.count("expert_feed_forward_length")
    sparse = _sparse_layers(settings, layers, experts, lambda at: f"blk.{at}.ffn_gate_inp.weight" in tensors)
    biased = any(f"blk.{layer}.exp_probs_b.bias" in tensors for layer in sparse)
    # 1 is softmax and 2 is sigmoid. The converter is silent where config.json is, and then only V3 has the bias.
    settings.expect("expert_gating_func", 1, 2)
    groups = _amount(settings, "expert_group_count") or 1
    mixture = Mixture(
        layers=sparse,
        experts=experts,
        used=settings.count("expert_used_count"),
        feed_forward=inner,
        shared_feed_forward=inner * _amount(settings, "expert_shared_count"),
        sigmoid=settings.get("expert_gating_func", int, 2 if biased else 1) == 2,
        biased=biased,
        groups=groups,
        groups_used=_amount(settings, "expert_group_used_count") or groups,
        normalized=settings.get("expert_weights_norm", bool, architecture == "qwen3moe"),
        scale=settings.positive("expert_weights_scale") if settings.get("expert_weights_scale", float, 0.0) else 1.0,
    )
    return _checked(settings, mixture)


def hugging_face_latent(settings: Settings, sharpening: float) -> Latent:
    """`sharpening` is YaRN's factor on both queries and keys."""
    settings.expect("attention_bias", False)
    key_size = settings.count("qk_nope_head_dim")
    return Latent(
        rank=settings.count("kv_lora_rank"),
        query_rank=_amount(settings, "q_lora_rank"),
        key_size=key_size,
        value_size=settings.count("v_head_dim"),
        score_scale=sharpening**2 / (key_size + settings.count("qk_rope_head_dim")) ** 0.5,
    )


def gguf_latent(settings: Settings, sharpening: float) -> Latent:
    # Once attn_kv_b was split, the plain lengths came to describe the cache, and the heads' own moved to new keys.
    suffix = "_mla" if "attention.key_length_mla" in settings else ""
    whole_key = settings.count(f"attention.key_length{suffix}")
    if whole_key <= settings.count("rope.dimension_count"):
        raise settings.invalid(f"attention.key_length{suffix}")
    return Latent(
        rank=settings.count("attention.kv_lora_rank"),
        query_rank=_amount(settings, "attention.q_lora_rank"),
        key_size=whole_key - settings.count("rope.dimension_count"),
        value_size=settings.count(f"attention.value_length{suffix}"),
        score_scale=sharpening**2 / whole_key**0.5,
    )


def _amount(settings: Settings, key: str) -> int:
    """A count that may be zero or absent."""
    return settings.count(key) if settings.get(key, int, 0) else 0


def _sparse_layers(settings: Settings, layers: int, experts: int, is_sparse: Callable[[int], bool]) -> tuple[int, ...]:
    if layers * experts > MOST_EXPERTS:
        raise unsupported(settings.path, f"more than {MOST_EXPERTS:,} experts ({layers} layers of {experts})")
    return tuple(filter(is_sparse, range(layers)))


def _checked(settings: Settings, mixture: Mixture) -> Mixture | None:
    group_size, spare = divmod(mixture.experts, mixture.groups)
    if spare or mixture.groups_used > mixture.groups or mixture.used > mixture.groups_used * group_size:
        groups = f" in {mixture.groups_used} of {mixture.groups} groups" if mixture.groups > 1 else ""
        raise damaged(settings.path, f"a token cannot use {mixture.used} of {mixture.experts} experts{groups}")
    return mixture if mixture.layers else None
