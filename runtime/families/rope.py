"""Rotary position embeddings (RoPE): their settings in either format, and the ways in which models stretch them."""

import math
from collections.abc import Sequence

from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, unsupported
from edge_rag.runtime.families.config import Config
from edge_rag.runtime.graph import Rope

LARGEST_HEAD = 1024
DIVISORS = "rope_freqs.weight"  # how GGUF stores Llama 3's scaling

Scaled = tuple[list[float], float, float]  # frequencies, the factor on rotated values, and that on whole heads

_JSON_KEYS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
}
_COMMON_KEYS = ("type", "rope_type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor")
_GGUF_KEYS = {
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear", "rope.scaling.factor", "rope.scaling.finetuned"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_truncate"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
_SHARPENING = "rope.scaling.yarn_log_multiplier"  # a tenth of DeepSeek's mscale_all_dim
_GGUF_NEUTRAL: dict[str, tuple[object, ...]] = {
    "rope.scaling.type": ("none", "linear", "yarn"),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}


def read_rope(
    config: Config, head_size: int, neighbours: bool, sharpens: bool = False, own: tuple[str, ...] = ()
) -> tuple[Rope, float]:
    """With it, the factor that DeepSeek's YaRN puts on whole queries and keys. That is refused unless `sharpens`.

    The settings in `own` are the caller's to read.
    """
    values = {**config.settings.values, "rope_scaling": None, **dict.fromkeys(own)}
    if not config.is_gguf:
        values["rope_parameters"] = {**rope_section(config.settings).values, **dict.fromkeys(own)}
        values["max_position_embeddings"] = config.settings.values.get("max_position_embeddings")
    settings = config.having(values).settings
    if head_size % 2 or not 0 < head_size <= LARGEST_HEAD:
        raise unsupported(settings.path, f"attention heads of size {head_size}")
    if not sharpens:
        settings.expect(_SHARPENING)
    if config.is_gguf:
        frequencies, magnitude, sharpening = _from_gguf(settings, head_size)
        if DIVISORS in config.tensors:
            frequencies = list(divided(settings, frequencies, stored_divisors(config, DIVISORS), DIVISORS))
    else:
        frequencies, magnitude, sharpening = _from_json(settings, head_size, sharpens)
    return Rope(tuple(frequencies), magnitude, neighbours), sharpening


def rope_section(settings: Settings) -> Settings:
    """Of config.json. For GGUF it is empty."""
    return settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")


def stored_divisors(config: Config, name: str) -> list[float]:
    tensor = config.tensors.get(name)
    if not tensor or tensor.type.name != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > LARGEST_HEAD:
        raise damaged(config.settings.path, f"{name} is not one float for each pair of a head")
    values: list[float] = tensor.floats()[0].tolist()
    return values


def divided(
    settings: Settings, frequencies: Sequence[float], divisors: Sequence[float], name: str
) -> tuple[float, ...]:
    if len(divisors) != len(frequencies):
        raise damaged(settings.path, f"{name} is not one float for each pair of a head")
    if not all(isinstance(value, int | float) and 1e-30 < value < 1e38 for value in divisors):
        raise damaged(settings.path, f"{name} holds impossible values")
    return tuple(frequency / value for frequency, value in zip(frequencies, divisors, strict=True))


def _from_json(settings: Settings, head_size: int, sharpens: bool) -> Scaled:
    scaling = rope_section(settings)
    kind = scaling.get("rope_type", str, scaling.get("type", str, "default"))
    if kind not in _JSON_KEYS:
        raise unsupported(settings.path, f"the rope scaling {quoted(kind)}")
    if kind != "proportional":
        scaling.expect("partial_rotary_factor", 1)
    strength_keys = ("mscale", "mscale_all_dim") if sharpens and kind == "yarn" else ()
    for key in scaling.values:
        if key not in _COMMON_KEYS + _JSON_KEYS[kind] + strength_keys:
            scaling.expect(key)
    base = scaling.positive("rope_theta", settings.positive("rope_theta", 10000.0))
    if base <= 1:
        raise damaged(settings.path, f"'rope_theta' cannot be {base}")
    frequencies = base_frequencies(base, head_size)
    if kind == "default":
        return frequencies, 1.0, 1.0
    if kind == "proportional":  # the slowest pairs stand still
        turning, factor = (
            scaling.positive("partial_rotary_factor", 1.0) * head_size // 2,
            scaling.positive("factor", 1.0),
        )
        return [frequency / factor * (pair < turning) for pair, frequency in enumerate(frequencies)], 1.0, 1.0

    factor = scaling.positive("factor")
    if kind == "linear":
        return [frequency / factor for frequency in frequencies], 1.0, 1.0
    trained_key = "original_max_position_embeddings"
    trained = settings.count(trained_key, scaling.count(trained_key, settings.count("max_position_embeddings")))
    if kind == "llama3":
        few_turns, many_turns = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if many_turns <= few_turns:
            raise scaling.invalid("high_freq_factor")
        return llama3_frequencies(frequencies, factor, trained, few_turns, many_turns), 1.0, 1.0
    few_turns, many_turns = scaling.positive("beta_slow", 1.0), scaling.positive("beta_fast", 32.0)
    whole = scaling.get("truncate", bool, True)
    frequencies = yarn_frequencies(base, head_size, factor, trained, few_turns, many_turns, whole)
    rotated, overall = (
        scaling.positive(key) if scaling.values.get(key) else 0.0 for key in ("mscale", "mscale_all_dim")
    )
    sharpening = yarn_magnitude(factor, overall)
    magnitude = yarn_magnitude(factor, rotated) / sharpening if rotated and overall else yarn_magnitude(factor)
    return frequencies, scaling.positive("attention_factor", magnitude), sharpening


def _from_gguf(settings: Settings, head_size: int) -> Scaled:
    for key in settings.values:
        if key.startswith("rope.") and key not in (*_GGUF_KEYS, _SHARPENING):
            settings.expect(key, *_GGUF_NEUTRAL.get(key, ()))
    base = settings.positive("rope.freq_base", 10000.0)
    if base <= 1:
        raise settings.invalid("rope.freq_base")
    scaling = settings.get("rope.scaling.type", str, "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    # A factor of zero stands for none.
    factor = settings.positive(factor_key) if scaling != "none" and settings.get(factor_key, float, 0.0) else 1.0

    if scaling == "yarn":
        frequencies = yarn_frequencies(
            base,
            head_size,
            factor,
            settings.count("rope.scaling.original_context_length", settings.count("context_length")),
            few_turns=settings.positive("rope.scaling.yarn_beta_slow", 1.0),
            many_turns=settings.positive("rope.scaling.yarn_beta_fast", 32.0),
            whole=settings.get("rope.scaling.yarn_truncate", bool, True),
        )
        strength = 10 * settings.positive(_SHARPENING) if settings.get(_SHARPENING, float, 0.0) else 0.0
        sharpening = yarn_magnitude(factor, strength)
        # GGUF drops DeepSeek's mscale. In its models that equals mscale_all_dim, and the two cancel here.
        magnitude = settings.positive("rope.scaling.yarn_attn_factor", 1.0 if strength else yarn_magnitude(factor))
    else:
        frequencies = [frequency / factor for frequency in base_frequencies(base, head_size)]
        magnitude = sharpening = 1.0
    return frequencies, magnitude, sharpening


def base_frequencies(base: float, head_size: int) -> list[float]:
    return [base ** (-index / head_size) for index in range(0, head_size, 2)]


def _slowed(frequency: float, factor: float, share: float) -> float:
    """Between the frequency itself (a share of 0 or less) and the frequency over `factor` (1 or more)."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share + share / factor)


def llama3_frequencies(
    frequencies: Sequence[float], factor: float, trained_context: int, few_turns: float, many_turns: float
) -> list[float]:
    """Pairs that turned few times over the trained context are slowed fully, those that turned many not at all."""
    return [
        _slowed(frequency, factor, (many_turns - trained_context * frequency / math.tau) / (many_turns - few_turns))
        for frequency in frequencies
    ]


def yarn_frequencies(
    base: float, head_size: int, factor: float, trained_context: int, few_turns: float, many_turns: float, whole: bool
) -> list[float]:
    """The same idea, but the ramp is linear in the pair's index. `whole` rounds its ends outwards."""

    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(trained_context / (turns * math.tau), base)

    first, last = pair_that_makes(many_turns), pair_that_makes(few_turns)
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return [
        _slowed(frequency, factor, (index - first) / (last - first or 0.001))
        for index, frequency in enumerate(base_frequencies(base, head_size))
    ]


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
