"""The graph of BERT, RoBERTa, XLM-RoBERTa, CamemBERT and DistilBERT."""

import numpy as np

from edge_rag.index.models.graph_builder import FUSED, GraphBuilder, require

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


class BertBuilder(GraphBuilder):
    def plain_name(self, stored: str) -> str:
        name = stored.removeprefix("bert.").removeprefix("roberta.").removeprefix("distilbert.")
        for theirs, ours in _DISTILBERT.items():
            name = name.replace(theirs, ours)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def forward(self) -> str:
        require("activation", self.config.get("hidden_act", self.config.get("activation", "gelu")), ("gelu",))
        require("position embedding", self.config.get("position_embedding_type", "absolute"), ("absolute",))
        x = self.embeddings()
        for number in range(count := self.config.get("num_hidden_layers") or self.config["n_layers"]):
            x = self.layer(x, f"encoder.layer.{number}", self.first_only and number == count - 1)
        return self.classifier(x)

    def add_and_norm(self, x: str, other: str, name: str) -> str:
        return self.norm(self.op("Add", x, other), name, self.config.get("layer_norm_eps", 1e-12))

    def embeddings(self) -> str:
        family = self.config["model_type"]
        first = self.config.get("pad_token_id", 1) + 1 if family in _ROBERTAS else 0
        table = self.tensor("embeddings.position_embeddings.weight")[first:]
        positions = self.op("Gather", table, "position_ids")
        if family == "bert":
            types = self.op("Gather", self.tensor("embeddings.token_type_embeddings.weight"), "token_type_ids")
            positions = self.op("Add", positions, types)
        elif family in _ROBERTAS:
            positions = self.op("Add", positions, self.tensor("embeddings.token_type_embeddings.weight")[0])
        return self.add_and_norm(self.words("embeddings.word_embeddings.weight"), positions, "embeddings.LayerNorm")

    def layer(self, x: str, name: str, first_only: bool) -> str:
        key, value = (self.linear(x, f"{name}.attention.self.{part}") for part in ("key", "value"))
        x = self.first_token(x) if first_only else x
        heads = self.config.get("num_attention_heads") or self.config["n_heads"]
        attended = self.attend(self.linear(x, f"{name}.attention.self.query"), key, value, heads)
        attended = self.linear(attended, f"{name}.attention.output.dense")
        x = self.add_and_norm(attended, x, f"{name}.attention.output.LayerNorm")
        wide = self.op("Gelu", self.linear(x, f"{name}.intermediate.dense"), domain=FUSED)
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
