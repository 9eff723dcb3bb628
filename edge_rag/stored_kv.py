"""The user's store of KV entries. Nothing here loads NumPy or a model."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from edge_rag import paths
from edge_rag.runtime.kv.store import KvStore

DEFAULT_LIMIT = "4GB"


def folder() -> Path:
    return paths.cache_folder() / "kv"


def any_of(library: Path) -> str:
    """What an entry gives as its source if it may come from any of a library's documents."""
    return os.path.realpath(library)


def forget(library: Path, documents: Collection[str]) -> None:
    """Delete the entries that were made from any of these documents, or from unknown ones of their library."""
    if documents:
        doomed = {str(library), any_of(library), *documents}
        KvStore(folder()).remove(lambda header: not doomed.isdisjoint(header.sources))


def forget_prompts() -> None:
    """Delete every entry that may hold a question or an answer."""
    KvStore(folder()).remove(lambda header: not header.pinned)
    forget_states()


def forget_states() -> None:
    """Delete the final states that were gathered for fitting output heads. They do not say which text they are of."""
    for path in paths.packed_folder().glob("*.states"):
        with contextlib.suppress(OSError):
            path.unlink()
