"""A cross-encoder, which reads a query and a passage together."""

from pathlib import Path

from edge_rag.index.errors import IndexFault
from edge_rag.index.models.encoder import Encoder, model_faults
from edge_rag.index.records import Reranker


def load_reranker(folder: Path, cache: Path) -> Reranker:
    """The reranker in a folder. `cache` is where a graph built from safetensors is kept."""
    with model_faults(folder):
        return OnnxReranker(folder, cache)


class OnnxReranker:
    def __init__(self, folder: Path, cache: Path) -> None:
        self._encoder = Encoder(folder, cache)
        self._room = min(self._encoder.positions, 512) - self._encoder.tokenizer.num_special_tokens_to_add(True)
        self.english_only = self._encoder.english_only

    def relevance(self, query: str, passage: str) -> float:
        first, second = self._encoder.tokens(query), self._encoder.tokens(passage)
        first.truncate(self._room // 4)
        second.truncate(self._room - len(first))
        logits = self._encoder.run(first, second)
        if logits.size != 1:
            raise IndexFault(f"The model in {self._encoder.folder} is not a reranker. Name a cross-encoder.")
        return float(logits.item())
