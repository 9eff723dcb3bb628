"""What a family declares, and what it is given: a checkpoint's settings, read alike from either format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, unsupported
from edge_rag.runtime.graph import EMBEDDING, Graph
from edge_rag.runtime.tensors import StoredTensor

# The modules of a layer in transformers, with their GGUF names.
NAMES = {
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
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}


@dataclass(frozen=True)
class Config:
    """A getter takes a setting's key in config.json, and then its key in GGUF, less the architecture's prefix."""

    kind: str  # config.json's model_type, or GGUF's architecture
    is_gguf: bool
    settings: Settings
    tensors: dict[str, StoredTensor]  # under GGUF's names
    tied_head: bool

    def count(self, json_key: str, gguf_key: str, default: int | None = None) -> int:
        return self.settings.count(gguf_key if self.is_gguf else json_key, default)

    def count_at(self, index: int, json_key: str, gguf_key: str, default: int | None = None) -> int:
        """For one layer. GGUF may list one for each."""
        if not (self.is_gguf and isinstance(values := self.settings.values.get(gguf_key), np.ndarray)):
            return self.count(json_key, gguf_key, default)
        if len(values) < self.layers:
            raise self.settings.invalid(gguf_key)
        return self.having({gguf_key: values[index].item()}).count(json_key, gguf_key)

    def having(self, values: Mapping[str, Any]) -> "Config":
        """With these settings in place of its own."""
        return replace(self, settings=Settings(self.settings.path, values))

    def amount(self, json_key: str, gguf_key: str) -> int:
        """A count that may be zero or absent."""
        return (
            self.count(json_key, gguf_key) if self.settings.get(gguf_key if self.is_gguf else json_key, int, 0) else 0
        )

    def factor(self, json_key: str, gguf_key: str, default: float = 1.0) -> float:
        """In GGUF, zero stands for none."""
        if not self.settings.get(gguf_key, float, 0.0) if self.is_gguf else json_key not in self.settings:
            return default
        return self.settings.positive(gguf_key if self.is_gguf else json_key, default)

    def flags(self, json_key: str, gguf_key: str, default: Callable[[int], bool]) -> list[bool]:
        """One for each layer."""
        if (key := gguf_key if self.is_gguf else json_key) not in self.settings:
            return list(map(default, range(self.layers)))
        if not isinstance(values := self.settings.values[key], list | np.ndarray) or len(values) < self.layers:
            raise self.settings.invalid(key)
        return list(map(bool, values))

    @property
    def vocabulary(self) -> int:
        return self.tensors[EMBEDDING].shape[0] if self.is_gguf else self.settings.count("vocab_size")

    @property
    def width(self) -> int:
        return self.count("hidden_size", "embedding_length")

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads", "attention.head_count")

    @property
    def feed_forward(self) -> int:
        return self.count("intermediate_size", "feed_forward_length")

    @property
    def epsilon(self) -> float:
        if self.is_gguf:
            return self.settings.positive("attention.layer_norm_rms_epsilon")
        return self.settings.positive("rms_norm_eps", 1e-6)

    @property
    def draft_layers(self) -> int:
        """They follow the others, and predict further tokens. They are not run."""
        return self.amount("num_nextn_predict_layers", "nextn_predict_layers")

    @property
    def layers(self) -> int:
        layers = self.count("num_hidden_layers", "block_count") - self.draft_layers * self.is_gguf
        if layers <= 0:
            raise self.settings.invalid("nextn_predict_layers")
        return layers

    @property
    def layer_types(self) -> list[str]:
        return self._listed("layer_types", ("full_attention", "sliding_attention"))

    def kinds_of_layers(self, *known: str, key: str = "layer_types") -> list[str]:
        """One for each layer, if config.json lists them."""
        kinds = self._listed(key, known)
        if 0 < len(kinds) < self.layers:
            raise damaged(self.settings.path, f"{quoted(key)} has {len(kinds)} entries for {self.layers} layers")
        return kinds[: self.layers]

    def windowed_layers(self, period: int) -> list[bool]:
        """Unless the settings say otherwise, all but the last of each `period`."""
        if kinds := self.kinds_of_layers("full_attention", "sliding_attention"):
            return [kind == "sliding_attention" for kind in kinds]
        keys = "sliding_window_pattern", "attention.sliding_window_pattern"
        if isinstance(self.settings.values.get(keys[self.is_gguf]), np.ndarray):
            return self.flags(*keys, bool)[: self.layers]
        period = self.count(*keys, period)
        return [(index + 1) % period != 0 for index in range(self.layers)]

    def _listed(self, key: str, known: tuple[str, ...]) -> list[str]:
        kinds: list[str] = self.settings.get(key, list, [])
        for kind in kinds:
            if kind not in known:
                raise unsupported(self.settings.path, f"layers of the type {quoted(kind)}")
        return kinds


@dataclass(frozen=True)
class Family:
    title: str  # for messages
    architectures: tuple[str, ...]  # GGUF's
    # Those of config.json, each with what transformers assumes where the file is silent.
    model_types: Mapping[str, Mapping[str, object]]
    build: Callable[[Config], Graph]
    with_vision: tuple[str, ...] = ()  # the model types of larger models, of which it is the text part
    # The GGUF names of a layer's modules, of its tensors that are no module's weight or bias, and of outer modules.
    names: Mapping[str, str] = field(default_factory=lambda: NAMES)
    reads: tuple[str, ...] = ()  # settings that change the results, and for which other families refuse a model
    split: Callable[[Config], None] | None = None  # turns tensors that files keep in a form of its own into the graph's
