"""Helpers for the tests of ingestion. Run as a module, it ingests with the stand-in embedder and dies on cue."""

import os
import signal
import sqlite3
import sys
from pathlib import Path

from edge_rag import Library
from edge_rag.index import Store
from edge_rag.models import search_models
from tests.index.stand_in import BagOfWords


def load_stand_in(name, offline, progress):
    embedder = BagOfWords(dimensions=128)
    embedder.name = name
    return embedder


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def counts(report):
    return report.added, report.updated, report.unchanged, report.removed


def reasons(notes):
    return {Path(note.path).name: note.reason for note in notes}


def held(library_path):
    """Each document's text and chunks, by path."""
    with Store(library_path, None) as store:
        return {path: (store.text(path), store.passages(path)) for path in store.stamps()}


def die_at_statement(number):
    """A real SIGKILL, just before SQLite runs the statement of that number."""
    connect, seen = sqlite3.connect, [0]

    def count(_):
        seen[0] += 1
        if seen[0] == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(count)
        return connection

    sqlite3.connect = traced
    return seen


if __name__ == "__main__":
    search_models.load_embedder = load_stand_in
    statements = die_at_statement(int(sys.argv[3]))
    print(flush=True)
    with Library(sys.argv[1]) as library:
        library.ingest(sys.argv[2])
    print(statements[0])
