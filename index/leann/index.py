"""A leann index behind the reading half of `Store`'s methods. leann ranks the vectors; the keywords are ours."""

import json
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

from edge_rag.index import ranking
from edge_rag.index.database import keywords_table
from edge_rag.index.filters import matcher
from edge_rag.index.keywords import scores as keyword_scores
from edge_rag.index.leann.files import LeannFiles
from edge_rag.index.leann.worker import Worker
from edge_rag.index.ranking import Ranked
from edge_rag.index.records import Filter, Hit, Listed, Locator, Mode, Passage, Reranker, Status, valid_unicode
from edge_rag.index.terms import terms
from edge_rag.index.workers import for_searching

# leann recomputes embeddings all along its walk, so asking it for more than its default width costs dearly.
_CANDIDATES = 64
# leann's scores need not be cosines. They are scaled to the range that the cosines of so many candidates usually span.
_COSINE_SPAN = 0.3


class LeannIndex:
    """Passages are numbered in the order of their file, and read from it as they are needed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = LeannFiles(path)
        self._ids = sorted(self._files.offsets, key=self._files.offsets.__getitem__)
        self._numbers = {id: number for number, id in enumerate(self._ids)}
        self._worker: Worker | None = None
        self._lock = threading.RLock()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
        if keywords := self.__dict__.pop("_keywords", None):
            keywords.close()

    def search(
        self,
        query: str,
        k: int = 5,
        *,
        mode: Mode = "hybrid",
        where: Filter | None = None,
        reranker: Reranker | None = None,
    ) -> list[Hit]:
        query = ranking.checked_query(query, k, mode)
        with self._lock, for_searching() as workers:
            return ranking.reranked(lambda count: self._search(query, count, mode, where), query, k, reranker, workers)

    def paths(self) -> list[str]:
        return sorted({passage.path for passage in self._passages(range(len(self._ids)))})

    def listed(self) -> list[Listed]:
        counts = Counter(passage.path for passage in self._passages(range(len(self._ids))))
        return [Listed(path, PureWindowsPath(path).name, "", None, counts[path]) for path in sorted(counts)]

    def passages(self, path: str) -> list[Passage]:
        return [passage for passage in self._passages(range(len(self._ids))) if passage.path == path]

    def text(self, path: str, start: int = 0, end: int | None = None) -> str | None:
        """The file's passages, which is all of it that leann keeps."""
        texts = [passage.text for passage in self.passages(path)]
        return "\n\n".join(texts)[start:end] if texts else None

    def status(self) -> Status:
        base = self._files.base
        sizes = {file.name: file.stat().st_size for file in base.parent.iterdir() if file.name.startswith(base.stem)}
        text = sizes.get(self._files.passages.name, 0)
        keywords = sizes.get(f"{base.name}.bm25.sqlite", 0)
        vectors = sizes.get(f"{base.stem}.index", 0)
        documents = len(self.paths())
        return Status(
            documents, len(self._ids), self._files.embedder, "graph", text, keywords, vectors, sum(sizes.values())
        )

    def _search(self, query: str, k: int, mode: Mode, where: Filter | None) -> list[Hit]:
        allowed = self._allowed(where) if where else b""
        if not query or not self._ids or (allowed and not any(allowed)):
            return []
        count = max(k, _CANDIDATES) if mode == "hybrid" else k
        keywords = keyword_scores(self._keywords, query, count, allowed) if mode != "vector" else {}
        vectors = self._nearest(query, count, k, allowed) if mode != "keyword" else {}
        if mode == "hybrid":
            span = max(vectors.values(), default=0) - min(vectors.values(), default=0)
            ranked = ranking.fuse(query, len(self._ids), vectors, _COSINE_SPAN / (span or 1), keywords, count)
        else:
            ranked = [Ranked(number, score) for number, score in (vectors or keywords).items()]
        ranked = ranked[:k]
        passages = self._passages(one.id for one in ranked)
        return [
            ranking.to_hit(passage, Ranked(one.id, one.score)) for passage, one in zip(passages, ranked, strict=True)
        ]

    def _nearest(self, query: str, count: int, least: int, allowed: bytes) -> dict[int, float]:
        """leann cannot filter as it searches, so ask for more until enough pass."""
        self._worker = self._worker or Worker(self._files)
        metric = self._files.meta.get("backend_kwargs", {}).get("distance_metric", "")
        sign = -1 if str(metric).lower() == "l2" else 1
        while True:
            try:
                found = self._worker.nearest(query, min(count, len(self._ids)))
            except BaseException:
                self.close()  # a reply may still be on its way
                raise
            scores = {self._numbers[id]: sign * score for id, score in found if id in self._numbers}
            scores = {number: score for number, score in scores.items() if not allowed or allowed[number]}
            if len(scores) >= least or count >= len(self._ids):
                return scores
            count *= 4

    def _allowed(self, where: Filter) -> bytes:
        allows = matcher(where)
        built = self._files.passages.stat().st_mtime
        paths = [passage.path for passage in self._passages(range(len(self._ids)))]
        verdicts = {
            path: allows(path, "", os.path.getmtime(path) if os.path.exists(path) else built) for path in set(paths)
        }
        return bytes(map(verdicts.__getitem__, paths))

    @cached_property
    def _keywords(self) -> sqlite3.Connection:
        db = sqlite3.connect("", check_same_thread=False)  # a temporary file, once it outgrows the cache
        db.execute(keywords_table("keywords"))
        rows = enumerate(" ".join(terms(passage.text)) for passage in self._passages(range(len(self._ids))))
        with db:
            db.executemany("INSERT INTO keywords (rowid, terms) VALUES (?, ?)", rows)
        return db

    def _passages(self, numbers: Iterable[int]) -> Iterator[Passage]:
        try:
            with self._files.passages.open("rb") as file:
                for number in numbers:
                    file.seek(self._files.offsets[self._ids[number]])
                    yield self._passage(json.loads(file.readline()))
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise self._files.damaged(error) from error

    def _passage(self, record: dict[str, Any]) -> Passage:
        facts = record.get("metadata") or {}
        path = facts.get("file_path") or facts.get("source") or facts.get("file_name") or self._files.passages
        page = str(facts.get("page_label") or facts.get("page") or "")
        text = valid_unicode(record["text"])
        locator = Locator(page=int(page) if page.isdecimal() else None, id=str(record["id"]))
        return Passage(str(path), valid_unicode(str(facts.get("title") or "")), text, 0, len(text), locator)
