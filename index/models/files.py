"""Which models there are, and which of a repository's files they need."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edge_rag.index.errors import IndexFault

EMBEDDER = "ibm-granite/granite-embedding-107m-multilingual"
# What each preset has meant besides. A library that was made with that model still answers to the preset's name.
EMBEDDER_PRESETS = {
    "default": "Xenova/all-MiniLM-L6-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# The defaults are fetched at the revisions that were measured, and run from their safetensors. Their repositories'
# own graphs are slower or larger, and give other scores than the ones that the bars for declining were fitted to.
PINNED = {EMBEDDER: "d6cffd338414d6a1c1f5decfad5fec62eebc90d5", RERANKER: "233902d25c440f23af6f7d6e94d2946bac0bee0a"}
# Of a text or a pair. Longer ones would crowd a prompt and be slow to recompute, whatever the model can read.
MOST_TOKENS = 512

# The vectors of a larger vocabulary are left out of a graph built here, and read from the checkpoint.
MOST_WORDS_HELD = 65_536
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "modernbert")

SAFETENSORS = "model.safetensors"
_FLOAT_GRAPHS = ("onnx/model.onnx", "model.onnx")
# Best first: int8 graphs that run on any CPU, then float graphs, then weights from which we build a graph.
WEIGHTS = (
    "onnx/model_quantized.onnx",
    "onnx/model_quint8_avx2.onnx",
    "model_quantized.onnx",
    *_FLOAT_GRAPHS,
    SAFETENSORS,
)
SENTENCEPIECE = "sentencepiece.bpe.model"
_SETTINGS = (
    SENTENCEPIECE,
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
    return name if name and name not in EMBEDDER_PRESETS else EMBEDDER


def model_files(listing: Iterable[str]) -> list[str]:
    """The files of a repository that an embedder or a reranker needs: its settings and one form of its weights."""
    names = sorted(listing)
    weights = next((name for name in WEIGHTS if name in names), None)
    external_data = (weights, f"{weights}_data", f"{weights}.data")
    return [name for name in names if name in external_data or any(fnmatchcase(name, p) for p in _SETTINGS)]


def find_weights(folder: Path, built: bool = False) -> Path:
    """A float graph would hold a large vocabulary in memory, which one built here does not. `built` prefers that."""
    if built and (folder / SAFETENSORS).is_file():
        return folder / SAFETENSORS
    config = read_settings(folder / "config.json")
    is_large = config.get("model_type") in FAMILIES and config.get("vocab_size", 0) > MOST_WORDS_HELD
    for name in sorted(WEIGHTS, key=lambda name: is_large and name in _FLOAT_GRAPHS):
        if (folder / name).is_file():
            return folder / name
    raise IndexFault(f"{folder} has no onnx/model.onnx or model.safetensors. Name a sentence-transformers model.")


def is_whole(folder: Path) -> bool:
    """Other programs fetch only the files that they need, which may not be the ones that are needed here."""
    try:
        family, modules = (
            read_settings(folder / "config.json").get("model_type"),
            read_settings(folder / "modules.json"),
        )
        stages = [module["path"] for module in modules if module["type"].endswith(("Pooling", "Dense"))]
        needed = ["tokenizer.json", *(f"{stage}/config.json" for stage in stages)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        family, needed = FAMILIES[0], ["tokenizer.json"]  # loading it will name the damage
    usable = (name for name in WEIGHTS if name != SAFETENSORS or family in FAMILIES)
    return all((folder / name).is_file() for name in needed) and any((folder / name).is_file() for name in usable)


def read_settings(path: Path) -> Any:
    """A model's JSON file; an absent one is empty."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
