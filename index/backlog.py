"""Gives their codes to the chunks that were stored without, a batch to a transaction."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import groupby
from sqlite3 import Connection

import numpy as np

from edge_rag.index import uncoded
from edge_rag.index.blocks import block_of
from edge_rag.index.code_pages import write_codes
from edge_rag.index.coding import code_of
from edge_rag.index.database import Database, setting
from edge_rag.index.documents import entry_of, known_code
from edge_rag.index.errors import IndexFault
from edge_rag.index.records import Embedder, Progress
from edge_rag.index.space import Space

# A kill loses at most so many embeddings.
_BATCH = 256


def embed_backlog(
    database: Database, space: Space, embedder: Embedder, workers: Executor, progress: Progress | None
) -> int:
    """Returns how many texts were embedded. Raising from `progress` cancels, and keeps the embedding done."""
    embedded = done = total = 0
    while True:
        with database.reading() as db:
            if not (ids := uncoded.first(db, _BATCH)) or Space.read(db) != space:
                return embedded
            generation, total = setting(db, "generation", 0), max(total, done + uncoded.count(db))
            hashes: list[int] = []
            codes: dict[int, bytes] = {}
            futures: dict[int, Future[bytes]] = {}
            for reading in _readings(db, ids):
                hashes.append(hash := space.hash(reading))
                if code := known_code(db, space, hash):
                    codes[hash] = code
                elif hash not in futures:
                    futures[hash] = workers.submit(code_of, space, embedder, reading)
        finished: list[tuple[int, int, bytes]] = []
        try:
            for id, hash in zip(ids, hashes, strict=True):
                finished.append((id, hash, codes.get(hash) or futures[hash].result()))
                if progress:
                    progress(done + len(finished), total)
        except BaseException:
            for future in futures.values():
                future.cancel()
            with suppress(IndexFault, OSError):
                _save(database, generation, finished)
            raise
        done += _save(database, generation, finished)
        embedded += len(futures)


def _readings(db: Connection, ids: list[int]) -> Iterator[str]:
    """A block is decoded once for all of its chunks."""
    block = None
    for id in ids:
        if block is None or id not in block.ids:
            block, title = block_of(db, id), entry_of(db, id).title
        chunk, text = block.chunk(id)
        yield chunk.reading(title, text)


def _save(database: Database, generation: int, finished: list[tuple[int, int, bytes]]) -> int:
    """Each is an id, a hash and a code. None is saved after another writer's turn: the ids may be other chunks' now."""
    with database.writing() as db:
        if setting(db, "generation", 0) != generation:
            return 0
        db.executemany("INSERT INTO hashes VALUES (?, ?)", ((hash, id) for id, hash, _ in finished))
        for _, consecutive in groupby(enumerate(finished), lambda pair: pair[1][0] - pair[0]):
            ids, _hashes, codes = zip(*(one for _, one in consecutive), strict=True)
            write_codes(db, ids[0], np.frombuffer(b"".join(codes), np.uint8).reshape(len(ids), -1))
            uncoded.discard(db, range(ids[0], ids[-1] + 1))
    return len(finished)
