"""Paths as the library spells them."""

import os
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce

from edge_rag.errors import InputError

_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")


def absolute(given: str | os.PathLike[str]) -> str:
    """One spelling for a path, however it was reached."""
    path = os.fspath(given)
    if not path or "\0" in path:
        raise InputError(f"{path!r} is not a path. Name a file or a folder.")
    return as_on_disk(os.path.realpath(path if os.path.lexists(path) else os.path.expanduser(path)))


def as_on_disk(path: str) -> str:
    """With the letter case and the accents that its folders' listings have.

    macOS opens a file under any of these spellings, and its `realpath` keeps the one that was typed.
    """
    return reduce(_within, path.split(os.sep)[1:], os.sep) if os.name == "posix" and os.path.isabs(path) else path


def _within(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    others = {name.swapcase(), *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))} - {name}
    if os.path.lexists(path) and any(os.path.lexists(os.path.join(folder, other)) for other in others):
        with suppress(OSError):
            listed = _listing(folder, os.stat(folder).st_mtime_ns).get(folded(name), [])
            return os.path.join(folder, listed[0]) if listed and name not in listed else path
    return path


def folded(path: str) -> str:
    """The same for all the spellings that a disk may take for one."""
    return path.lower() if path.isascii() else unicodedata.normalize("NFC", path.casefold())


@lru_cache(32)
def _listing(folder: str, _changed_ns: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        names.setdefault(folded(name), []).append(name)
    return names


def key_of(path: str) -> str:
    """A name in no valid encoding cannot be stored as text, so its stray bytes are written as \\xNN."""
    if path.isascii():
        return path
    return path.encode("utf-8", "surrogateescape" if os.name == "posix" else "backslashreplace").decode(
        "utf-8", "backslashreplace"
    )


def path_of(key: str) -> str:
    if "\\x" not in key or os.name != "posix" or os.path.lexists(key):
        return key
    return _ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), key)


def is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip(os.sep) + os.sep)


def upwards(path: str) -> Iterator[str]:
    """A path, and then each folder above it."""
    yield path
    while (above := os.path.dirname(path)) != path:
        yield (path := above)


class Tree:
    """Paths, sorted so that those within a folder are found without a pass over them all."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = sorted(paths)

    def under(self, root: str) -> list[str]:
        """Those that are `root` or lie below it."""
        stem = root.rstrip(os.sep)
        bounds = (root, root + "\0", stem + os.sep, stem + chr(ord(os.sep) + 1))
        first, last, start, end = (bisect_left(self._paths, bound) for bound in bounds)
        return self._paths[first:last] + self._paths[start:end]
