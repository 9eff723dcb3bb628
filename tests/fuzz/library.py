"""Fuzz target: what a library keeps in SQLite's rows. The file around them is SQLite's to check."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from zlib import crc32

import zstandard

from edge_rag.index import Filter, Locator, Section, Store
from edge_rag.index.errors import IndexFault
from edge_rag.index.records import RowSpan, TableHead
from edge_rag.results import public_hit
from tests.fuzz.inputs import joined, parts
from tests.index.stand_in import BagOfWords, document, prose

_SMALL_TABLES = ("settings", "documents", "free_ids", "vacated_ids", "problems")
_TEXT = prose(0, 4)


class Index:
    """The parts are a block's header and its text, a page of codes and one of edges, the record of the embedder, and
    the rows of the small tables. The block is compressed and the pages get their checksums, so all are read.
    """

    faults = IndexFault

    def __init__(self, folder):
        self._path, self._embedder = folder / "library.db", BagOfWords(dimensions=32)
        sections = [Section(0, len(_TEXT), Locator(page=1, line=1, row=1, headings=("One",), id="a"), "Title")]
        rows = [RowSpan(TableHead(1, "Costs", ("a", "b")), 0, 13, [0, 6, 1, 6], [(0, 1.5), (1, "2024-01-02")], [1])]
        with self.open() as store:
            store.choose_index("graph")
            list(
                store.add_all([replace(document("a.txt", _TEXT, sections), rows=rows), document("b.txt", prose(1, 2))])
            )
            store.tidy()
        self._sound = self._path.read_bytes()
        with closing(sqlite3.connect(self._path)) as db:
            block, codes, edges = (
                db.execute(f"SELECT data FROM {n}").fetchone()[0] for n in ("blocks", "codes", "edges")
            )
            tables = {name: db.execute(f"SELECT * FROM {name}").fetchall() for name in _SMALL_TABLES}
        tables["settings"] = dict(tables["settings"])
        space = tables["settings"].pop("embedder").encode()
        tables |= {
            "vacated_ids": [[40, 2]],
            "problems": [["c.pdf", "failed", "damaged", "1"]],
            "pages": [[0, 1], [0, 2]],
        }
        tables["spare_codes"] = [[self._hash_of_new_text(), 10, None]]
        self.seeds = [joined(*zstandard.decompress(block).split(b"\n", 1), codes, edges, space, tables)]

    def run(self, data):
        try:
            self.write(data)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, sqlite3.Error):
            return False  # SQLite cannot hold it
        with self.open() as store:
            return False not in [self._attempt(use) for use in uses(store)]

    def write(self, data):
        header, text, codes, edges, space, tables = parts(data, 6)
        tables = json.loads(tables)
        tables["settings"] = [*tables["settings"].items(), ("embedder", space.decode())]
        tables["spare_codes"] = [(hash, b"\1" * min(size, 99), path) for hash, size, path in tables["spare_codes"]]
        for name, page, place in zip(("codes", "edges"), (codes, edges), tables.pop("pages"), strict=True):
            tables[name] = [(*place, crc32(page), page)]
        self._path.write_bytes(self._sound)
        with closing(sqlite3.connect(self._path)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("UPDATE blocks SET data = ? WHERE first_chunk = 0", (zstandard.compress(header + b"\n" + text),))
            for name in (*_SMALL_TABLES, "spare_codes", "codes", "edges"):
                db.execute(f"DELETE FROM {name}")
                for row in tables[name]:
                    db.execute(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", row)

    def open(self):
        return Store(self._path, lambda name: self._embedder, threads=1)

    def _hash_of_new_text(self):
        with self.open() as store:
            return store._space_for_writing()[0].hash("new words")

    def _attempt(self, use):
        self._embedder.embedded.clear()
        try:
            use()
        except IndexFault:
            return False
        return True


def uses(store):
    """Each is tried, so that a refusal by one does not hide a fault in the next."""

    def search(**options):
        return lambda: [public_hit(hit).location for hit in store.search(_TEXT[:40], 6, **options)]

    return [
        search(),
        search(mode="vector"),
        search(mode="keyword", where=Filter(("*.txt",), ("txt",), after=0)),
        lambda: (store.stamps(), store.paths(), store.problems(), store.status(), store.language_notice()),
        lambda: (store.text("a.txt"), store.passages("a.txt")),
        lambda: (list(store.rows("a.txt")), store.dates()),
        store.check,
        lambda: store.add(document("c.txt", "new words")),
        lambda: store.remove(["a.txt"]),
        store.tidy,
    ]
