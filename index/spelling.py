"""Corrects slips of typing in a query, against the library's own words.

A word that the library lacks is not always a slip: "flooding" must not become "flooring". So a word is left alone if
an English dictionary or the embedder's vocabulary has it whole, and a short name is never changed into another.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from sqlite3 import Connection
from string import ascii_lowercase

from edge_rag.index import keywords
from edge_rag.index.documents import fetch
from edge_rag.index.languages import is_foreign
from edge_rag.index.records import Embedder
from edge_rag.index.terms import terms

_LETTERS = range(5, 25)
_SHORTEST_NAME = 7
_MOST_WORDS_READ = 128
_MOST_CORRECTED = 4
_CHUNKS_COUNTED = 50
_CHUNKS_READ = 8
# Not a piece of a code, an address or a file's name.
_WORD = re.compile(r"(?<![\w./@-])[^\W\d_]+(?![\w/@-]|\.\w)")


def corrected(db: Connection, query: str, embedder: Embedder) -> str:
    """The query itself, if nothing in it looks like a slip, or if it is not in English."""
    if is_foreign(query):
        return query

    @cache
    def tokens(word: str) -> int:
        return len(embedder.token_starts(f"a {word}")) - 1

    doubtful = {
        term: word
        for word in _WORD.findall(query)[:_MOST_WORDS_READ]
        if len(word) in _LETTERS
        and word[1:].islower()
        and (word.islower() or len(word) >= _SHORTEST_NAME)
        and (term := "".join(terms(word))).isascii()
        and min(tokens(word), tokens(word.lower())) > 1
    }
    known = keywords.holding(db, doubtful, 1)
    meant = {}
    for term in [term for term in doubtful if term not in known][:_MOST_CORRECTED]:
        if db.execute("SELECT 1 FROM documents WHERE instr(lower(path), ?)", (term,)).fetchone():
            continue
        near = keywords.holding(db, _one_slip_from(term), _CHUNKS_COUNTED)
        if not near or _is_english(term):
            continue
        for other in sorted(near, key=lambda other: (tokens(other), -len(near[other]))):
            if spelling := _as_written(db, other, near[other][:_CHUNKS_READ]):
                meant[doubtful[term]] = spelling.lower() if doubtful[term].islower() else spelling.capitalize()
                break
    return _WORD.sub(lambda word: meant.get(word[0], word[0]), query)


@lru_cache(256)
def _is_english(word: str) -> bool:
    """The dictionary is seldom needed, so it is read again each time rather than kept in memory."""
    from spellchecker import SpellChecker

    return word in SpellChecker("en")


def _one_slip_from(term: str) -> Iterator[str]:
    """A letter left out, added, mistaken or swapped with the next. The first is seldom wrong."""
    for at in range(1, len(term) + 1):
        start, rest = term[:at], term[at:]
        yield start + rest[1:]
        yield start + rest[1:2] + rest[:1] + rest[2:]
        for letter in ascii_lowercase:
            yield start + letter + rest
            yield start + letter + rest[1:]


def _as_written(db: Connection, term: str, chunks: list[int]) -> str | None:
    """The index holds stems, which many strings that are no words share. The text shows which is a word."""
    for passage, reading in (fetch(db, id) for id in chunks):
        for word in re.findall(r"[^\W\d_]+", f"{reading} {passage.path}"):
            if abs(len(word) - len(term)) <= 2 and (found := "".join(terms(word))) in (term, f"{term}s"):
                return str(word if found == term else word[:-1])
    return None
