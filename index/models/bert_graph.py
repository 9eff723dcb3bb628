"""Builds the ONNX graph of a BERT-family model from its safetensors, without torch.

The graph takes one unpadded text, so it has no attention mask. Its output is the last hidden state, or the logits
where the checkpoint has a classifier.

A language model may already fill most of the memory budget, so only one tensor is held at a time. Each is written as
a model of its own, since protobuf reads a run of messages as their union.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper
from safetensors import safe_open

from edge_rag.index.errors import IndexFault

_FUSED = "com.microsoft"
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
# DistilBERT's names for BERT's modules, replaced in this order.
_DISTILBERT = {
    "transformer.layer": "encoder.layer",
    "attention.q_lin": "attention.self.query",
    "attention.k_lin": "attention.self.key",
    "attention.v_lin": "attention.self.value",
    "attention.out_lin": "attention.output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}
# Without VNNI, x86 sums pairs of byte products in 16 bits, which full-range weights would overflow.
_WEIGHT_LIMIT = 64
_WORDS_AT_ONCE = 1024


def write_graph(config: dict[str, Any], weights: Path, quantize: bool, output: BinaryIO) -> None:
    _Builder(config, weights, quantize, output).build()


def _quantize_rows(rows: NDArray[np.float32], limit: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = (np.maximum(np.abs(rows).max(axis=1), 1e-12) / limit).astype(np.float32)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


class _Builder:
    def __init__(self, config: dict[str, Any], weights: Path, quantize: bool, output: BinaryIO) -> None:
        self.family = family = config.get("model_type")
        settings = (
            ("architecture", family, ("bert", "distilbert", *_ROBERTAS)),
            ("activation", config.get("hidden_act", config.get("activation", "gelu")), ("gelu",)),
            ("position embedding", config.get("position_embedding_type", "absolute"), ("absolute",)),
        )
        for what, value, supported in settings:
            if value not in supported:
                raise IndexFault(
                    f"Cannot build an ONNX graph for the {what} {value!r} (only {', '.join(supported)}). "
                    "Choose a model that comes with onnx/model.onnx."
                )
        self.config, self.weights, self.quantize, self.output = config, weights, quantize, output
        with safe_open(weights, "np") as tensors:
            self.shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        self.names: dict[str, str] = {}
        for stored in self.shapes:
            name = stored.removeprefix("bert.").removeprefix("roberta.").removeprefix("distilbert.")
            for theirs, ours in _DISTILBERT.items():
                name = name.replace(theirs, ours)
            self.names[name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")] = stored
        self.model = helper.make_model(
            helper.make_graph([], "encoder", [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)],
            ir_version=8,
        )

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

    def linear(self, x: str, name: str, exact: bool = False) -> str:
        weight, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
        if exact or not self.quantize:
            return self.op("Add", self.op("MatMul", x, weight.T), bias)
        levels, scales = _quantize_rows(weight, _WEIGHT_LIMIT)
        return self.op("DynamicQuantizeMatMul", x, levels.T, scales, "", bias, domain=_FUSED)

    def add_and_norm(self, x: str, other: str, name: str) -> str:
        weight, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
        epsilon = self.config.get("layer_norm_eps", 1e-12)
        return self.op("SkipLayerNormalization", x, other, weight, bias, epsilon=epsilon, domain=_FUSED)

    def words(self) -> str:
        name = "embeddings.word_embeddings.weight"
        if not self.quantize:
            return self.op("Gather", self.tensor(name), "input_ids")
        count, width = self.shapes[self.names[name]]
        levels, scales = np.empty((count, width), np.int8), np.empty(count, np.float32)
        for first in range(0, count, _WORDS_AT_ONCE):
            rows = slice(first, min(first + _WORDS_AT_ONCE, count))
            levels[rows], scales[rows] = _quantize_rows(self.tensor(name, rows), 127)
        found = self.op("Cast", self.op("Gather", levels, "input_ids"), to=TensorProto.FLOAT)
        return self.op("Mul", found, self.op("Gather", scales[:, None], "input_ids"))

    def embeddings(self) -> str:
        first = self.config.get("pad_token_id", 1) + 1 if self.family in _ROBERTAS else 0
        table = self.tensor("embeddings.position_embeddings.weight")[first:]
        positions = self.op("Gather", table, "position_ids")
        if self.family == "bert":
            types = self.op("Gather", self.tensor("embeddings.token_type_embeddings.weight"), "token_type_ids")
            positions = self.op("Add", positions, types)
        elif self.family in _ROBERTAS:
            positions = self.op("Add", positions, self.tensor("embeddings.token_type_embeddings.weight")[0])
        return self.add_and_norm(self.words(), positions, "embeddings.LayerNorm")

    def layer(self, x: str, name: str) -> str:
        query, key, value = (self.linear(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
        heads = self.config.get("num_attention_heads") or self.config["n_heads"]
        attended = self.op("MultiHeadAttention", query, key, value, num_heads=heads, domain=_FUSED)
        attended = self.linear(attended, f"{name}.attention.output.dense")
        x = self.add_and_norm(attended, x, f"{name}.attention.output.LayerNorm")
        wide = self.op("Gelu", self.linear(x, f"{name}.intermediate.dense"), domain=_FUSED)
        return self.add_and_norm(self.linear(wide, f"{name}.output.dense"), x, f"{name}.output.LayerNorm")

    def classifier(self, x: str) -> str:
        heads = (
            ("pooler.dense", "Tanh", "classifier"),
            ("classifier.dense", "Tanh", "classifier.out_proj"),
            ("pre_classifier", "Relu", "classifier"),
        )
        for hidden, activation, output in heads:
            if {f"{hidden}.weight", f"{output}.weight"} <= self.names.keys():
                first_token = self.op("Gather", x, np.int64(0), axis=1)
                return self.linear(self.op(activation, self.linear(first_token, hidden, True)), output, True)
        return x

    def build(self) -> None:
        x = self.embeddings()
        for number in range(self.config.get("num_hidden_layers") or self.config["n_layers"]):
            x = self.layer(x, f"encoder.layer.{number}")
        graph = self.model.graph
        graph.output.append(helper.make_tensor_value_info(self.classifier(x), TensorProto.FLOAT, None))
        for name in ("input_ids", "position_ids", "token_type_ids"):
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"]))
        self.output.write(self.model.SerializeToString())
