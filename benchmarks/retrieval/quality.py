"""Size, recall against exact search, and relevance, on one data set. Nothing here is timed."""

import math
import shutil
import sqlite3
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.leann_index import leann_worker
from benchmarks.retrieval.data import Floats, Query, RememberingEmbedder, named_embedder, read_corpus, read_queries
from edge_rag.index import Document, Hit, IndexKind, Mode, Reranker, Store
from edge_rag.index.chunking import cut
from edge_rag.index.space import Space

_CHURN_PARTS = 60


def ndcg(hits: Sequence[Hit], query: Query) -> float:
    """Of ten hits. A record's second chunk earns nothing, and takes a place."""
    ids = [hit.locator.id for hit in hits[:10]]
    gain = sum(1 / math.log2(2 + ids.index(id)) for id in query.relevant if id in ids)
    return gain / sum(1 / math.log2(2 + rank) for rank in range(min(10, len(query.relevant))))


class DataSet:
    """The weights of search were tuned on the queries at even places. Only those at odd places are measured."""

    def __init__(
        self, folder: Path, work: Path, most_queries: int, most_records: int | None, embedder: str | None
    ) -> None:
        self.embedder_name = embedder
        self._folder, self._most_records = folder, most_records
        self.work = work / folder.name
        self.work.mkdir(parents=True, exist_ok=True)
        self._most_queries = most_queries

    @cached_property
    def embedder(self) -> RememberingEmbedder:
        return RememberingEmbedder(named_embedder(self.embedder_name))

    @cached_property
    def corpus(self) -> Document:
        corpus = read_corpus(self._folder)
        sections = list(corpus.sections)[: self._most_records]
        return replace(corpus, text=corpus.text[: sections[-1].end], sections=sections)

    @cached_property
    def queries(self) -> list[Query]:
        ids = {section.locator.id for section in self.corpus.sections}
        held_out = [query for query in read_queries(self._folder)[1::2] if query.relevant <= ids]
        return held_out[:: -(-len(held_out) // self._most_queries)]

    @cached_property
    def readings(self) -> dict[int, str]:
        """What the embedder reads for each chunk, by the chunk's start."""
        text = self.corpus.text
        return {
            one.start: one.reading("", text[one.start : one.end])
            for one in cut(self.corpus, self.embedder, Space.of(self.embedder).window)
        }

    def vectors(self) -> tuple[Floats, Floats]:
        """Of the chunks and of the queries."""
        return (
            np.array([self.embedder.embed_passage(reading) for reading in self.readings.values()]),
            np.array([self.embedder.embed_query(query.text) for query in self.queries]),
        )

    def store(self, index: IndexKind = "scan", remember: bool = True) -> Store:
        store = Store(
            self.work / "library.db", lambda name: self.embedder if remember else named_embedder(self.embedder_name)
        )
        if not store.status().documents:
            store.add(self.corpus)
        store.choose_index(index)
        store.tidy()
        return store

    def relevance(self, mode: Mode, reranker: Reranker | None = None) -> dict[str, Any]:
        queries = self.queries[::3] if reranker else self.queries  # reranking is slow
        with self.store() as store:
            results = [(store.search(query.text, 10, mode=mode, reranker=reranker), query) for query in queries]
        gains = [ndcg(hits, query) for hits, query in results]
        found = [len(one.relevant & {hit.locator.id for hit in hits[:5]}) / len(one.relevant) for hits, one in results]
        return {
            "queries": len(gains),
            "nDCG@10": statistics.mean(gains),
            "standard error": float(np.std(gains)) / len(gains) ** 0.5,
            "recall@5": statistics.mean(found),
        }

    def recall_and_size(self, index: IndexKind) -> dict[str, Any]:
        with self.store(index) as store:
            status = store.status()
            recall = self._recall(store, list(self.readings))
        float_bytes = status.chunks * len(self.embedder.embed_query("size")) * 4
        return recall | {
            "index": status.index,
            "chunks": status.chunks,
            "vector bytes": status.vector_bytes,
            "share of float32": status.vector_bytes / float_bytes,
            "with SQLite's pages": _page_bytes(store.path) / float_bytes,
            "file over text": store.path.stat().st_size / len(self.corpus.text[:].encode()),
        }

    def churned_recall(self, index: IndexKind) -> dict[str, Any]:
        """Two thirds of the corpus go in. Half of those are then removed, and the last third added, in rounds."""
        sections = list(self.corpus.sections)
        parts = [
            replace(
                self.corpus, stamp=replace(self.corpus.stamp, path=f"{part}"), sections=sections[part::_CHURN_PARTS]
            )
            for part in range(_CHURN_PARTS)
        ]
        parts = [_only_its_sections(part) for part in parts]
        third = _CHURN_PARTS // 3
        shutil.rmtree(folder := self.work / "churn", ignore_errors=True)
        with Store(folder / "library.db", lambda name: self.embedder) as store:
            store.choose_index(index)
            list(store.add_all(parts[: 2 * third]))
            store.tidy()
            for first in range(0, third, 5):
                store.remove(part.stamp.path for part in parts[first : first + 5])
                list(store.add_all(parts[2 * third + first :][:5]))
                store.tidy()
            starts = [passage.start for path in store.stamps() for passage in store.passages(path)]
            status = store.status()
            return self._recall(store, starts) | {
                "index": status.index,
                "bytes a chunk": status.vector_bytes / status.chunks,
            }

    def _recall(self, store: Store, starts: list[int]) -> dict[str, Any]:
        chunks, queries = self.vectors()
        chunks = chunks[np.isin(list(self.readings), starts)]
        recalls, recomputed = [], []
        for query, vector in zip(self.queries, queries, strict=True):
            store.searcher.recompute.cache_clear()
            hits = store.search(query.text, 3, mode="vector")
            recomputed.append(store.searcher.recompute.cache_info().misses)
            third_best = np.sort(chunks @ vector)[-3]
            recalls.append(sum(hit.score >= third_best - 1e-6 for hit in hits) / 3)  # equal chunks tie
        return {"recall@3": float(np.mean(recalls)), "recomputed": statistics.mean(recomputed)}

    def leann_base(self, stored: bool) -> Path:
        return self.work / ("leann-stored" if stored else "leann") / "index.leann"

    def leann_recall_and_size(self, python: str) -> dict[str, Any]:
        """Both of leann's indexes are built from the very chunks and vectors that ours is."""
        chunks, queries = self.vectors()
        np.save(chunk_file := self.work / "chunks.npy", chunks)
        np.save(query_file := self.work / "queries.npy", queries)
        texts = list(self.readings.values())
        with leann_worker(python, self.work) as leann:
            pruned = leann.call("build", base=self.leann_base(False), texts=texts, stored=False, vectors=chunk_file)
            leann.call("build", base=self.leann_base(True), texts=texts, stored=True, vectors=chunk_file)
            leann.call("open", base=self.leann_base(True), stored=True)
            found = leann.call("nearest", vectors=query_file)
        cosines = queries @ chunks.T
        return {
            "recall@3": float(np.mean(np.take_along_axis(cosines, np.array(found), 1) >= np.sort(cosines)[:, -3:-2])),
            "vector bytes": pruned["vector bytes"],
            "share of float32": pruned["vector bytes"] / chunks.nbytes,
            "folder over text": pruned["all bytes"] / len(self.corpus.text[:].encode()),
        }


def _only_its_sections(document: Document) -> Document:
    """Blanks the rest of the text, so that every chunk keeps its start."""
    pieces, end = [], 0
    for section in document.sections:
        pieces += [" " * (section.start - end), document.text[section.start : section.end]]
        end = section.end
    return replace(document, text="".join(pieces))


def _page_bytes(path: Path) -> float:
    with closing(sqlite3.connect(path)) as db:
        try:
            return float(db.execute("SELECT total(pgsize) FROM dbstat WHERE name IN ('codes', 'edges')").fetchone()[0])
        except sqlite3.OperationalError:  # an SQLite built without dbstat
            return math.nan
