"""What the index raises. Each message names the cause and the remedy, and is fit to show as it is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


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
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise Damage(what) from error


def expect(what: str, values: Sequence[Any], *kinds: Any) -> None:
    """SQLite and JSON hold any value anywhere. Each kind is a type, or the range of an integer."""
    for value, kind in zip(values, kinds, strict=True):
        if not (type(value) is int and value in kind if isinstance(kind, range) else isinstance(value, kind)):
            raise Damage(what)
