"""A model in GGUF: one file, or the parts of a split one."""

import re
from pathlib import Path

import numpy as np

from edge_rag.runtime.checkpoint import mixtures, rope
from edge_rag.runtime.checkpoint.gguf_header import Header, TensorEntry, read_header
from edge_rag.runtime.checkpoint.layout import (
    OTHER_ARCHITECTURE,
    Checkpoint,
    check_extents,
    check_head_size,
    fingerprint,
    match_tensors,
)
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, unsupported
from edge_rag.runtime.checkpoint.splitting import drop_layers, split_tensors
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "deepseek2")  # GGUF calls Mistral "llama"

_TYPES = {kind.gguf_id: kind for kind in TENSOR_TYPES.values()}
# Only so that a refusal can name them.
_OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}

# Settings that would change the results, each with the values at which it does not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "pooling_type": (0,),
    "hidden_activation": ("silu",),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.type": ("none", "linear", "yarn"),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
_ROPE_KEYS = {
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear", "rope.scaling.factor", "rope.scaling.finetuned"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_truncate"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
_SHARPENING = "rope.scaling.yarn_log_multiplier"  # a tenth of DeepSeek's mscale_all_dim
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)


def open_gguf(path: Path) -> Checkpoint:
    name, headers = read_parts(path)
    settings = headers[0].settings
    architecture = settings.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise unsupported(path, f"the architecture {quoted(architecture)}", OTHER_ARCHITECTURE)
    settings.expect("general.type", "model")
    for key, values in _NEUTRAL.items():
        settings.expect(f"{architecture}.{key}", *values)

    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        part = {entry.name: _stored(header.settings.path, entry) for entry in header.tensors}
        check_extents(header.settings.path, part.values())
        tensors |= part
    listed = sum(len(header.tensors) for header in headers)
    if len(tensors) != listed or settings.get("split.tensors.count", int, listed) != listed:
        raise damaged(path, "a tensor is missing or occurs twice")

    config = _config(settings, architecture, tensors)
    tensors.pop("rope_freqs.weight", None)
    drop_layers(tensors, config.layers, settings.count(f"{architecture}.block_count") - config.layers)
    split_tensors(config, tensors)
    files = tuple(header.settings.path for header in headers)
    identity = fingerprint(files, (header.data for header in headers))
    return Checkpoint(name, "gguf", files, config, match_tensors(path, config, tensors), identity, settings)


def read_parts(path: Path) -> tuple[str, list[Header]]:
    given = read_header(path)
    count = given.settings.get("split.count", int, 1)
    if count <= 1:
        return path.stem, [given]
    match = _PART.fullmatch(path.name)
    if not match:
        raise ModelFault(
            f"{path} is one of {count} parts. Keep them in one folder, named as NAME-00001-of-{count:05}.gguf is."
        )
    headers = []
    for index in range(count):
        part = path.with_name(f"{match[1]}-{index + 1:05}-of-{count:05}{match[2]}")
        header = given if part == path else read_header(part)
        if (header.settings.get("split.no", int), header.settings.get("split.count", int)) != (index, count):
            raise damaged(part, f"it is not part {index + 1} of {count}")
        headers.append(header)
    return match[1], headers


def _stored(path: Path, entry: TensorEntry) -> StoredTensor:
    if entry.type_id not in _TYPES:
        name = _OTHER_TYPES.get(entry.type_id, f"number {entry.type_id}")
        raise unsupported(path, f"the tensor type {name}", "Choose a Q4_K_M, Q5_K_M or Q8_0 file of this model.")
    kind = _TYPES[entry.type_id]
    if 0 in entry.shape or entry.shape[-1] % kind.block_values:
        raise damaged(path, f"the {kind.name} tensor {quoted(entry.name)} cannot have the shape {entry.shape}")
    return StoredTensor(path, entry.offset, kind, entry.shape)


def _config(metadata: Settings, architecture: str, tensors: dict[str, StoredTensor]) -> ModelConfig:
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    settings = Settings(metadata.path, own)
    for key in "feed_forward_length", "attention.head_count", "attention.head_count_kv":
        if isinstance(own.get(key), np.ndarray):
            raise unsupported(settings.path, f"a different {key} for each layer")
    if "token_embd.weight" not in tensors:
        raise damaged(settings.path, "the tensor token_embd.weight is missing")

    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    is_latent = architecture == "deepseek2"
    if is_latent:
        head_size = check_head_size(settings.path, settings.count("rope.dimension_count"))
    else:
        head_size = check_head_size(settings.path, settings.get("attention.key_length", int, width // heads))
        settings.expect("attention.value_length", head_size)
        settings.expect("rope.dimension_count", head_size)
        settings.expect(_SHARPENING)
    frequencies, magnitude, sharpening = _rope(settings, head_size, tensors.get("rope_freqs.weight"))
    layers = settings.count("block_count") - settings.get("nextn_predict_layers", int, 0)
    if not 0 < layers <= settings.count("block_count"):
        raise settings.invalid("nextn_predict_layers")
    context = settings.count("context_length")
    if settings.get("attention.sliding_window", int, 0):
        context = min(context, settings.count("attention.sliding_window"))
    return ModelConfig(
        architecture=architecture,
        vocabulary=tensors["token_embd.weight"].shape[0],
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=1 if is_latent else settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        feed_forward=settings.count("feed_forward_length"),
        max_context=context,
        norm_epsilon=settings.positive("attention.layer_norm_rms_epsilon"),
        rope_frequencies=tuple(frequencies),
        rope_magnitude=magnitude,
        rope_pairs_neighbours=architecture in ("llama", "deepseek2"),
        attention_bias="blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        qk_norm=architecture.startswith("qwen3"),
        tied_head="output.weight" not in tensors,
        mixture=mixtures.gguf_mixture(settings, architecture, layers, tensors),
        latent=mixtures.gguf_latent(settings, sharpening) if is_latent else None,
    )


def _rope(settings: Settings, head_size: int, divisors: StoredTensor | None) -> tuple[list[float], float, float]:
    """The frequencies, the factor on rotated values, and the factor on whole queries and keys."""
    for key in settings.values:
        if key.startswith("rope.") and key not in (*_ROPE_KEYS, *_NEUTRAL, _SHARPENING):
            settings.expect(key)
    base = settings.positive("rope.freq_base", 10000.0)
    if base <= 1:
        raise settings.invalid("rope.freq_base")
    scaling = settings.get("rope.scaling.type", str, "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    # A factor of zero stands for none.
    factor = settings.positive(factor_key) if scaling != "none" and settings.get(factor_key, float, 0.0) else 1.0

    if scaling == "yarn":
        frequencies = rope.yarn_frequencies(
            base,
            head_size,
            factor,
            settings.count("rope.scaling.original_context_length", settings.count("context_length")),
            few_turns=settings.positive("rope.scaling.yarn_beta_slow", 1.0),
            many_turns=settings.positive("rope.scaling.yarn_beta_fast", 32.0),
            whole=settings.get("rope.scaling.yarn_truncate", bool, True),
        )
        strength = 10 * settings.positive(_SHARPENING) if settings.get(_SHARPENING, float, 0.0) else 0.0
        sharpening = rope.yarn_magnitude(factor, strength)
        # GGUF drops DeepSeek's mscale. In its models that equals mscale_all_dim, and the two cancel here.
        magnitude = settings.positive("rope.scaling.yarn_attn_factor", 1.0 if strength else rope.yarn_magnitude(factor))
    else:
        frequencies = [frequency / factor for frequency in rope.base_frequencies(base, head_size)]
        magnitude = sharpening = 1.0

    if divisors:  # Llama 3's scaling
        if (divisors.type.name, divisors.shape) != ("F32", (head_size // 2,)):
            raise damaged(settings.path, "rope_freqs.weight is not one float for each pair of a head")
        values = divisors.read_rows(0, 1)[0].view("<f4").tolist()
        if not all(1e-30 < value < 1e38 for value in values):
            raise damaged(settings.path, "rope_freqs.weight holds impossible values")
        frequencies = [frequency / value for frequency, value in zip(frequencies, values, strict=True)]
    return frequencies, magnitude, sharpening
