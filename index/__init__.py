"""Chunks in, ranked chunks out. Names load on first use, so that the records and errors come without NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

from edge_rag.index.errors import EmbedderMismatch, IndexFault
from edge_rag.index.leann.files import is_leann_index
from edge_rag.index.models.files import EMBEDDER_PRESETS, RERANKER, model_files, resolve_embedder
from edge_rag.index.records import (
    Added,
    Dated,
    Document,
    Embedder,
    Filter,
    Hit,
    IndexKind,
    Locator,
    Mode,
    Passage,
    Problem,
    Progress,
    Reranker,
    Section,
    Stamp,
    Status,
    TableRow,
)
from edge_rag.kernels_cpu.cpus import usable_cpus

if TYPE_CHECKING:
    from edge_rag.index.leann.index import LeannIndex
    from edge_rag.index.models.embedder import load_embedder
    from edge_rag.index.models.reranker import load_reranker
    from edge_rag.index.store import Store

__all__ = [
    "EMBEDDER_PRESETS",
    "RERANKER",
    "Added",
    "Dated",
    "Document",
    "Embedder",
    "EmbedderMismatch",
    "Filter",
    "Hit",
    "IndexFault",
    "IndexKind",
    "LeannIndex",
    "Locator",
    "Mode",
    "Passage",
    "Problem",
    "Progress",
    "Reranker",
    "Section",
    "Stamp",
    "Status",
    "Store",
    "TableRow",
    "is_leann_index",
    "load_embedder",
    "load_reranker",
    "model_files",
    "resolve_embedder",
    "usable_cpus",
]

_HEAVY = {
    "LeannIndex": "leann.index",
    "Store": "store",
    "load_embedder": "models.embedder",
    "load_reranker": "models.reranker",
}


def __getattr__(name: str) -> object:
    if name not in _HEAVY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HEAVY[name]}"), name)
