"""Retrieval data sets in the BEIR layout, and models that remember their answers between runs."""

import csv
import gzip
import hashlib
import json
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import FOLDER
from edge_rag.index.records import Document, Embedder, Locator, Reranker, Section, Stamp
from edge_rag.models import search_models

Floats = NDArray[np.float32]

# What leann is given, in its int8 form.
MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Query:
    text: str
    relevant: frozenset[str]


def records_in(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    plain = folder / f"{name}.jsonl"
    with plain.open("rb") if plain.exists() else gzip.open(f"{plain}.gz") as lines:
        yield from map(json.loads, lines)


def read_corpus(folder: Path) -> Document:
    """`corpus.jsonl[.gz]` as one document, with a section for each record."""
    texts, sections, start = [], [], 0
    for record in records_in(folder, "corpus"):
        title = record.get("title") or ""
        texts.append(f"{title}\n{record['text']}".strip())
        sections.append(Section(start, start + len(texts[-1]), Locator(id=str(record["_id"])), title))
        start += len(texts[-1]) + 2
    return Document(Stamp("corpus.jsonl", "jsonl", start, 0, ""), "\n\n".join(texts), sections)


def read_queries(folder: Path) -> list[Query]:
    """The queries that have judgements, in their own `relevant` field or in `qrels/test.tsv`."""
    judged: dict[str, set[str]] = {}
    if (qrels := folder / "qrels" / "test.tsv").exists():
        for row in csv.DictReader(qrels.read_text().splitlines(), delimiter="\t"):
            if float(row["score"]) > 0:
                judged.setdefault(row["query-id"], set()).add(row["corpus-id"])
    queries = (
        Query(record["text"], frozenset(record.get("relevant") or judged.get(str(record["_id"]), ())))
        for record in records_in(folder, "queries")
    )
    return [query for query in queries if query.relevant]


@cache
def named_embedder(name: str | None = None) -> Embedder:
    return search_models.load_embedder(search_models.embedder_name(name), offline=False, progress=None)


class _Memory:
    """Runs a model once for each input, over all runs. It serves the measures of quality, never those of time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        FOLDER.mkdir(exist_ok=True)
        self._db = sqlite3.connect(FOLDER / "embeddings.db", 60, isolation_level=None, check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
            "CREATE TABLE IF NOT EXISTS vectors(key BLOB PRIMARY KEY, vector BLOB)"
        )

    def recall(self, question: Sequence[str], answer: Callable[[], Floats]) -> Floats:
        key = hashlib.sha256("\n".join(question).encode()).digest()[:16]
        with self._lock:
            row = self._db.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()
        if row:
            return np.frombuffer(row[0], np.float32)
        vector = answer()
        with self._lock:
            self._db.execute("INSERT OR IGNORE INTO vectors VALUES (?, ?)", (key, vector.tobytes()))
        return vector


class RememberingEmbedder(_Memory):
    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.name, self.window, self.english_only = embedder.name, embedder.window, embedder.english_only
        self._embedder = embedder

    def token_starts(self, text: str) -> Sequence[int]:
        return self._embedder.token_starts(text)

    def embed_passage(self, text: str) -> Floats:
        return self.recall((self.name, "passage", text), lambda: self._embedder.embed_passage(text))

    def embed_query(self, text: str) -> Floats:
        return self.recall((self.name, "query", text), lambda: self._embedder.embed_query(text))


class RememberingReranker(_Memory):
    def __init__(self, reranker: Reranker) -> None:
        super().__init__()
        self.english_only = reranker.english_only
        self._reranker = reranker

    def relevance(self, query: str, passage: str) -> float:
        def answer() -> Floats:
            return np.array([self._reranker.relevance(query, passage)], np.float32)

        return float(self.recall(("reranker", query, passage), answer)[0])
