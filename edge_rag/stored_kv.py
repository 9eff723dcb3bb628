"""The user's store of KV entries. Nothing here loads NumPy or a model."""

import os
from collections.abc import Container
from pathlib import Path

from edge_rag import paths
from edge_rag.runtime import Header, KvStore


def folder() -> Path:
    return paths.cache_folder() / "kv"


def any_of(library: Path) -> str:
    """What an entry gives as its source if it may come from any of a library's documents."""
    return os.path.realpath(library)


def forget(library: Path, documents: Container[str]) -> bool:
    """Delete all that the cache may hold of these documents. False if some of it could not be deleted.

    That is the entries that were made from them or from unknown ones of their library, and the gathered states.
    """

    def is_doomed(header: Header) -> bool:
        return any(source in documents or source in (str(library), any_of(library)) for source in header.sources)

    store = KvStore(folder())
    store.remove(is_doomed)
    return forget_states() and not any(entry.header and is_doomed(entry.header) for entry in store.entries())


def forget_prompts() -> None:
    """Delete every entry that may hold a question or an answer."""
    KvStore(folder()).remove(lambda header: not header.pinned)
    forget_states()


def forget_states() -> bool:
    """Delete the final states that were gathered for fitting output heads. They do not say which text they are of."""
    try:
        for path in paths.packed_folder().glob("*.states"):
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
