"""Finds where source code defines a name that a query mentions. By its words, a definition is one use among many."""

import re
from sqlite3 import Connection

from edge_rag.index import keywords
from edge_rag.index.documents import fetch

_ANY_KEYWORD = "def|class|function|func|fn|fun|struct|enum|interface|trait|type|const|let|var|define|void|int|bool|sub"
_KEYWORDS = _ANY_KEYWORD.split("|")
_NAME = re.compile(r"\b[A-Za-z_][A-Za-z0-9_]{2,79}\b")
_LOOKS_LIKE_CODE = re.compile(r"_|[a-z][A-Z]")
_MOST_NAMES = 8
_MOST_CHUNKS = 200


def defining(db: Connection, query: str, allowed: bytes) -> dict[int, float]:
    """The chunks that define such a name, each with its share of that name's definitions."""
    shares: dict[int, float] = {}
    for name in _names_in(query)[:_MOST_NAMES]:
        words = " ".join(re.findall("[a-z0-9]+", name.lower()))
        # A constant may have no keyword before it.
        phrases = [f"{keyword} {words}" for keyword in _KEYWORDS] + [words] * name.isupper()
        held = {id for ids in keywords.holding(db, phrases, _MOST_CHUNKS).values() for id in ids}
        definition = re.compile(
            rf"^[ \t#]*(?:\w+ ){{0,3}}(?:{_ANY_KEYWORD}) +{name}\b *(?:[(:{{<=\[]|extends|implements|struct)"
            rf"|^#define {name}\b|^{name}(?:: [^=\n]+)? = ",
            re.MULTILINE,
        )
        held = {id for id in held if not allowed or allowed[id : id + 1] == b"\1"}
        found = [id for id in held if definition.search(fetch(db, id)[0].text)]
        shares |= {id: 1 / len(found) for id in found}
    return shares


def _names_in(query: str) -> list[str]:
    """Those that are spelt or marked as code, that stand alone, or that are called a function, a class or so."""

    def is_code(name: str) -> bool:
        kinds = f"(?:{_ANY_KEYWORD}|method|constant)"
        marked = rf"^{name}$|`{name}|\b{name}[`(]|\b{kinds} {name}\b|\b{name} (?:{kinds}|defined)\b"
        return bool(name.strip("_") and (_LOOKS_LIKE_CODE.search(name) or re.search(marked, query)))

    return list(filter(is_code, list(dict.fromkeys(_NAME.findall(query)))[: _MOST_NAMES**2]))
