"""Which documents a query names, by their files' names, their folders, their titles or their dates.

Such words say where to look, not what to look for: "the Nimbus contract" is on every page of it or on none. So they
choose the documents, and the rest of the query finds the passage. Nothing is stored for this.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from sqlite3 import Connection

from edge_rag.index import dates
from edge_rag.index.database import from_column
from edge_rag.index.documents import Entry, entry_from
from edge_rag.index.errors import decoding
from edge_rag.index.languages import ENGLISH_STOP_WORDS
from edge_rag.index.terms import terms

_MOST_FOLDERS = 3
# A word that is in one document's name alone weighs 1 if the query has all of that name, and this if it has no more.
_WEIGHT_IN_PASSING = 0.3
_NEAR_THE_BEST = 0.8
_WORD = re.compile(r"[^\s,;:!?()\"“”]+")
_PLURAL = re.compile(r"(?<=..[^s])s$")
_MONTH = "month "

Keys = frozenset[str]


@dataclass(frozen=True)
class Naming:
    """The chunks of the documents that are named best, with how well; and the query without their names."""

    weights: dict[range, float]
    rest: str


@dataclass(frozen=True)
class _Identity:
    keys: Keys
    wholes: tuple[Keys, ...]  # each thing that can name the document: its file's name, its title, a folder, its month

    def share_in(self, asked: Keys) -> float:
        return max((len(whole & asked) / len(whole) for whole in self.wholes), default=0)


def common_folder(db: Connection) -> str:
    """The one that holds all the documents, and so tells none apart. It ends with its separator."""
    ends = db.execute("SELECT (SELECT min(path) FROM documents), (SELECT max(path) FROM documents)").fetchone()
    start = os.path.commonprefix([from_column(path or "") for path in ends])  # noqa: RUF071
    return start[: max(start.rfind("/"), start.rfind("\\")) + 1]


def short_name(path: str, common: str) -> str:
    """A file's name, after the folders that tell it from others. Either slash ends a folder."""
    return "/".join(re.split(r"[/\\]", path.removeprefix(common))[-1 - _MOST_FOLDERS :]).lstrip("/")


def named(db: Connection, query: str, allowed: bytes) -> Naming | None:
    """`allowed` has a byte for each chunk id, or is empty for all."""
    words = {word: _keys(word) for word in _WORD.findall(query)}
    asked = frozenset().union(*words.values())
    rows = db.execute("SELECT * FROM documents").fetchall()
    rows = [row for row in rows if not allowed or allowed[row[0] : row[0] + 1] == b"\1"]
    if len(rows) < 2 or not asked:
        return None
    common = common_folder(db)
    identities = {
        entry.ids: _identity(short_name(entry.path, common), entry.title, entry.date)
        for entry in _shortlist(rows, asked, len(common))
    }
    counts = Counter(key for identity in identities.values() for key in identity.keys & asked)
    rarities = {key: math.log(len(rows) / count, len(rows)) for key, count in counts.items()}
    weights = {
        ids: sum(rarities[key] for key in identity.keys & asked)
        * (_WEIGHT_IN_PASSING + (1 - _WEIGHT_IN_PASSING) * identity.share_in(asked))
        for ids, identity in identities.items()
    }
    if (best := max(weights.values(), default=0)) <= _WEIGHT_IN_PASSING:
        return None
    weights = {ids: weight for ids, weight in weights.items() if weight >= _NEAR_THE_BEST * best}
    used = frozenset().union(*(identities[ids].keys for ids in weights))
    naming = {word for word, keys in words.items() if keys and 2 * len(keys & used) >= len(keys)}
    # A word names once. If it comes again, it is asked about: "In the loan agreement, who repays the loan?"
    firsts = {word[0]: word.start() for word in reversed(list(_WORD.finditer(query))) if word[0] in naming}
    rest = _WORD.sub(lambda word: "" if firsts.get(word[0]) == word.start() else word[0], query)
    rest = " ".join(rest.split()).strip(" ,;:-()")
    return Naming(weights, rest if _keys(rest) else query)


def _shortlist(rows: list[tuple[object, ...]], asked: Keys, skipped: int) -> Iterator[Entry]:
    """Those that may share a key with the query. It spares making the keys of every name in a large library."""
    needles = [key for key in asked if not key.startswith(_MONTH)]
    for month in (int(key.removeprefix(_MONTH)) for key in asked if key.startswith(_MONTH)):
        needles += (f"{month:02}", f".{month}.", f"-{month}-", *dates.names_of(month))
    pattern = re.compile("|".join(map(re.escape, needles)))
    with decoding("the record of a file"):
        for row in rows:
            _, _, _, title, path, _, _, _, _, *date = row
            text = f"{str(path)[skipped:]} {title} {date[0] or '' if date else ''}".lower()
            if not text.isascii() or pattern.search(text):
                yield entry_from(row)


@lru_cache(1 << 14)
def _identity(name: str, title: str, stated: str | None) -> _Identity:
    """The date in a name counts for more than a stated one: the bill for March is dated in April."""
    *folders, file = name.split("/")
    stem, extension = os.path.splitext(file)
    year, month, *_ = (*(dates.named(name) or stated or "").split("-"), "")
    wholes = [*map(_words, (stem, title, *folders)), frozenset([f"{_MONTH}{int(month)}"] if month else ())]
    keys = frozenset().union(*wholes, _keys(f"{stem} {year} {' '.join(folders)}"), _keys(file) - _keys(extension))
    return _Identity(keys, tuple(filter(None, wholes)))


def _words(text: str) -> Keys:
    return frozenset(key for key in _keys(re.sub(r"[\W_]+", " ", text)) if not key.isdecimal())


def _keys(text: str) -> Keys:
    keys = set()
    for term in terms(text):
        if (month := dates.month_of(term)) and (term != "may" or "May" in text):
            keys.add(f"{_MONTH}{month}")
        elif term not in ENGLISH_STOP_WORDS and (len(term) > 1 or not term.isascii() or term.isdecimal()):
            keys.add(_PLURAL.sub("", term))
    return frozenset(keys)
