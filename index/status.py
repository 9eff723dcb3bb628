"""What a library says of itself: its counts, its sizes and its language."""

from sqlite3 import Connection

from edge_rag.index import keywords, uncoded
from edge_rag.index.database import MOST_CHUNKS
from edge_rag.index.errors import Damage
from edge_rag.index.records import Status
from edge_rag.index.space import Space
from edge_rag.index.vectors import graph_is_current

_FOREIGN_SHARE_WORTH_A_NOTICE = 0.2


def read(db: Connection) -> Status:
    def size(table: str) -> int:
        return int(db.execute(f"SELECT total(length(data)) FROM {table}").fetchone()[0])

    space = Space.read(db)
    pages, page_size = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
    return Status(
        *counts(db),
        embedder=space.name if space else None,
        index="graph" if graph_is_current(db) else "scan",
        text_bytes=size("blocks"),
        keyword_bytes=keywords.size(db),
        vector_bytes=size("codes") + size("edges"),
        total_bytes=pages * page_size,
    )


def counts(db: Connection) -> tuple[int, int]:
    """Of documents and of chunks."""
    count, chunks = db.execute("SELECT count(*), total(chunks) FROM documents").fetchone()
    if not 0 <= chunks <= MOST_CHUNKS:
        raise Damage("the count of its chunks")
    return count, int(chunks)


def language_notice(db: Connection) -> str | None:
    space = Space.read(db)
    share = db.execute("SELECT total(foreign_chunks) / max(total(chunks), 1) FROM documents").fetchone()[0]
    if not space or not space.english_only or share < _FOREIGN_SHARE_WORTH_A_NOTICE:
        return None
    return (
        f"About {share:.0%} of this library is not in English, the only language of its embedder, so that part is "
        "found by its words and not by its meaning. `edge-rag reindex --embedder default` changes that."
    )


def embedding_notice(db: Connection) -> str | None:
    if not (waiting := uncoded.count(db)):
        return None
    chunks = counts(db)[1]
    return (
        f"So far {chunks - waiting:,} of the library's {chunks:,} passages are embedded. The rest are found by their "
        "words, and may be missed if put differently, until an ingestion finishes."
    )
