"""Chunks in, ranked chunks out."""

from edge_rag.index.errors import EmbedderMismatch, IndexFault
from edge_rag.index.records import (
    Added,
    Document,
    Embedder,
    Filter,
    Hit,
    IndexKind,
    Locator,
    Mode,
    Passage,
    Progress,
    Reranker,
    Section,
    Stamp,
    Status,
)

__all__ = [
    "Added",
    "Document",
    "Embedder",
    "EmbedderMismatch",
    "Filter",
    "Hit",
    "IndexFault",
    "IndexKind",
    "Locator",
    "Mode",
    "Passage",
    "Progress",
    "Reranker",
    "Section",
    "Stamp",
    "Status",
]
