"""The graph of ModernBERT: rotary positions, a gated feed-forward block, and layers that see only nearby tokens."""

from functools import cached_property
from typing import Any

import numpy as np

from edge_rag.index.models.files import MOST_TOKENS
from edge_rag.index.models.graph_builder import FUSED, GraphBuilder, require

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# For each kind of layer: what older files call the base of its rotation, and the default.
_THETAS = {_GLOBAL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}


class ModernBertBuilder(GraphBuilder):
    def plain_name(self, stored: str) -> str:
        return stored.removeprefix("model.")

    def forward(self) -> str:
        every = self.config.get("global_attn_every_n_layers", 3)
        kinds = [_LOCAL if number % every else _GLOBAL for number in range(self.config["num_hidden_layers"])]
        kinds = self.config.get("layer_types") or kinds
        classifies = "classifier.weight" in self.names
        first_only = self.first_only and not (classifies and self.config.get("classifier_pooling") == "mean")
        x = self.normed(self.words("embeddings.tok_embeddings.weight"), "embeddings.norm")
        for number, kind in enumerate(kinds):
            name, narrows = f"layers.{number}", first_only and number == len(kinds) - 1
            attended = self.attention(
                self.normed(x, f"{name}.attn_norm") if number else x, f"{name}.attn", kind, narrows
            )
            x = self.op("Add", self.first_token(x) if narrows else x, attended)
            x = self.op("Add", x, self.feed_forward(self.normed(x, f"{name}.mlp_norm"), f"{name}.mlp"))
        x = self.normed(x, "final_norm")
        return self.classifier(x) if classifies else x

    def normed(self, x: str, name: str) -> str:
        return self.norm(x, name, self.config.get("norm_eps", 1e-5))

    def activation(self, x: str, setting: str) -> str:
        require("activation", name := self.config.get(setting, "gelu"), ("gelu", "silu"))
        return self.op("Gelu", x, domain=FUSED) if name == "gelu" else self.op("QuickGelu", x, alpha=1.0, domain=FUSED)

    def parts(self, x: str, name: str, count: int) -> list[str]:
        """The products with each of the matrices that are stored as one."""
        height = self.shapes[self.names[f"{name}.weight"]][0] // count
        return [self.linear(x, name, rows=slice(at * height, (at + 1) * height)) for at in range(count)]

    def attention(self, x: str, name: str, kind: str, first_only: bool) -> str:
        require("kind of layer", kind, _THETAS)
        query, key, value = self.parts(x, f"{name}.Wqkv", 3)
        query, key = (
            self.op("RotaryEmbedding", one, "position_ids", *self.rotations[kind], domain=FUSED) for one in (query, key)
        )
        mask = self.nearness if kind == _LOCAL else ""
        if first_only:
            query, mask = self.first_token(query), mask and self.first_token(mask, axis=2)
        attended = self.attend(query, key, value, self.config["num_attention_heads"], mask)
        return self.linear(attended, f"{name}.Wo")

    def feed_forward(self, x: str, name: str) -> str:
        wide, gate = self.parts(x, f"{name}.Wi", 2)
        gated = self.op("Mul", self.activation(wide, "hidden_activation"), gate)
        return self.linear(gated, f"{name}.Wo", by_token=True)  # a few tokens' values are huge here

    def classifier(self, x: str) -> str:
        require("pooling", pooling := self.config.get("classifier_pooling", "cls"), ("cls", "mean"))
        if pooling == "cls":
            pooled = self.op("Gather", x, np.int64(0), axis=1)
        else:
            pooled = self.op("ReduceMean", x, axes=[1], keepdims=0)
        hidden = self.activation(self.linear(pooled, "head.dense", exact=True), "classifier_activation")
        return self.linear(self.normed(hidden, "head.norm"), "classifier", exact=True)

    @cached_property
    def rotations(self) -> dict[str, tuple[str, str]]:
        """For each kind of layer, the cosines and sines of every position."""
        size = self.config["hidden_size"] // self.config["num_attention_heads"]
        tables = {}
        for kind, (setting, default) in _THETAS.items():
            rope: dict[str, Any] = (self.config.get("rope_parameters") or {}).get(kind) or {}
            rope = rope | (self.config.get("rope_scaling") or {})
            require("kind of rotation", rope.get("rope_type", rope.get("type", "default")), ("default",))
            theta = rope.get("rope_theta") or self.config.get(setting) or default
            angles = np.outer(np.arange(MOST_TOKENS), float(theta) ** (-np.arange(0, size, 2) / size))
            cosines, sines = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
            tables[kind] = self.constant(f"{kind} cosines", cosines), self.constant(f"{kind} sines", sines)
        return tables

    @cached_property
    def nearness(self) -> str:
        """What a local layer adds to its scores, to hide the tokens that are too far away."""
        rows, columns = (self.op("Unsqueeze", "position_ids", np.array(axes)) for axes in ([1, 3], [1, 2]))
        distances = self.op("Abs", self.op("Sub", rows, columns))
        is_far = self.op("Greater", distances, np.int64(self.config.get("local_attention", 128) // 2))
        return self.op("Where", is_far, np.float32(-1e9), np.float32(0))
