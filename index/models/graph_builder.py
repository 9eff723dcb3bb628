"""Builds an encoder's ONNX graph from its safetensors, without torch: what every architecture shares.

The graph takes one unpadded text, so it has no attention mask. Its output is the last hidden state, or the logits
where the checkpoint has a classifier.

A language model may already fill most of the memory budget, so only one tensor is held at a time. Each is written as
a model of its own, since protobuf reads a run of messages as their union.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper
from safetensors import safe_open

from edge_rag.index.errors import IndexFault
from edge_rag.index.models.files import MOST_WORDS_HELD

FUSED = "com.microsoft"
# Without VNNI, x86 sums pairs of byte products in 16 bits, which full-range weights would overflow.
_WEIGHT_LIMIT = 64
_WORDS_AT_ONCE = 1024


def require(what: str, value: object, supported: Collection[str]) -> None:
    if value not in supported:
        raise IndexFault(
            f"Cannot build an ONNX graph for the {what} {value!r} (only {', '.join(supported)}). "
            "Choose a model that comes with onnx/model.onnx."
        )


def _quantize_rows(rows: NDArray[np.float32], limit: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = (np.maximum(np.abs(rows).max(axis=1), 1e-12) / limit).astype(np.float32)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


class GraphBuilder(ABC):
    """With `first_only`, the caller reads only the first token's state, so the last layer computes no other."""

    def __init__(
        self, config: dict[str, Any], weights: Path, quantize: bool, first_only: bool, output: BinaryIO
    ) -> None:
        self.config, self.weights, self.output = config, weights, output
        self.quantize, self.first_only = quantize, first_only
        with safe_open(weights, "np") as tensors:
            self.shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        self.names = {self.plain_name(stored): stored for stored in self.shapes}
        self.model = helper.make_model(
            helper.make_graph([], "encoder", [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(FUSED, 1)],
            ir_version=8,
        )

    @abstractmethod
    def plain_name(self, stored: str) -> str:
        """What the builder calls a tensor of the checkpoint."""

    @abstractmethod
    def forward(self) -> str:
        """Adds every node, and returns the output."""

    def tensor(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        with safe_open(self.weights, "np") as tensors:  # What has been read stays in memory until it is closed.
            return np.asarray(tensors.get_slice(self.names[name])[rows], np.float32)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output. An input is an earlier output's name, or a constant."""
        graph = self.model.graph
        output = f"v{len(graph.node)}"
        names = [
            value if isinstance(value, str) else self.constant(f"{output}c{place}", value)
            for place, value in enumerate(inputs)
        ]
        graph.node.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def constant(self, name: str, value: Any) -> str:
        part = ModelProto()
        part.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        self.output.write(part.SerializeToString())
        return name

    def linear(self, x: str, name: str, exact: bool = False, rows: slice = slice(None), by_token: bool = False) -> str:
        """In int8 the whole input shares one scale, unless it is scaled `by_token`."""
        weight = self.tensor(f"{name}.weight", rows)
        bias = [self.tensor(f"{name}.bias", rows)] if f"{name}.bias" in self.names else []
        if exact or not self.quantize:
            product = self.op("MatMul", x, weight.T)
        else:
            levels, scales = _quantize_rows(weight, _WEIGHT_LIMIT)
            if not by_token:
                return self.op("DynamicQuantizeMatMul", x, levels.T, scales, "", *bias, domain=FUSED)
            largest = self.op("Max", self.op("ReduceMax", self.op("Abs", x), axes=[-1]), np.float32(1e-12))
            product = self.op("DynamicQuantizeMatMul", self.op("Div", x, largest), levels.T, scales, domain=FUSED)
            product = self.op("Mul", product, largest)
        return self.op("Add", product, *bias) if bias else product

    def norm(self, x: str, name: str, epsilon: float) -> str:
        weights = (self.tensor(part) for part in (f"{name}.weight", f"{name}.bias") if part in self.names)
        return self.op("LayerNormalization", x, *weights, epsilon=epsilon)

    def attend(self, query: str, key: str, value: str, heads: int, mask: str = "") -> str:
        """In plain products, which are quicker on short texts than onnxruntime's fused attention."""
        size = self.config.get("hidden_size", self.config.get("dim", 0)) // heads

        def by_head(x: str, order: list[int]) -> str:
            return self.op("Transpose", self.op("Reshape", x, np.array([1, -1, heads, size])), perm=order)

        query, key, value = by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1]), by_head(value, [0, 2, 1, 3])
        scores = self.op("FusedMatMul", query, key, alpha=size**-0.5, domain=FUSED)
        weights = self.op("Softmax", self.op("Add", scores, mask) if mask else scores, axis=-1)
        attended = self.op("Transpose", self.op("MatMul", weights, value), perm=[0, 2, 1, 3])
        return self.op("Reshape", attended, np.array([1, -1, heads * size]))

    def first_token(self, x: str, axis: int = 1) -> str:
        return self.op("Gather", x, np.array([0]), axis=axis)

    def words(self, name: str) -> str:
        """A large table stays in the checkpoint, and the caller gives its rows as `inputs_embeds`."""
        count, width = self.shapes[self.names[name]]
        if count > MOST_WORDS_HELD:
            self.add_input("inputs_embeds", TensorProto.FLOAT, width)
            return "inputs_embeds"
        self.add_input("input_ids", TensorProto.INT64)
        if not self.quantize:
            return self.op("Gather", self.tensor(name), "input_ids")
        levels, scales = np.empty((count, width), np.int8), np.empty(count, np.float32)
        for first in range(0, count, _WORDS_AT_ONCE):
            rows = slice(first, min(first + _WORDS_AT_ONCE, count))
            levels[rows], scales[rows] = _quantize_rows(self.tensor(name, rows), 127)
        found = self.op("Cast", self.op("Gather", levels, "input_ids"), to=TensorProto.FLOAT)
        return self.op("Mul", found, self.op("Gather", scales[:, None], "input_ids"))

    def add_input(self, name: str, kind: int, *width: int) -> None:
        self.model.graph.input.append(helper.make_tensor_value_info(name, kind, [1, "tokens", *width]))

    def build(self) -> None:
        graph = self.model.graph
        graph.output.append(helper.make_tensor_value_info(self.forward(), TensorProto.FLOAT, None))
        for name in ("position_ids", "token_type_ids"):
            self.add_input(name, TensorProto.INT64)
        self.output.write(self.model.SerializeToString())
