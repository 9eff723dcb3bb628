"""Finishes the forgetting of text that has left a library.

The transaction that drops a document's text also records its path. The record stays until every trace has gone, from
the file and from the caller's caches, so a run that is killed or short of disk is completed by the next.
"""

import hashlib
import os
from collections.abc import Callable, Container
from sqlite3 import Connection

from edge_rag.index import keywords
from edge_rag.index.database import Database, set_setting

# Deletes whatever else was made from the documents at these paths. False if something could not be deleted yet.
Forget = Callable[[Container[str]], bool]

_PREFIX = "forgotten "


def _name(path: str) -> str:
    """A hash, since the name of a removed file is to be forgotten too."""
    return _PREFIX + hashlib.sha256(path.encode(errors="surrogatepass")).hexdigest()[:32]


def record(db: Connection, path: str) -> None:
    set_setting(db, _name(path), os.urandom(8))  # a new value, so that a wipe under way does not clear it


class Pending:
    """The paths whose traces are still to be wiped."""

    def __init__(self, database: Database) -> None:
        with database.reading() as db:
            self.rows = dict(db.execute("SELECT name, value FROM settings WHERE name GLOB ?", (f"{_PREFIX}*",)))

    def __bool__(self) -> bool:
        return bool(self.rows)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and _name(path) in self.rows


def wipe(database: Database, forget: Forget, in_a_hurry: bool) -> None:
    """It needs free space for one shard of the keyword index, and reads the rest of the file without rewriting it."""
    if not (pending := Pending(database)):
        return
    is_forgotten = forget(pending)
    with database.writing() as db:
        db.execute("DELETE FROM spare_codes WHERE path IS NULL")
        shards = keywords.unmerged(db)
    for shard in shards:
        with database.writing() as db:
            keywords.merge(db, shard)
    database.scrub(in_a_hurry)
    if is_forgotten:
        with database.writing() as db:
            db.executemany("DELETE FROM settings WHERE name = ? AND value = ?", pending.rows.items())
