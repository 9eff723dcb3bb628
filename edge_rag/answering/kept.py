"""Small results of the model's work, kept between runs under digests, so that the file quotes no document."""

import hashlib
import json
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress

from edge_rag import paths

_MOST_KEPT = 200_000


def recall(inputs: object, make: Callable[[], list[int]]) -> list[int]:
    """What `make` gave when `inputs` last had this repr. The oldest give way, and a broken file costs only time."""
    key = hashlib.sha256(repr(inputs).encode(errors="surrogatepass")).digest()[:16]
    with suppress(sqlite3.Error, OSError, ValueError), _opened() as db:
        if row := db.execute("SELECT numbers FROM results WHERE key = ?", [key]).fetchone():
            return list(json.loads(row[0]))
    numbers = make()
    with suppress(sqlite3.Error, OSError), _opened() as db:
        newest = db.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", [key, json.dumps(numbers)]).lastrowid or 0
        db.execute("DELETE FROM results WHERE rowid <= ?", [newest - _MOST_KEPT])
    return numbers


def _opened() -> closing[sqlite3.Connection]:
    paths.cache_folder().mkdir(parents=True, exist_ok=True)
    db = sqlite3.connect(paths.cache_folder() / "results-1.db", isolation_level=None)
    db.execute("CREATE TABLE IF NOT EXISTS results (key BLOB UNIQUE, numbers)")
    return closing(db)
