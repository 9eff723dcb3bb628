"""What the index raises. Each message names the cause and the remedy, and is fit to show as it is."""

from collections.abc import Iterator
from contextlib import contextmanager


class IndexFault(Exception):
    """A library, embedder or reranker that cannot be read, written or run."""


class EmbedderMismatch(IndexFault):
    """An embedder other than the one which made the library's codes."""


class Damage(IndexFault):
    """Stored data that does not decode."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The library is damaged ({what}). Restore it from a backup, or delete it and ingest again.")
        self.what = what


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Stored data of the wrong shape is damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise Damage(what) from error
