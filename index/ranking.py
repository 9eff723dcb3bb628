"""What any search shares: the query's checks, the fusion of two rankings, and reranking."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace

from edge_rag.index.errors import IndexFault
from edge_rag.index.keywords import idf
from edge_rag.index.languages import is_foreign
from edge_rag.index.records import Hit, Passage, Reranker, valid_unicode
from edge_rag.index.terms import query_terms

# No embedder reads more, and the keywords of so much say nothing.
_LONGEST_QUERY = 8192
# In cosine, the worth of matching one very rare term. It is more in a short query, such as a name or a part number.
_RARE_MATCH = 0.27
_RARE_MATCHES_OF_ALL_TERMS = 0.85
_RERANKED = 10
# In logits, for the whole of the best hit's score. The reranker alone orders clauses and notes worse than with it.
_FIRST_STAGE_WEIGHT = 16.0


@dataclass(frozen=True, slots=True)
class Ranked:
    id: int
    score: float
    similarity: float | None = None
    is_named: bool = False


def checked_query(query: str, k: int, mode: str) -> str:
    if mode not in ("hybrid", "vector", "keyword"):
        raise IndexFault(f"There is no search mode {mode!r}. Choose hybrid, vector or keyword.")
    if k < 1:
        raise IndexFault(f"Cannot return {k} hits. Ask for at least one.")
    return valid_unicode(query.strip()[:_LONGEST_QUERY])


def fuse(
    query: str, chunks: int, vectors: dict[int, float], vector_weight: float, keywords: dict[int, float], count: int
) -> list[Ranked]:
    """Adds cosine and BM25, of which there are up to `count`. A chunk that one of them lacks is as good as its last.

    Neither is scaled by its best hit, which would make a weak match as strong as a good one. BM25 is counted in
    matches of a term that only one chunk has, so that a library's size does not shift the balance.
    """
    terms = max(len(query_terms(query)), 1)
    keyword_weight = max(_RARE_MATCH, _RARE_MATCHES_OF_ALL_TERMS / terms) / idf(chunks, 1)
    least_vector = min(vectors.values(), default=0)
    least_keyword = min(keywords.values()) if len(keywords) == count else 0
    scores = {
        id: vector_weight * vectors.get(id, least_vector) + keyword_weight * keywords.get(id, least_keyword)
        for id in vectors | keywords
    }
    return [Ranked(id, scores[id], vectors.get(id)) for id in sorted(scores, key=lambda id: -scores[id])]


def to_hit(passage: Passage, ranked: Ranked) -> Hit:
    values = {field.name: getattr(passage, field.name) for field in fields(Passage)}
    return Hit(**values, score=ranked.score, similarity=ranked.similarity, is_named=ranked.is_named)


def in_words(name: str) -> str:
    """A file's name as the reranker reads it, before a passage of a document that the query names."""
    return re.sub("[_/]", " ", os.path.splitext(name)[0])


def reranked(
    find: Callable[[int], list[Hit]], query: str, k: int, reranker: Reranker | None, workers: Executor
) -> list[Hit]:
    """The best `k` of what `find` returns.

    An English reranker would bury whatever is in another language. Such a hit keeps its place, and has no relevance.
    """
    if reranker is None or (reranker.english_only and is_foreign(query)):
        return find(k)
    hits = find(max(k, _RERANKED))

    def judge(hit: Hit) -> float:
        heading = " > ".join(name for name in (hit.title, *hit.locator.headings) if not hit.text.startswith(name))
        return reranker.relevance(query, f"{in_words(hit.name)}\n" * hit.is_named + f"{heading}\n{hit.text}")

    readable = {at: hit for at, hit in enumerate(hits) if not (reranker.english_only and is_foreign(hit.text))}
    best = max((abs(hit.score) for hit in hits), default=0) or 1
    judged = [
        replace(hit, score=relevance + _FIRST_STAGE_WEIGHT * hit.score / best, relevance=relevance)
        for hit, relevance in zip(readable.values(), workers.map(judge, readable.values()), strict=True)
    ]
    judged.sort(key=lambda hit: -hit.score)
    for at, hit in enumerate(hits):
        if at not in readable:
            judged.insert(at, replace(hit, score=judged[max(at - 1, 0)].score) if readable else hit)
    return judged[:k]
