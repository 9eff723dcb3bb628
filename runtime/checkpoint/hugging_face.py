"""A model as a Hugging Face folder: config.json, and one safetensors file or several shards."""

import re
from pathlib import Path

from edge_rag.runtime.checkpoint import fp8, mixtures, rope
from edge_rag.runtime.checkpoint.layout import (
    OTHER_ARCHITECTURE,
    Checkpoint,
    check_head_size,
    fingerprint,
    match_tensors,
)
from edge_rag.runtime.checkpoint.safetensors_header import read_header
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, read_whole, unsupported
from edge_rag.runtime.checkpoint.splitting import drop_layers, split_tensors
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.tensors import StoredTensor

_DEEPSEEK = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# For each model_type: its class, and what transformers assumes where config.json is silent.
_ARCHITECTURES: dict[str, tuple[str, dict[str, float]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "deepseek_v2": (
        "DeepseekV2ForCausalLM",
        {**_DEEPSEEK, "max_position_embeddings": 2048, "n_routed_experts": 64, "n_shared_experts": 2}
        | {"routed_scaling_factor": 1},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {**_DEEPSEEK, "max_position_embeddings": 4096, "n_routed_experts": 256, "n_shared_experts": 1}
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3, "n_group": 8}
        | {"topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
    ),
}

# Settings that would change the results, each with the values at which it does not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "dual_chunk_attention_config": (),
    "per_layer_config": (),
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
}
_COMMON_ROPE_KEYS = ("type", "rope_type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor")

_OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}
# These are no module's weight or bias.
_WHOLE_NAMES = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_IN_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj")


def open_folder(folder: Path) -> Checkpoint:
    config_path = folder / "config.json"
    if not config_path.exists():
        remedy = "Name one of its .gguf files." if any(folder.glob("*.gguf")) else "Give a model's folder or GGUF file."
        raise ModelFault(f"{folder} has no config.json. {remedy}")
    headers = [read_whole(config_path)]
    settings = Settings.parse(config_path, headers[0])
    architecture = _architecture(settings)

    files = _weight_files(folder)
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        shard, header = read_header(file)
        headers.append(header)
        for name, tensor in shard.items():
            # Old checkpoints carry a copy of what the configuration says.
            if not name.endswith("rotary_emb.inv_freq") and tensors.setdefault(_gguf_name(name), tensor) is not tensor:
                raise damaged(file, f"the tensor {quoted(name)} occurs twice")

    filled = Settings(config_path, {**_ARCHITECTURES[architecture][1], **settings.values})
    drop_layers(tensors, filled.count("num_hidden_layers"), filled.get("num_nextn_predict_layers", int, 0))
    fp8.apply_scales(tensors, fp8.block_shape(settings))
    tied = settings.get("tie_word_embeddings", bool, False)
    if tied and "token_embd.weight" not in tensors and "output.weight" in tensors:
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    if tied and "output.weight" in tensors and _looks_same(tensors["output.weight"], tensors["token_embd.weight"]):
        del tensors["output.weight"]
    config = _config(filled, tied and "output.weight" not in tensors)
    split_tensors(config, tensors)
    tensors = match_tensors(folder, config, tensors)
    return Checkpoint(_name(folder), "safetensors", files, config, tensors, fingerprint(files, headers), settings)


def _name(folder: Path) -> str:
    folder = folder.resolve()
    if folder.parent.name == "snapshots":  # in the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def _architecture(settings: Settings) -> str:
    architecture = settings.get("model_type", str)
    if architecture not in _ARCHITECTURES:
        raise unsupported(settings.path, f"the architecture {quoted(architecture)}", OTHER_ARCHITECTURE)
    for name in settings.get("architectures", list, []):
        if str(name).lower() != _ARCHITECTURES[architecture][0].lower():
            raise unsupported(settings.path, f"the architecture {quoted(name)}", OTHER_ARCHITECTURE)
    for key in "quantization_config", "quantization", "compression_config":
        if key in settings and not (key == "quantization_config" and fp8.block_shape(settings)):
            feature = f"weights that are already quantized ({key}: {quoted(settings.values[key])})"
            raise unsupported(settings.path, feature, "Use the unquantized model, or a GGUF file.")
    for key, values in _NEUTRAL.items():
        settings.expect(key, *values)
    return architecture


def _weight_files(folder: Path) -> tuple[Path, ...]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return (single,)
    if not index.exists():
        raise ModelFault(
            f"{folder} has no {single.name} and no {index.name}. Download the model as safetensors or GGUF; "
            "pickled weights are not loaded."
        )
    shards = Settings.read(index).section("weight_map")
    names = sorted({shards.get(tensor, str) for tensor in shards.values})
    for name in names:
        if not re.fullmatch(r"[\w .+-]{1,200}", name):
            raise damaged(index, f"{quoted(name)} is not the name of a file beside it")
    return tuple(folder / name for name in names)


def _gguf_name(name: str) -> str:
    module, _, part = name.rpartition(".")
    if module in _OUTER_NAMES:
        return f"{_OUTER_NAMES[module]}.{part}"
    if not (match := _IN_LAYER.fullmatch(name)):
        return name
    inner, module = match[2], match[2].rpartition(".")[0]
    if module in _LAYER_NAMES:
        inner = f"{_LAYER_NAMES[module]}.{part}"
    elif expert := _IN_EXPERT.fullmatch(module):
        inner = f"exp.{expert[1]}.ffn_{expert[2]}.{part}"
    return f"blk.{match[1]}.{_WHOLE_NAMES.get(match[2], inner)}"


def _looks_same(head: StoredTensor, embedding: StoredTensor) -> bool:
    """Some tied models store the table twice. A head that was trained apart differs in every row, and is kept."""
    if (head.type, head.shape) != (embedding.type, embedding.shape):
        return False
    rows = range(0, head.rows, head.rows // 16 + 1)
    return all(head.read_rows(row, row + 1).tobytes() == embedding.read_rows(row, row + 1).tobytes() for row in rows)


def _config(settings: Settings, tied_head: bool) -> ModelConfig:
    architecture = settings.get("model_type", str)
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    is_latent = architecture.startswith("deepseek")
    head_size = settings.get("qk_rope_head_dim" if is_latent else "head_dim", int, width // heads)
    frequencies, magnitude, sharpening = _rope(settings, check_head_size(settings.path, head_size), is_latent)
    context = settings.count("max_position_embeddings")
    if _has_sliding_window(settings):
        context = min(context, settings.count("sliding_window"))
    return ModelConfig(
        architecture=architecture,
        vocabulary=settings.count("vocab_size"),
        width=width,
        layers=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=1 if is_latent else settings.count("num_key_value_heads", heads),
        head_size=head_size,
        feed_forward=settings.count("intermediate_size"),
        max_context=context,
        norm_epsilon=settings.positive("rms_norm_eps", 1e-6),
        rope_frequencies=tuple(frequencies),
        rope_magnitude=magnitude,
        rope_pairs_neighbours=architecture == "deepseek_v2"
        or (is_latent and settings.get("rope_interleave", bool, True)),
        attention_bias=architecture == "qwen2" or settings.get("attention_bias", bool, False),
        qk_norm=architecture.startswith("qwen3"),
        tied_head=tied_head,
        mixture=mixtures.hugging_face_mixture(settings),
        latent=mixtures.hugging_face_latent(settings, sharpening) if is_latent else None,
    )


def _has_sliding_window(settings: Settings) -> bool:
    kinds = settings.get("layer_types", list, [])
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise unsupported(settings.path, f"layers of the type {quoted(kind)}")
    if "sliding_window" not in settings:
        return False
    if settings.values["model_type"] == "mistral":
        return True
    if not settings.get("use_sliding_window", bool, False):
        return False
    if settings.values["model_type"] == "qwen3_moe":
        return True
    if kinds:
        return "sliding_attention" in kinds
    return settings.get("max_window_layers", int, 28) < settings.count("num_hidden_layers")


def _rope(settings: Settings, head_size: int, is_latent: bool) -> tuple[list[float], float, float]:
    """The frequencies, the factor on rotated values, and the factor on whole queries and keys."""
    scaling = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    kind = scaling.get("rope_type", str, scaling.get("type", str, "default"))
    if kind not in _ROPE_KEYS:
        raise unsupported(settings.path, f"the rope scaling {quoted(kind)}")
    scaling.expect("partial_rotary_factor", 1)
    strength_keys = ("mscale", "mscale_all_dim") if is_latent and kind == "yarn" else ()
    for key in scaling.values:
        if key not in _COMMON_ROPE_KEYS + _ROPE_KEYS[kind] + strength_keys:
            scaling.expect(key)
    base = scaling.positive("rope_theta", settings.positive("rope_theta", 10000.0))
    if base <= 1:
        raise damaged(settings.path, f"'rope_theta' cannot be {base}")
    frequencies = rope.base_frequencies(base, head_size)
    if kind == "default":
        return frequencies, 1.0, 1.0

    factor = scaling.positive("factor")
    if kind == "linear":
        return [frequency / factor for frequency in frequencies], 1.0, 1.0
    trained_key = "original_max_position_embeddings"
    trained = settings.count(trained_key, scaling.count(trained_key, settings.count("max_position_embeddings")))
    if kind == "llama3":
        few_turns, many_turns = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if many_turns <= few_turns:
            raise scaling.invalid("high_freq_factor")
        return rope.llama3_frequencies(frequencies, factor, trained, few_turns, many_turns), 1.0, 1.0
    few_turns, many_turns = scaling.positive("beta_slow", 1.0), scaling.positive("beta_fast", 32.0)
    whole = scaling.get("truncate", bool, True)
    frequencies = rope.yarn_frequencies(base, head_size, factor, trained, few_turns, many_turns, whole)
    rotated, overall = (
        scaling.positive(key) if scaling.values.get(key) else 0.0 for key in ("mscale", "mscale_all_dim")
    )
    sharpening = rope.yarn_magnitude(factor, overall)
    magnitude = (
        rope.yarn_magnitude(factor, rotated) / sharpening if rotated and overall else rope.yarn_magnitude(factor)
    )
    return frequencies, scaling.positive("attention_factor", magnitude), sharpening
