"""Reads a document into the cache's base, evicting rows as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from edge_rag.runtime.backends.base import Backend
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.kv import scoring
from edge_rag.runtime.kv.adapter import Adapter
from edge_rag.runtime.kv.cache import span
from edge_rag.runtime.kv.restore_pass import append_restore_rows

SCORERS = ("kvzip+", "kvzip", "keys", "recent")
CHUNK_TOKENS = 512  # repeated at once
FEWEST_ROWS = 24
_REQUEST_TOKENS = 64  # at most, before a chunk's repetition; restore tokens use the same room
_CONVERSATION_TOKENS = 1024


@dataclass(frozen=True)
class Recipe:
    """With the model and the tokens, this decides every value of the result."""

    rows: int  # the mean over the heads, with the restore tokens'
    ends: tuple[int, ...]  # of the blocks; rows are evicted after each
    scorer: str = ""  # none, if every row is kept
    chunk_tokens: int = 0
    adapter: Adapter | None = None

    @property
    def kept(self) -> float:
        return self.rows / self.ends[-1]

    @property
    def shift(self) -> int:
        return len(self.adapter.embeddings) if self.adapter else 0

    @property
    def key(self) -> tuple[object, ...]:
        return self.rows, self.ends, self.scorer, self.chunk_tokens, self.adapter and self.adapter.digest


def conversation_room(context: int) -> int:
    """The tokens that a document must leave for questions and answers."""
    return min(_CONVERSATION_TOKENS, context // 4)


def plan(tokens: int, rows: int, budget: int, scorer: str, adapters: Sequence[Adapter]) -> Recipe | None:
    """Keep a mean of `rows` in each head, or as many as a `budget` of rows allows. None if that is too few."""
    rows = min(max(rows, FEWEST_ROWS), tokens, budget - conversation_room(budget))
    if rows == tokens:
        return Recipe(rows, (tokens,))
    usable = budget - budget // 16  # the rest pays for the scores
    chunk_tokens = min(CHUNK_TOKENS, usable // 7)
    at_once = usable - chunk_tokens - _REQUEST_TOKENS
    if tokens > at_once:
        rows = min(rows, at_once * 3 // 4)
    if rows < FEWEST_ROWS:
        return None
    ends = [tokens]
    if tokens > at_once:
        # As few blocks as will do, and no short one: a softmax over few rows would overrate each of them.
        later = -(-(tokens - at_once) // (at_once - rows))
        first = min(at_once, rows + (tokens - rows) // (later + 1) + later)
        ends = np.linspace(first, tokens, later + 1).astype(int).tolist()
    adapter = next((each for each in adapters if each.helps(scorer, (rows - 0.5) / tokens)), None)
    return Recipe(rows, tuple(ends), scorer, chunk_tokens, adapter)


def read_document(
    engine: NativeEngine,
    backend: Backend,
    tokens: Sequence[int],
    recipe: Recipe,
    repetition: scoring.Repetition,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Earlier blocks' rows keep their scores and compete with each new block's, so memory and time a token are bounded.

    `progress` counts the tokens run, repeated ones included. If it raises, the cache is left empty.
    """
    passes = 2 if recipe.scorer.startswith("kvzip") else 1

    def watch(done: int, count: int) -> Watch | None:
        return (lambda share: progress(done + int(share * count), passes * len(tokens))) if progress else None

    scores = [np.empty(0, np.float32)] * backend.cache.count
    engine.truncate(0)
    backend.cache.clear()  # pages that earlier prompts filled would count against the budget
    try:
        for first, end in pairwise((0, *recipe.ends)):
            backend.cache.reserve(first, end - first + recipe.chunk_tokens + _REQUEST_TOKENS * bool(recipe.scorer))
            engine.extend(tokens[first:end], 0, watch(passes * first, end - first))
            if not recipe.scorer:
                evict(backend, [span(0, end)] * backend.cache.count, end)
                engine.mark(lasting=True)
                break
            block = score(backend, tokens[:end], first, recipe, repetition, watch(first + end, end - first))
            scores = [np.concatenate(pair) for pair in zip(scores, block, strict=True)]
            del block
            adapter = recipe.adapter if end == len(tokens) else None
            if adapter:
                append_restore_rows(backend, adapter, end)
            restored = recipe.shift if adapter else 0
            kept = scoring.best_rows(scores, backend.cache.count * (recipe.rows - restored))
            evict(backend, kept, end, restored)
            engine.mark(lasting=True)
            scores = [each[rows] for each, rows in zip(scores, kept, strict=True)]
        if progress:
            progress(passes * len(tokens), passes * len(tokens))
    except BaseException:
        engine.truncate(0)
        raise


def score(
    backend: Backend,
    tokens: Sequence[int],
    first: int,
    recipe: Recipe,
    repetition: scoring.Repetition,
    watch: Watch | None = None,
) -> scoring.Floats:
    if recipe.scorer.startswith("kvzip"):
        return scoring.kvzip_scores(backend, tokens, first, repetition, recipe.chunk_tokens, [recipe.scorer], watch)[0]
    return (scoring.key_scores if recipe.scorer == "keys" else scoring.recency_scores)(backend, first, len(tokens))


def evict(backend: Backend, kept: Sequence[np.typing.NDArray[np.int32]], tokens: int, restored: int = 0) -> None:
    """Make a base of the first `tokens`, from each head's `kept` rows and the `restored` ones that follow them all."""
    cache = backend.cache
    ends = cache.lengths(tokens).ravel().tolist()
    rows = [np.concatenate([some, span(end, end + restored)]) for some, end in zip(kept, ends, strict=True)]
    cache.evict(rows, tokens, restored)
