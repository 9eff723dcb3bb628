"""Kills, full disks, damage, foreign files, and other users of the same file."""

import errno
import random
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from edge_rag.index import IndexFault, Store
from edge_rag.index.database import Database
from tests.index.stand_in import BagOfWords, document, prose

ROOT = Path(__file__).parents[2]
SEEDS = 25
TEXTS = {f"{number}.txt": prose(number, 700 if number == 5 else 6) for number in range(40)}


def open_store(path):
    return Store(path, lambda name: BagOfWords())


def ingest(store, progress=None):
    """Returns how many chunks it embedded."""
    held = store.stamps()
    store.choose_index("graph")
    added = list(store.add_all((document(path, text) for path, text in TEXTS.items() if path not in held), progress))
    store.tidy()
    return sum(one.embedded for one in added)


def ingesting_process(path, setup=""):
    """It prints a line for each chunk."""
    code = f"from {__name__} import *\n{setup}\ningest(open_store({str(path)!r}), lambda *_: print(flush=True))"
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def results(store):
    return [store.search(prose(seed), mode=mode) for seed in range(3) for mode in ("hybrid", "vector", "keyword")]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The file and the results of an undisturbed ingestion."""
    with open_store(tmp_path_factory.mktemp("whole") / "library.db") as store:
        ingest(store)
        found = results(store)
    return store.path.read_bytes(), found


def assert_sound_and_resumable(path, whole):
    with open_store(path) as store:
        assert store.check() == []
        assert all(store.text(held) == TEXTS[held] for held in store.stamps())
        embedded = ingest(store)
        assert results(store) == whole[1] and store.check() == []
    return embedded


@pytest.mark.parametrize("chunks", [1, 600, 735, 974])
def test_a_kill_loses_nothing_but_the_last_moments(tmp_path, whole, chunks):
    with ingesting_process(tmp_path / "library.db") as process:
        for _ in range(chunks):
            assert process.stdout.readline()
        time.sleep(random.Random(chunks).random() / 100)
        process.kill()
    assert assert_sound_and_resumable(tmp_path / "library.db", whole) <= 974 - chunks + 256


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, whole, monkeypatch):
    connect = Database._connect

    def cramped(database):
        db = connect(database)
        db.execute("PRAGMA max_page_count = 120")
        return db

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(Database, "_connect", cramped)
        with open_store(tmp_path / "library.db") as store:
            ingest(store)
    assert raised.value.errno == errno.ENOSPC
    assert assert_sound_and_resumable(tmp_path / "library.db", whole) < 400


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("limit", [1000, 50_000, 700_000])
def test_a_write_that_the_system_refuses_loses_nothing(tmp_path, whole, limit):
    setup = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    assert b"the disk is full" in ingesting_process(tmp_path / "library.db", setup).communicate()[1]
    assert_sound_and_resumable(tmp_path / "library.db", whole)


def test_searches_see_whole_documents_while_two_processes_ingest(tmp_path):
    writers = [ingesting_process(tmp_path / "library.db") for _ in range(2)]
    with open_store(tmp_path / "library.db") as store:
        while any(writer.poll() is None for writer in writers):
            for hit in store.search(prose(5)):
                assert store.text(hit.path) == TEXTS[hit.path]
            time.sleep(0.01)
        assert [writer.communicate()[1] for writer in writers] == [b"", b""]
        assert store.stamps().keys() == TEXTS.keys() and store.check() == []
        assert store.search(prose(5), 1)[0].path == "5.txt"


def test_a_thread_searches_while_another_waits_for_the_embedder(store, embedder):
    store.add(document("a.txt", prose(1, 5)))
    release, embed = threading.Event(), embedder.embed_passage
    embedder.embed_passage = lambda text: embed(text) if "slow" not in text or release.wait(60) else None
    writer = threading.Thread(target=store.add, args=[document("b.txt", "slow " * 500)])
    writer.start()
    try:
        assert {hit.path for hit in store.search("slow", mode="vector")} == {"a.txt"}
    finally:
        release.set()
        writer.join()
    assert store.search("slow", 1)[0].path == "b.txt"


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE blocks SET data = substr(data, 1, length(data) - 2) WHERE first_chunk = 0",
        "DELETE FROM blocks WHERE first_chunk = 6",
        "UPDATE codes SET data = CAST(substr(data, 1, 40) || 'abcd' || substr(data, 45) AS BLOB)",
        "UPDATE edges SET data = x'00' WHERE page = 1",
        "DELETE FROM edges WHERE page = 1",
        "DELETE FROM codes WHERE page = 1",
        "DELETE FROM hashes WHERE chunk = 9",
        "DELETE FROM documents WHERE path = '3.txt'",
        "DELETE FROM keywords_data WHERE id = (SELECT max(id) - 1 FROM keywords_data)",
        "UPDATE settings SET value = '{}' WHERE name = 'embedder'",
        "UPDATE free_ids SET first = first - 1",
    ],
)
def test_check_finds_damage(tmp_path, whole, statement):
    (path := tmp_path / "library.db").write_bytes(whole[0])
    with closing(sqlite3.connect(path)) as db, db:
        assert db.execute(statement).rowcount
    with open_store(path) as store:
        assert store.check()


def test_a_search_does_not_use_damaged_codes(tmp_path, whole):
    (path := tmp_path / "library.db").write_bytes(whole[0])
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE codes SET data = CAST(substr(data, 1, 40) || 'abcd' || substr(data, 45) AS BLOB)")
    with open_store(path) as store, pytest.raises(IndexFault, match=r"damaged.*codes"):
        store.search("text")


def test_random_damage_raises_only_index_faults(tmp_path, whole):
    noticed = 0
    for seed in range(SEEDS):
        choices, damaged = random.Random(seed), bytearray(whole[0])
        for _ in range(choices.choice([3, 30, 300])):
            damaged[choices.randrange(100, len(damaged))] = choices.randrange(256)
        (path := tmp_path / f"{seed}.db").write_bytes(damaged)
        with suppress(IndexFault), open_store(path) as store:
            noticed += bool(store.check())
            for action in (results, Store.status, Store.stamps, lambda one: one.remove(["3.txt"]), Store.tidy):
                with suppress(IndexFault):
                    action(store)
    assert noticed > SEEDS / 2


def test_other_files_are_refused_and_left_alone(tmp_path, whole):
    (tmp_path / "text").write_text("not a database " * 100)
    (tmp_path / "byte").write_text("x")
    (tmp_path / "newer").write_bytes(whole[0])
    for name, statement in (("theirs", "CREATE TABLE t (x)"), ("newer", "PRAGMA user_version = 1000")):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(statement)
    for name in ("text", "byte", "theirs", "newer"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(IndexFault, match="Upgrade" if name == "newer" else "not an edge-rag library"):
            open_store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(IndexFault, match="no library"):
        Store(tmp_path / "absent", None, create=False)
    assert not (tmp_path / "absent").exists()
