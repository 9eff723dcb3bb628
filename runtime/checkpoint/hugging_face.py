"""A model as a Hugging Face folder: config.json, and one safetensors file or several shards."""

import re
from pathlib import Path

from edge_rag.runtime.checkpoint import rope
from edge_rag.runtime.checkpoint.layout import Checkpoint, check_head_size, fingerprint, match_tensors
from edge_rag.runtime.checkpoint.safetensors_header import read_header
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, read_whole, unsupported
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.tensors import StoredTensor

# For each model_type: its class, and what transformers assumes where config.json is silent.
_ARCHITECTURES: dict[str, tuple[str, dict[str, int]]] = {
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
}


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

    tied = settings.get("tie_word_embeddings", bool, False)
    if tied and "token_embd.weight" not in tensors and "output.weight" in tensors:
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    if tied and "output.weight" in tensors and _looks_same(tensors["output.weight"], tensors["token_embd.weight"]):
        del tensors["output.weight"]
    defaults = _ARCHITECTURES[architecture][1]
    config = _config(Settings(config_path, {**defaults, **settings.values}), tied and "output.weight" not in tensors)
    tensors = match_tensors(folder, config, tensors)
    return Checkpoint(_name(folder), "safetensors", files, config, tensors, fingerprint(files, headers), settings)


def _name(folder: Path) -> str:
    folder = folder.resolve()
    if folder.parent.name == "snapshots":  # in the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def _architecture(settings: Settings) -> str:
    remedy = "Choose a Llama, Mistral, Qwen2 or Qwen3."
    architecture = settings.get("model_type", str)
    if architecture not in _ARCHITECTURES:
        raise unsupported(settings.path, f"the architecture {quoted(architecture)}", remedy)
    for name in settings.get("architectures", list, []):
        if str(name).lower() != _ARCHITECTURES[architecture][0].lower():
            raise unsupported(settings.path, f"the architecture {quoted(name)}", remedy)
    for key in "quantization_config", "quantization", "compression_config":
        if key in settings:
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
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module)
    if match and match[2] in _LAYER_NAMES:
        return f"blk.{match[1]}.{_LAYER_NAMES[match[2]]}.{part}"
    return name


def _looks_same(head: StoredTensor, embedding: StoredTensor) -> bool:
    """Some tied models store the table twice. A head that was trained apart differs in every row, and is kept."""
    if (head.type, head.shape) != (embedding.type, embedding.shape):
        return False
    rows = range(0, head.rows, head.rows // 16 + 1)
    return all(head.read_rows(row, row + 1).tobytes() == embedding.read_rows(row, row + 1).tobytes() for row in rows)


def _config(settings: Settings, tied_head: bool) -> ModelConfig:
    architecture = settings.get("model_type", str)
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size = check_head_size(settings.path, settings.get("head_dim", int, width // heads))
    frequencies, magnitude = _rope(settings, head_size)
    context = settings.count("max_position_embeddings")
    if _has_sliding_window(settings):
        context = min(context, settings.count("sliding_window"))
    return ModelConfig(
        architecture=architecture,
        vocabulary=settings.count("vocab_size"),
        width=width,
        layers=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        feed_forward=settings.count("intermediate_size"),
        max_context=context,
        norm_epsilon=settings.positive("rms_norm_eps", 1e-6),
        rope_frequencies=tuple(frequencies),
        rope_magnitude=magnitude,
        rope_pairs_neighbours=False,
        attention_bias=architecture == "qwen2" or settings.get("attention_bias", bool, False),
        qk_norm=architecture == "qwen3",
        tied_head=tied_head,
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
    if kinds:
        return "sliding_attention" in kinds
    return settings.get("max_window_layers", int, 28) < settings.count("num_hidden_layers")


def _rope(settings: Settings, head_size: int) -> tuple[list[float], float]:
    scaling = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    kind = scaling.get("rope_type", str, scaling.get("type", str, "default"))
    if kind not in _ROPE_KEYS:
        raise unsupported(settings.path, f"the rope scaling {quoted(kind)}")
    scaling.expect("partial_rotary_factor", 1)
    for key in scaling.values:
        if key not in _COMMON_ROPE_KEYS + _ROPE_KEYS[kind]:
            scaling.expect(key)
    base = scaling.positive("rope_theta", settings.positive("rope_theta", 10000.0))
    if base <= 1:
        raise damaged(settings.path, f"'rope_theta' cannot be {base}")
    frequencies = rope.base_frequencies(base, head_size)
    if kind == "default":
        return frequencies, 1.0

    factor = scaling.positive("factor")
    if kind == "linear":
        return [frequency / factor for frequency in frequencies], 1.0
    trained_key = "original_max_position_embeddings"
    trained = settings.count(trained_key, scaling.count(trained_key, settings.count("max_position_embeddings")))
    if kind == "llama3":
        few_turns, many_turns = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if many_turns <= few_turns:
            raise scaling.invalid("high_freq_factor")
        return rope.llama3_frequencies(frequencies, factor, trained, few_turns, many_turns), 1.0
    few_turns, many_turns = scaling.positive("beta_slow", 1.0), scaling.positive("beta_fast", 32.0)
    whole = scaling.get("truncate", bool, True)
    frequencies = rope.yarn_frequencies(base, head_size, factor, trained, few_turns, many_turns, whole)
    return frequencies, scaling.positive("attention_factor", rope.yarn_magnitude(factor))
