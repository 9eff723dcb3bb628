"""Text that is edited out or removed leaves the file at once, and the shards that allow it do not change a search."""

import random
import sqlite3
from contextlib import closing

import pytest

from edge_rag.index import Filter, IndexFault, Store, keywords
from edge_rag.index.database import Database
from tests.index.stand_in import BagOfWords, document, invented_word


def stored(store):
    return b"".join(file.read_bytes() for file in store.path.parent.iterdir())


@pytest.mark.parametrize("shard_ids", [100, keywords.SHARD_IDS])
def test_edited_text_leaves_no_trace_though_the_file_is_never_rewritten(store, monkeypatch, shard_ids):
    monkeypatch.setattr(keywords, "SHARD_IDS", shard_ids)
    monkeypatch.setattr(Database, "compact", lambda _: None)
    choices, words, old_words, old_blocks = random.Random(2), {}, [], []

    def write(number):
        title, *body = words[number] = [invented_word(choices, 16) for _ in range(choices.randrange(3, 40))]
        store.add(document(f"{number}.txt", " ".join(body), title=title))

    for number in choices.sample(range(400), 400):
        write(number)
    for _ in range(8):
        with closing(sqlite3.connect(store.path)) as db:
            blocks = dict(db.execute("SELECT path, data FROM documents JOIN blocks USING (first_chunk)"))
        for number in choices.sample(range(1, 400), 30):
            old_words += words[number]
            old_blocks.append(blocks[f"{number}.txt"])
            write(number)
        store.tidy()
        held = stored(store)
        # FTS5 stores a term without the letters that it shares with the one before.
        assert not [word for word in old_words if word[5:].encode() in held]
        assert not [block for block in old_blocks if block[-24:] in held]
        assert words[0][0][5:].encode() in held and blocks["0.txt"][-24:] in held
    assert store.check() == []
    assert all(store.search(words[n][1], mode="keyword")[0].path == f"{n}.txt" for n in range(0, 400, 7))


def test_an_edit_merges_only_its_own_shard(store, monkeypatch):
    monkeypatch.setattr(keywords, "SHARD_IDS", 10)
    list(store.add_all(document(f"{number}.txt", f"word{number}") for number in range(100)))
    store.tidy()
    merged, merge = [], keywords.merge
    monkeypatch.setattr(keywords, "merge", lambda db, shard: (merged.append(shard), merge(db, shard)))
    store.add(document("55.txt", "other"))
    store.tidy()
    assert merged == ["keywords5"]


def test_shards_give_the_scores_of_one_table(tmp_path, monkeypatch):
    """The chunks are of one length, since only BM25's mean length is a shard's own."""
    choices, found = random.Random(0), []
    vocabulary = [invented_word(choices, 8) for _ in range(60)]
    texts = [" ".join(choices.choices(vocabulary, range(60, 0, -1), k=12)) for _ in range(90)]
    queries = [" ".join(choices.sample(vocabulary, count)) for count in (1, 2, 5, 9)] + ["absent"]
    for shard_ids in (1000, 16):
        monkeypatch.setattr(keywords, "SHARD_IDS", shard_ids)
        with Store(tmp_path / f"{shard_ids}.db", lambda _: BagOfWords()) as store:
            list(store.add_all(document(f"{number}.txt", text) for number, text in enumerate(texts)))
            searches = [(query, where) for query in queries for where in (None, Filter(("?1.txt",)))]
            hits = [store.search(query, 90, mode="keyword", where=where) for query, where in searches]
            found.append({(n, hit.path): hit.score for n, some in enumerate(hits) for hit in some})
    assert len(found[0]) > 100 and found[1] == pytest.approx(found[0])


def test_the_record_stays_until_the_caches_and_the_file_are_wiped(tmp_path, monkeypatch):
    results, asked = [False, True, True], []

    def forget(paths):
        asked.append([path for path in ("zanzibar.txt", "b.txt") if path in paths])
        return results.pop(0)

    def fail(*_):
        raise IndexFault("full")

    with Store(tmp_path / "library.db", lambda _: BagOfWords(), forget=forget) as store:
        list(store.add_all([document("zanzibar.txt", "quokka"), document("b.txt", "other")]))
        store.remove(["zanzibar.txt"])
        store.wipe()
        with monkeypatch.context() as patch, pytest.raises(IndexFault):
            patch.setattr(Database, "scrub", fail)
            store.wipe()
        store.wipe()
        store.wipe()
        assert asked == [["zanzibar.txt"]] * 3 and not store.unwiped()
        assert b"zanzibar" not in stored(store) and b"uokka" not in stored(store)


def test_a_file_whose_trees_are_damaged_is_not_written_to(store):
    store.add(document("a.txt", "text"))
    store.close()
    with closing(sqlite3.connect(store.path)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'blocks'").fetchone()
    damaged = bytearray(store.path.read_bytes())
    damaged[(page - 1) * 2048 + 5 : (page - 1) * 2048 + 7] = (2047).to_bytes(2)  # where its cells start
    store.path.write_bytes(damaged)
    with closing(Database(store.path, create=False)) as database, pytest.raises(IndexFault, match="damaged"):
        database.scrub()
    assert store.path.read_bytes() == damaged
