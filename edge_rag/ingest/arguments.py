"""What callers pass to a library, checked and put in the form that the index takes."""

import datetime
import os
from collections.abc import Iterable, Sequence

from edge_rag.errors import InputError
from edge_rag.index.records import Filter
from edge_rag.ingest.names import absolute, key_of

PathLike = str | os.PathLike[str]


def several(values: Iterable[PathLike]) -> list[str]:
    """One string where a list was expected means that string, not its letters."""
    return [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


def absolute_paths(paths: Sequence[PathLike]) -> list[str]:
    if not paths:
        raise InputError("Name at least one file or folder.")
    return list(dict.fromkeys(map(absolute, paths)))


def spellings(path: PathLike) -> list[str]:
    """The keys that a path may stand for. What was reached through a link inside a folder is held under the link."""
    given = os.path.expanduser(path)
    folder, name = os.path.split(os.path.abspath(given))
    forms = (os.path.join(folder, name), os.path.join(os.path.realpath(folder), name), absolute(path), given)
    return list(dict.fromkeys(map(key_of, forms)))


def is_a_place(path: PathLike) -> bool:
    """Whether it exists, or says where it starts. If not, it may stand for the end of a document's path."""
    return _exists(path) or os.path.isabs(os.path.expanduser(path)) or _starts_here(path)


def _exists(path: PathLike) -> bool:
    return os.path.lexists(path) or os.path.lexists(os.path.expanduser(path))


def _starts_here(path: PathLike) -> bool:
    return os.fspath(path).replace(os.sep, "/").startswith(("./", "../"))


def chosen(paths: Iterable[PathLike]) -> Filter:
    """A path that exists, or that starts at the current folder, means that path. Others match from any folder."""
    places: list[str] = []
    patterns: list[str] = []
    for path in several(paths):
        *in_full, as_typed = spellings(path)
        if _exists(path):
            places += (*in_full, as_typed)
        elif _starts_here(path):
            patterns += in_full
        else:
            patterns += (*in_full, as_typed)
    return Filter(tuple(patterns), places=tuple(places))


def seconds(moment: datetime.date | None) -> float | None:
    """A date alone means its first instant, in local time."""
    if moment is None:
        return None
    if not isinstance(moment, datetime.datetime):
        moment = datetime.datetime.combine(moment, datetime.time())
    try:
        return moment.timestamp()
    except (OverflowError, OSError, ValueError):  # Too far from today for the system's time zones.
        return moment.replace(tzinfo=datetime.UTC).timestamp()
