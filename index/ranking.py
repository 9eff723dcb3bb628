"""What any search shares: the query's checks, BM25, the fusion of two rankings, and reranking."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from sqlite3 import Connection

from edge_rag.index.coding import valid_unicode
from edge_rag.index.errors import IndexFault
from edge_rag.index.languages import is_foreign
from edge_rag.index.records import Hit, Passage, Reranker
from edge_rag.index.terms import match_expression

# No embedder reads more, and the keywords of so much say nothing.
_LONGEST_QUERY = 8192
VECTOR_WEIGHT = 0.5
FOREIGN_VECTOR_WEIGHT = 0.1
_RERANKED = 10
_FIRST_STAGE_WEIGHT = 4.0


@dataclass(frozen=True, slots=True)
class Ranked:
    id: int
    score: float
    similarity: float | None = None


def checked_query(query: str, k: int, mode: str) -> str:
    if mode not in ("hybrid", "vector", "keyword"):
        raise IndexFault(f"There is no search mode {mode!r}. Choose hybrid, vector or keyword.")
    if k < 1:
        raise IndexFault(f"Cannot return {k} hits. Ask for at least one.")
    return valid_unicode(query.strip()[:_LONGEST_QUERY])


def keyword_scores(db: Connection, query: str, count: int, allowed: bytes) -> dict[int, float]:
    if not (expression := match_expression(query)):
        return {}
    rows = db.execute(
        "SELECT rowid, -bm25(keywords) AS score FROM keywords WHERE keywords MATCH :expression"
        " AND (length(:allowed) = 0 OR substr(:allowed, rowid + 1, 1) = x'01') ORDER BY score DESC, rowid LIMIT :count",
        {"expression": expression, "allowed": allowed, "count": min(count, 1 << 31)},
    )
    return dict(rows)


def fuse(
    estimates: dict[int, float], floor: float, keywords: dict[int, float], count: int, weight: float
) -> list[Ranked]:
    """Adds the two scores, each scaled to run from 0 for the last of its own candidates to 1 for the first."""
    span = max(estimates.values(), default=0) - floor or 1
    least = min(keywords.values()) if len(keywords) == count else 0
    keyword_span = max(keywords.values(), default=0) - least or 1
    ranked = [
        Ranked(
            id,
            weight * max(estimate - floor, 0) / span + (1 - weight) * (keywords.get(id, least) - least) / keyword_span,
            estimate,
        )
        for id, estimate in estimates.items()
    ]
    return sorted(ranked, key=lambda one: -one.score)


def to_hit(passage: Passage, ranked: Ranked) -> Hit:
    values = {field.name: getattr(passage, field.name) for field in fields(Passage)}
    return Hit(**values, score=ranked.score, similarity=ranked.similarity)


def reranked(
    find: Callable[[int], list[Hit]], query: str, k: int, reranker: Reranker | None, workers: Executor
) -> list[Hit]:
    """The best `k` of what `find` returns. An English reranker would spoil the order for another language."""
    if reranker is None or (reranker.english_only and is_foreign(query)):
        return find(k)
    hits = find(max(k, _RERANKED))

    def judge(hit: Hit) -> float:
        heading = " > ".join(name for name in (hit.title, *hit.locator.headings) if not hit.text.startswith(name))
        return reranker.relevance(query, f"{heading}\n{hit.text}")

    best = max((abs(hit.score) for hit in hits), default=0) or 1
    judged = [
        replace(hit, score=relevance + _FIRST_STAGE_WEIGHT * hit.score / best, relevance=relevance)
        for hit, relevance in zip(hits, workers.map(judge, hits), strict=True)
    ]
    return sorted(judged, key=lambda hit: -hit.score)[:k]
