"""Which models there are, and which of a repository's files they need."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edge_rag.index.errors import IndexFault

EMBEDDER_PRESETS = {
    "default": "Xenova/all-MiniLM-L6-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Best first: int8 graphs that run on any CPU, then float graphs, then weights from which we build a graph.
WEIGHTS = (
    "onnx/model_quantized.onnx",
    "onnx/model_quint8_avx2.onnx",
    "model_quantized.onnx",
    "onnx/model.onnx",
    "model.onnx",
    "model.safetensors",
)
_SETTINGS = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
)


def resolve_embedder(name: str | None) -> str:
    """The repository behind a preset. Any other name is returned as it is."""
    return EMBEDDER_PRESETS.get(name or "default", name or "")


def model_files(listing: Iterable[str]) -> list[str]:
    """The files of a repository that an embedder or a reranker needs: its settings and one form of its weights."""
    names = sorted(listing)
    weights = next((name for name in WEIGHTS if name in names), None)
    external_data = (weights, f"{weights}_data", f"{weights}.data")
    return [name for name in names if name in external_data or any(fnmatchcase(name, p) for p in _SETTINGS)]


def find_weights(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise IndexFault(f"{folder} has no onnx/model.onnx or model.safetensors. Name a sentence-transformers model.")


def read_settings(path: Path) -> Any:
    """A model's JSON file; an absent one is empty."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
