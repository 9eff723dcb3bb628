"""Which documents a `Filter` allows."""

import fnmatch
import glob
import os
import re
import sys
import unicodedata
from collections.abc import Callable

from edge_rag.index.records import Filter


def _plain(path: str) -> str:
    """An accent may be a character of its own in a name, as it often is on macOS, whose disks ignore case too."""
    path = unicodedata.normalize("NFC", path.lower() if sys.platform == "darwin" else os.path.normcase(path))
    return path.replace(os.sep, "/")


def _path_pattern(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Each pattern is tried as it is spelt too, since real names hold brackets."""
    forms = []
    for pattern in map(_plain, patterns):
        start = "" if os.path.isabs(pattern) else "*/"
        body = pattern.removeprefix("./").rstrip("/")
        for spelling in {glob.escape(body), body, body.replace("**/", "")}:
            forms += [spelling, f"{start}{spelling}", f"{spelling}/*", f"{start}{spelling}/*"]
    return re.compile("|".join(map(fnmatch.translate, forms)))


def matcher(where: Filter) -> Callable[[str, str, float], bool]:
    """A test of a document's path, format and modification time in seconds."""
    paths = _path_pattern(where.paths)
    places = {_plain(place).rstrip("/") for place in where.places}
    formats = {name.lower().lstrip("*.") for name in where.formats}

    def is_named(path: str) -> bool:
        if where.paths and paths.match(path):
            return True
        while places and path not in places and "/" in path:
            path = path.rpartition("/")[0]
        return path in places

    def allows(path: str, format: str, mtime: float) -> bool:
        return (
            (where.after is None or mtime >= where.after)
            and (where.before is None or mtime < where.before)
            and (not formats or format in formats or os.path.splitext(path)[1][1:].lower() in formats)
            and (not (where.paths or places) or is_named(_plain(path)))
        )

    return allows
