"""Ranks chunks by keywords, by vectors or by both."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import lru_cache, partial
from sqlite3 import Connection

import numpy as np

from edge_rag.index import uncoded
from edge_rag.index.blocks import block_of
from edge_rag.index.database import Database, from_column
from edge_rag.index.definitions import defining
from edge_rag.index.documents import check_ids, fetch
from edge_rag.index.errors import decoding
from edge_rag.index.filters import matcher
from edge_rag.index.keywords import has_every_term
from edge_rag.index.keywords import scores as keyword_scores
from edge_rag.index.languages import is_foreign
from edge_rag.index.naming import common_folder, named, short_name
from edge_rag.index.quantizer import Floats, Probe
from edge_rag.index.ranking import Ranked, fuse, to_hit
from edge_rag.index.records import Embedder, Filter, Hit, Mode
from edge_rag.index.space import Space
from edge_rag.index.spelling import corrected
from edge_rag.index.vectors import Vectors

CANDIDATES = 100
_CACHED_EMBEDDINGS = 2048
# A candidate is in doubt while its estimate is within this many standard deviations of the k-th best cosine.
_DOUBT = 1.6
_RECOMPUTED_AT_ONCE = 4
_MOST_DOUBTS = 64
_MOST_JOINED = 3
# How far an English embedder's cosines count, for a query in another language.
_FOREIGN_QUERY_WEIGHT = 0.25
# For a document that the query names: what it gains, in cosine; and how far the whole query orders its chunks.
_NAME_GAIN = 0.2
_WHOLE_QUERY_WEIGHT = 0.3
# A document's opening says who, when and what, seldom in the words that ask for those.
_OPENING_GAIN = 0.07
# By how much, in cosine, the one definition of a name leads its uses.
_DEFINITION_GAIN = 0.3
_MOST_TRANSLATED = 5
# Of the chunks that have no code yet, so many are embedded for a search.
_EMBEDDED_ON_DEMAND = 24


def decide(
    vectors: Vectors, probe: Probe, k: int, cosines: Callable[[list[int]], list[float]], allowed: bytes = b""
) -> list[Ranked]:
    """Recomputes the codes' candidates, a batch at a time, until none that is left could well be among the best."""
    found = vectors.nearest(probe, k + _MOST_DOUBTS, allowed)
    exact: list[Ranked] = []
    batch = [id for id, _ in found[:k]]
    while batch:
        exact += (Ranked(id, cosine, cosine) for id, cosine in zip(batch, cosines(batch), strict=True))
        exact.sort(key=lambda one: -one.score)
        bar = exact[:k][-1].score - _DOUBT * probe.error
        batch = [id for id, estimate in found[len(exact) :][:_RECOMPUTED_AT_ONCE] if estimate > bar]
    return exact[:k]


class Searcher:
    """`embedder_for` returns the embedder of a space, once it has been verified."""

    def __init__(self, database: Database, embedder_for: Callable[[Space], Embedder], workers: Executor) -> None:
        self._database, self._embedder_for, self._workers = database, embedder_for, workers
        self._vectors = Vectors()
        self._space: Space | None = None
        # Held from before a snapshot is taken, so that the codes in memory are those of the snapshot.
        self._lock = threading.Lock()
        self.recompute = lru_cache(_CACHED_EMBEDDINGS)(self._recompute)

    def search(self, query: str, k: int, mode: Mode, where: Filter | None) -> list[Hit]:
        with self._lock, self._database.reading() as db:
            space = Space.read(db)
            allowed = _allowed(db, where)
            if space is None or allowed is None or not query:
                return []
            if space != self._space:
                self._space = space  # the one in hand has its quantizer ready
            if mode == "keyword":
                ranked = [Ranked(*row) for row in keyword_scores(db, query, k, allowed).items()]
            else:
                ranked = self.by_vector(db, self._space, query, k, mode, allowed)
            if mode == "hybrid":
                ranked = _with_definitions(db, query, allowed, ranked)
                hits = _joined_hits(db, self._with_named(db, self._space, query, k, allowed, ranked), k)
            else:
                hits = [to_hit(fetch(db, one.id)[0], one) for one in ranked]
            common = common_folder(db)
            return [replace(hit, name=short_name(hit.path, common)) for hit in hits]

    def corrected(self, query: str) -> str:
        with self._database.reading() as db:
            space = Space.read(db)
            return corrected(db, query, self._embedder_for(space)) if space and query else query

    def forget(self) -> None:
        """Give back the memory of the codes and of the recomputed embeddings."""
        with self._lock:
            self._vectors, self._space = Vectors(), None
            self.recompute.cache_clear()

    def by_vector(self, db: Connection, space: Space, query: str, k: int, mode: Mode, allowed: bytes) -> list[Ranked]:
        vector = self._embedder_for(space).embed_query(query)
        probe = space.quantizer.probe(vector)
        self._vectors.refresh(db, space)

        def cosines(ids: list[int]) -> list[float]:
            readings = [fetch(db, id)[1] for id in ids]
            return [float(other @ vector) for other in self._workers.map(partial(self.recompute, space), readings)]

        count, on_demand = max(k, CANDIDATES), max(k, _EMBEDDED_ON_DEMAND)
        spare = uncoded.first(db, on_demand, allowed)
        keywords = keyword_scores(db, query, count, allowed) if spare or mode == "hybrid" else {}
        # Those with the query's words come first. Any others make up the number, so that a search finds `k`.
        waiting = dict.fromkeys((*uncoded.among(db, keywords), *spare))
        exact = dict(zip(chosen := list(waiting)[:on_demand], cosines(chosen), strict=True))
        if mode == "vector":
            embedded = {id: Ranked(id, cosine, cosine) for id, cosine in exact.items()}
            return _merged(embedded, decide(self._vectors, probe, k, cosines, allowed))[:k]
        estimates = dict(self._vectors.nearest(probe, count, allowed)) | exact
        coded = [id for id in keywords if id not in waiting]
        estimates |= zip(coded, self._vectors.estimates(probe, coded), strict=True)
        weight = _FOREIGN_QUERY_WEIGHT if space.english_only and is_foreign(query) else 1
        chunks = len(self._vectors.native) + uncoded.count(db)
        ranked = fuse(query, chunks, estimates, weight / probe.spread, keywords, count)
        return ranked if space.english_only else _across_languages(db, query, ranked)

    def _with_named(
        self, db: Connection, space: Space, query: str, k: int, allowed: bytes, ranked: list[Ranked]
    ) -> list[Ranked]:
        """The chunks of the documents that the query names are ordered mostly by the rest of it.

        They start from the score of their best for the whole query, so a name met in passing buries nothing else.
        """
        if not ranked or not (naming := named(db, query, allowed)):
            return ranked
        check_ids(db, end := max(ids.stop for ids in naming.weights))
        weights = np.zeros(end)
        for ids, weight in naming.weights.items():
            weights[ids.start : ids.stop] = weight
        within = self.by_vector(db, space, naming.rest, k, "hybrid", (weights > 0).tobytes())
        within = _with_definitions(db, query, (weights > 0).tobytes(), within)
        whole = {one.id: one.score for one in ranked if one.id < end and weights[one.id]}
        least = ranked[-1].score
        shift = max(whole.values(), default=least) - max((one.score for one in within), default=0)
        raised, firsts = {}, {ids.start for ids in naming.weights}
        for one in within:
            opening = _OPENING_GAIN * (one.id in firsts)
            score = (
                opening
                + (1 - _WHOLE_QUERY_WEIGHT) * (one.score + shift)
                + _WHOLE_QUERY_WEIGHT * whole.get(one.id, least)
            )
            raised[one.id] = Ranked(one.id, score + _NAME_GAIN * float(weights[one.id]), one.similarity, is_named=True)
        return _merged(raised, ranked)

    def _recompute(self, space: Space, reading: str) -> Floats:
        return self._embedder_for(space).embed_passage(reading)


def _across_languages(db: Connection, query: str, ranked: list[Ranked]) -> list[Ranked]:
    """A chunk in another language than the query cannot match its words. It keeps the place that its vector earns.

    It does not pass a best chunk that has all of those words.
    """
    peers = ranked[1:] if ranked and has_every_term(db, ranked[0].id, query) else ranked
    nearest = sorted(ranked, key=lambda one: -(one.similarity or 0))[:_MOST_TRANSLATED]
    raised = {
        one.id: replace(one, score=peer.score)
        for one, peer in zip(nearest, peers, strict=False)
        if one.score < peer.score and is_foreign(fetch(db, one.id)[0].text) != is_foreign(query)
    }
    return _merged(raised, ranked)


def _with_definitions(db: Connection, query: str, allowed: bytes, ranked: list[Ranked]) -> list[Ranked]:
    if not ranked:
        return ranked
    held = {one.id: one for one in ranked}
    raised = {}
    for id, share in defining(db, query, allowed).items():
        one = held.get(id, Ranked(id, ranked[-1].score))
        raised[id] = replace(one, score=one.score + share * (ranked[0].score - one.score + _DEFINITION_GAIN))
    return _merged(raised, ranked)


def _merged(changed: dict[int, Ranked], ranked: list[Ranked]) -> list[Ranked]:
    """Of two with the same score, the changed one comes first."""
    return sorted((*changed.values(), *(one for one in ranked if one.id not in changed)), key=lambda one: -one.score)


def _allowed(db: Connection, where: Filter | None) -> bytes | None:
    """A byte for each chunk id; empty where all are allowed, and None where none is."""
    if where is None or where == Filter():
        return b""
    allows = matcher(where)
    rows = db.execute("SELECT path, format, mtime_ns, first_chunk, first_chunk + chunks FROM documents")
    with decoding("the record of a file"):
        spans = [(start, end) for path, format, ns, start, end in rows if allows(from_column(path), format, ns / 1e9)]
        check_ids(db, length := max((end for _, end in spans), default=0))
        mask = np.zeros(length, np.uint8)
        for start, end in spans:
            mask[start:end] = 1
    return mask.tobytes() if mask.any() else None


def _joined_hits(db: Connection, ranked: list[Ranked], k: int) -> list[Hit]:
    """Neighbouring chunks of one record make one hit, so that a record cut in two does not take two places.

    So do copies of a passage: the best stands for them all.
    """
    found: list[tuple[range, Hit]] = []
    places: dict[tuple[object, ...], int] = {}
    for one in ranked:
        hit = to_hit(fetch(db, one.id)[0], one)
        if (original := places.get(said := (hit.title, hit.locator.headings, *hit.text.split()))) is not None:
            ids, held = found[original]
            if hit.path not in (held.path, *held.copies):
                found[original] = ids, replace(held, copies=(*held.copies, hit.path))
            continue
        if len(found) == k:
            break
        for place, (ids, held) in enumerate(found if hit.locator.id is not None else ()):
            same_record = (held.path, held.locator.id) == (hit.path, hit.locator.id)
            if same_record and one.id in (ids.start - 1, ids.stop) and len(ids) < _MOST_JOINED:
                first, second = (held, hit) if one.id == ids.stop else (hit, held)
                seam = one.id - 1 if one.id == ids.stop else one.id
                text = first.text + block_of(db, seam).text_after(seam) + second.text
                locator = replace(first.locator, last_line=second.locator.last_line, last_row=second.locator.last_row)
                joined = replace(held, text=text, start=first.start, end=second.end, locator=locator)
                found[place] = (range(min(ids.start, one.id), max(ids.stop, one.id + 1)), joined)
                break
        else:
            places[said] = len(found)
            found.append((range(one.id, one.id + 1), hit))
    return [hit for _, hit in found]
