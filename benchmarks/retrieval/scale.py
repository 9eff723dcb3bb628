"""Candidate search among up to a million SYNTHETIC clustered vectors, in a real library file that holds no text."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.retrieval.data import MINILM, Floats, named_embedder
from edge_rag.index import Store
from edge_rag.index.code_pages import write_codes
from edge_rag.index.database import Database, set_setting
from edge_rag.index.search import decide
from edge_rag.index.space import Space
from edge_rag.index.vectors import Vectors, drop_graph, update_graph

_DIMENSIONS, _TOPIC_DIMENSIONS, _CLUSTERS = 384, 64, 2000
_BATCH = 10_000
_QUERIES = 200
_TRUTH_DEPTH = 1000


def synthetic(seed: int, count: int) -> Floats:
    """Clusters in a 64-dimensional space of topics, and noise in all dimensions, with 30% of the energy.

    Best neighbours have a cosine of about 0.6, much as a question and its passage do with the default embedder.
    """
    world, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    centres = world.standard_normal((_CLUSTERS, _TOPIC_DIMENSIONS), np.float32)
    basis = np.linalg.qr(world.standard_normal((_DIMENSIONS, _TOPIC_DIMENSIONS)))[0].T.astype(np.float32)
    topics = centres[random.integers(_CLUSTERS, size=count)]
    topics += 0.7 * random.standard_normal(topics.shape, np.float32)
    vectors = topics @ basis + 0.33 * random.standard_normal((count, _DIMENSIONS), np.float32)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)


def _batches(count: int) -> Iterator[tuple[int, Floats]]:
    return ((first, synthetic(1 + first, min(_BATCH, count - first))) for first in range(0, count, _BATCH))


def fill(path: Path, count: int) -> dict[str, Any]:
    """Writes the codes, and beside the library the exact best of each query."""
    for old in path.parent.glob(f"{path.name}*"):
        old.unlink()
    space = Space.of(named_embedder(MINILM))
    queries = synthetic(0, _QUERIES)
    ids, cosines = np.empty((_QUERIES, 0), np.int64), np.empty((_QUERIES, 0), np.float32)
    database = Database(path, create=True)
    for first, vectors in _batches(count):
        with database.writing() as db:
            space.write(db)
            write_codes(db, first, space.quantizer.encode(vectors))
            db.execute("INSERT INTO documents (first_chunk, chunks) VALUES (?, ?)", (first, len(vectors)))
        ids = np.hstack([ids, np.tile(np.arange(first, first + len(vectors)), (_QUERIES, 1))])
        cosines = np.hstack([cosines, queries @ vectors.T])
        best = np.argpartition(-cosines, _TRUTH_DEPTH, axis=1)[:, :_TRUTH_DEPTH]
        ids, cosines = np.take_along_axis(ids, best, 1), np.take_along_axis(cosines, best, 1)
    database.close()
    np.savez(f"{path}.npz", ids=ids, cosines=cosines)
    return {"best cosine": float(cosines.max(axis=1).mean())}


def in_new_process(run: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """So that the memory reported is the measure's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def build_graph(path: Path) -> dict[str, Any]:
    database = Database(path, create=False)
    with database.writing() as db:
        set_setting(db, "index", "graph")
        drop_graph(db)  # of an earlier run
    resident = []
    start = time.perf_counter()
    update_graph(database, lambda done, total: resident.append(_resident_mb()))
    seconds = time.perf_counter() - start
    database.close()
    return {"seconds": seconds, "resident MB": max(resident)}


def query(path: Path) -> dict[str, Any]:
    """Memory includes Python and the default embedder, loaded and run as in a real search."""
    embedder = named_embedder(MINILM)
    embedder.embed_passage("word " * embedder.window)
    vectors, database = Vectors(), Database(path, create=False)
    start = time.perf_counter()
    with database.reading() as db:
        space = Space.read(db)
        assert space
        vectors.refresh(db, space)
    loading = time.perf_counter() - start
    database.close()

    truth = np.load(f"{path}.npz")
    times, among_candidates, recalls, recomputed = [], [], [], []
    for vector, ids, cosines in zip(synthetic(0, _QUERIES), truth["ids"], truth["cosines"], strict=True):
        start = time.perf_counter()
        probe = space.quantizer.probe(vector)
        candidates = vectors.nearest(probe, 100)
        times.append(time.perf_counter() - start)
        best = set(ids[np.argsort(-cosines)[:3]].tolist())
        known = dict(zip(ids.tolist(), cosines.tolist(), strict=True))

        def look_up(batch: list[int], known: dict[int, float] = known) -> list[float]:
            recomputed.extend(batch)
            return [known.get(id, -1) for id in batch]

        among_candidates.append(len(best.intersection(id for id, _ in candidates)) / 3)
        recalls.append(len(best.intersection(one.id for one in decide(vectors, probe, 3, look_up))) / 3)
    resident = _resident_mb()
    with Store(path, lambda name: embedder) as store:
        status = store.status()
    return {
        "index": status.index,
        "median ms": 1000 * statistics.median(times),
        "99th percentile ms": 1000 * float(np.percentile(times, 99)),
        "loading s": loading,
        "resident MB": resident,
        "best 3 among 100 candidates": statistics.mean(among_candidates),
        "recall@3": statistics.mean(recalls),
        "recomputed": len(recomputed) / _QUERIES,
        "share of float32": status.vector_bytes / (status.chunks * _DIMENSIONS * 4),
    }
