"""Moves a library to another embedder: the slow part beside the old index, then the change in one transaction."""

from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from edge_rag.index import documents
from edge_rag.index.chunking import Chunk, cut
from edge_rag.index.coding import Coder
from edge_rag.index.database import Database
from edge_rag.index.errors import IndexFault
from edge_rag.index.records import Document, Embedder, Progress
from edge_rag.index.space import Space
from edge_rag.index.spool import Scratch, Spool
from edge_rag.index.vectors import drop_graph


def reindex(database: Database, embedder: Embedder, workers: Executor, progress: Progress | None) -> Space:
    space = Space.of(embedder)
    _embed_spares(database, Coder(database, space, embedder, workers), progress)
    with database.writing() as db:
        _change_over(db, space, embedder, database.path.parent)
    return space


def _changed_meanwhile() -> IndexFault:
    return IndexFault("The library changed while it was being reindexed. Run the command again: it will resume.")


def _embed_spares(database: Database, coder: Coder, progress: Progress | None) -> None:
    with database.reading() as db:
        entries = documents.entries(db)
    total = sum(entry.chunk_count for entry in entries)
    finished = done = reported = 0

    def stored() -> Iterator[Document]:
        for entry in entries:
            with database.reading() as db:
                if documents.entry_at(db, entry.path) != entry:
                    raise _changed_meanwhile()
                document = entry.document(db, Scratch(database.path.parent))
            yield document

    def report(chunks: int, expected: int) -> None:
        nonlocal reported
        reported = max(reported, done + entries[finished].chunk_count * chunks // max(expected, 1))
        if progress:
            progress(reported, total)

    for _ in coder.code(stored(), report, save_all=True):
        done += entries[finished].chunk_count
        finished += 1


def _change_over(db: Connection, space: Space, embedder: Embedder, folder: Path) -> None:
    if (old := Space.read(db)) is None or old.axis != space.axis:
        db.execute("DELETE FROM hashes")
        db.execute("DELETE FROM codes")
    drop_graph(db)
    space.write(db)
    for entry in documents.entries(db):
        document = entry.document(db, scratch := Scratch(folder))
        chunks = Spool[Chunk](scratch)
        chunks.extend(cut(document, embedder, space.window))
        codes = np.empty((len(chunks), space.code_bytes), np.uint8)
        for row, chunk in zip(codes, chunks, strict=True):
            reading = chunk.reading(document.title, document.text[chunk.start : chunk.end])
            if (code := documents.known_code(db, space, space.hash(reading))) is None:
                raise _changed_meanwhile()
            row[:] = np.frombuffer(code, np.uint8)
        documents.write(db, space, document, chunks, codes)
    db.execute("DELETE FROM spare_codes")
