"""Checks that a library's tables are whole and agree with each other."""

from collections.abc import Iterator
from sqlite3 import Connection
from zlib import crc32

from edge_rag.index import keywords, uncoded
from edge_rag.index.code_pages import read_codes
from edge_rag.index.database import MOST_CHUNKS
from edge_rag.index.documents import Entry, check_ids, entries
from edge_rag.index.errors import Damage
from edge_rag.index.space import Space
from edge_rag.index.vectors import Vectors, graph_is_current


def problems(db: Connection) -> Iterator[str]:
    for (message,) in db.execute("PRAGMA integrity_check(10)"):
        if message != "ok":
            yield f"SQLite reports: {message}"
    for table in ("codes", "edges"):
        for page, checksum, data in db.execute(f"SELECT page, checksum, CAST(data AS BLOB) FROM {table}"):
            if crc32(data or b"") != checksum:
                yield f"Page {page} of the {table} fails its checksum."
    documents = entries(db)
    if (space := Space.read(db)) is None:
        if documents:
            yield "The record of the embedder is missing."
        return
    with_keywords = keywords.ids(db)
    for entry in documents:
        try:
            yield from _document_problems(db, space, entry, with_keywords)
        except Damage as damage:
            yield f"{entry.path} cannot be read: {damage.what} is damaged."

    vectors = Vectors()
    vectors.refresh(db, space)
    chunks = sum(entry.chunk_count for entry in documents)
    counts = {
        "codes": len(vectors.native) + (waiting := uncoded.count(db)),
        "hashes": db.execute("SELECT count(*) FROM hashes").fetchone()[0] + waiting,
        "keyword rows": len(with_keywords),
    }
    yield from (f"There are {count} {what} for {chunks} chunks." for what, count in counts.items() if count != chunks)
    if not _ids_add_up(db, documents):
        yield "Some chunk ids are lost or used twice."
    if graph_is_current(db) and chunks > 1:
        check_ids(db, max(entry.ids.stop for entry in documents))
        ids = (id for entry in documents if entry.chunk_count for id in entry.ids)
        if alone := sum(not vectors.native.neighbours(id) for id in ids):
            yield f"The graph lacks {alone} chunks."


def _document_problems(db: Connection, space: Space, entry: Entry, with_keywords: set[int]) -> Iterator[str]:
    query = "SELECT 1 FROM hashes WHERE hash = ? AND chunk = ?"
    waiting = set(uncoded.among(db, entry.ids))
    unindexed = sum(
        id not in with_keywords
        or not (id in waiting or db.execute(query, (space.hash(chunk.reading(entry.title, text)), id)).fetchone())
        for id, chunk, text in entry.chunks(db)
    )
    for block in entry.blocks(db):
        block.rows()  # raises if they are damaged
    last_bytes = read_codes(db, entry.first_chunk, entry.chunk_count, space.code_bytes)[:, -1]
    if unindexed or waiting != {id for id, byte in enumerate(last_bytes, entry.first_chunk) if not byte}:
        yield f"{entry.path} has chunks that are not indexed."


def _ids_add_up(db: Connection, documents: list[Entry]) -> bool:
    free = db.execute("SELECT first, first + count FROM free_ids").fetchall()
    spans = sorted([*free, *((entry.ids.start, entry.ids.stop) for entry in documents)])
    return [*(start for start, _ in spans), MOST_CHUNKS] == [0, *(end for _, end in spans)]
