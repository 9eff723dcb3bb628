"""Our time beside leann's, in turns, on the same chunks. Run with nothing else running."""

import shutil
import statistics
import time
from dataclasses import replace
from typing import Any

from benchmarks.peers.leann_index import leann_worker
from benchmarks.retrieval.data import named_embedder
from benchmarks.retrieval.quality import DataSet
from edge_rag.index import Mode, Reranker, Store


def _seconds(store: Store, query: str, mode: Mode, reranker: Reranker | None = None) -> float:
    store.searcher.recompute.cache_clear()
    start = time.perf_counter()
    store.search(query, 3, mode=mode, reranker=reranker)
    return time.perf_counter() - start


def ingestion(data: DataSet, python: str, records: int) -> dict[str, Any]:
    """Our time includes cutting the chunks, which leann is handed. Neither includes loading the model."""
    sections = list(data.corpus.sections)[:records]
    document = replace(data.corpus, text=data.corpus.text[: sections[-1].end], sections=sections)
    texts = [reading for start, reading in data.readings.items() if start < sections[-1].end]
    folder = data.work / "ingestion"

    def ours() -> float:
        shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        with Store(folder / "library.db", lambda name: named_embedder(data.embedder_name)) as store:
            assert store.add(document).chunks == len(texts)
            store.tidy()
        return time.perf_counter() - start

    before = ours()
    with leann_worker(python, data.work) as leann:
        theirs = leann.call("build", base=folder / "leann" / "index.leann", texts=texts, stored=False)["seconds"]
    seconds = (before + ours()) / 2
    count = len(texts)
    return {"chunks": count, "ours a second": count / seconds, "leann's": count / theirs, "ratio": theirs / seconds}


def vector_query(data: DataSet, python: str, number: int, of: int) -> dict[str, Any]:
    """One query to leann at its defaults, which recomputes, and the same to ours with its cache empty."""
    query = data.queries[number * len(data.queries) // of].text
    with data.store(remember=False) as store, leann_worker(python, data.work) as leann:
        leann.call("open", base=data.leann_base(stored=False), stored=False)
        _seconds(store, "warming up", "vector")
        ours = [_seconds(store, query, "vector")]
        theirs = leann.call("seconds", query=query)
        ours.append(_seconds(store, query, "vector"))
    return {"ours s": statistics.mean(ours), "leann's s": theirs, "ratio": theirs / statistics.mean(ours)}


def hybrid_query(data: DataSet, python: str, reranker: Reranker) -> dict[str, Any]:
    """Against leann's vector search with every vector stored. Our other modes are timed on a few of the queries."""
    queries = [query.text for query in data.queries[:: -(-len(data.queries) // 50)]]
    with data.store(remember=False) as store:
        with leann_worker(python, data.work) as leann:
            leann.call("open", base=data.leann_base(stored=True), stored=True)
            _seconds(store, "warming up", "hybrid", reranker)
            pairs = [(_seconds(store, query, "hybrid"), leann.call("seconds", query=query)) for query in queries]
        ours, theirs = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
        others: dict[str, tuple[Mode, Reranker | None]] = {
            "keyword ms": ("keyword", None),
            "vector ms": ("vector", None),
            "reranked ms": ("hybrid", reranker),
        }
        return {"ours ms": ours, "leann's ms": theirs, "ours over leann's": ours / theirs} | {
            name: 1000 * statistics.median(_seconds(store, query, *how) for query in queries[::3])
            for name, how in others.items()
        }
