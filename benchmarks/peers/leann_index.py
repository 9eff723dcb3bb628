"""The real leann package, at its defaults, in a process of its own and perhaps in another Python.

This file is also the script which that Python runs, so it imports nothing of edge-rag.
"""

import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Worker, serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def leann_worker(python: str, folder: Path) -> Worker:
    """Its `call` runs a method of `_Server`. The log is beside the indexes."""
    return Worker(python, "benchmarks.peers.leann_index", folder / "leann.log")


class _Server:
    def __init__(self) -> None:
        self._leann = import_module("leann")
        self._searcher: Any = None

    def build(self, base: str, texts: list[str], stored: bool, vectors: str | None = None) -> dict[str, float]:
        """With `vectors`, a .npy file, nothing is embedded. The time leaves out the loading of the model."""
        options = {"is_recompute": False, "is_compact": False} if stored else {}
        builder = self._leann.LeannBuilder("hnsw", embedding_model=MODEL, **options)
        for text in texts:
            builder.add_text(text)
        if not vectors:
            import_module("leann.api").compute_embeddings(["warm"], MODEL, use_server=False)
        start = time.perf_counter()
        if vectors:
            builder.build_index_from_arrays(base, [str(number) for number in range(len(texts))], np.load(vectors))
        else:
            builder.build_index(base)
        return {
            "seconds": time.perf_counter() - start,
            "vector bytes": Path(base).with_suffix(".index").stat().st_size,
            "all bytes": sum(file.stat().st_size for file in Path(base).parent.iterdir()),
        }

    def open(self, base: str, stored: bool) -> None:
        self.close()
        self._searcher = self._leann.LeannSearcher(base, recompute_embeddings=not stored, use_daemon=False)

    def seconds(self, query: str) -> float:
        start = time.perf_counter()
        hits = self._searcher.search(query, top_k=3)
        assert len(hits) == 3
        return time.perf_counter() - start

    def nearest(self, vectors: str) -> list[list[int]]:
        """For query vectors in a .npy file, from an index with stored vectors."""
        found = self._searcher.backend_impl.search(np.load(vectors), 3, recompute_embeddings=False)
        return [[int(label) for label in labels] for labels in found["labels"]]

    def close(self) -> None:
        if self._searcher:
            self._searcher.cleanup()


if __name__ == "__main__":
    serve(_Server)
