import random
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.index import EmbedderMismatch, IndexFault, Locator, Problem, Section, Store, keywords, terms, workers
from tests.index.stand_in import BagOfWords, document, invented_word, prose


def no_embedder(name):
    raise AssertionError("the embedder was loaded")


def test_text_and_locators_come_back_as_they_went_in(store):
    parts = [prose(number, 40) + "\r\n\0é😀" for number in range(20)]
    text = " \n".join(parts) + " not searched"
    starts = [text.index(part) for part in parts]
    sections = [
        Section(start, start + len(part), Locator(page=number + 1, headings=("A", "B"), id=f"r{number}"), f"T{number}")
        for number, (start, part) in enumerate(zip(starts, parts, strict=True))
    ]
    added = store.add(document("a.pdf", text, sections))
    assert store.text("a.pdf") == text and store.text("b.pdf") is None
    passages = store.passages("a.pdf")
    assert len(passages) == added.chunks == store.status().chunks
    for passage in passages:
        section = sections[passage.locator.page - 1]
        assert passage.text == text[passage.start : passage.end]
        assert (passage.locator, passage.title) == (section.locator, section.title)
        assert section.start <= passage.start < passage.end <= section.end
    assert store.search("searched", mode="keyword") == []
    assert store.check() == []


def test_blank_documents_and_invalid_unicode_are_stored(store):
    name = "caf\udce9.txt"
    section = Section(0, 5, Locator(id="\ud800", headings=("\ud800",)), "\ud800")
    list(
        store.add_all(
            [document("blank.txt", " \n"), document("empty.txt", ""), document(name, "a\ud800b c", [section])]
        )
    )
    assert [store.text(path) for path in ("blank.txt", "empty.txt", name)] == [" \n", "", "a\ufffdb c"]
    assert [hit.path for hit in store.search("c\udfff")] == [name]
    assert store.remove(list(store.stamps())) == 3
    assert store.check() == []


def test_overlapping_sections_are_refused(store):
    with pytest.raises(IndexFault, match="overlap"):
        store.add(document("a.txt", "some text", [Section(0, 5), Section(4, 9)]))


def test_only_new_text_is_embedded(store):
    text = prose(1, 30)
    twins = list(store.add_all([document("a.txt", text), document("twin.txt", text)]))
    assert [added.embedded for added in twins] == [30, 0]
    assert store.add(document("a.txt", f"{prose(2)}\n\n{text}")).embedded == 1
    store.remove(["twin.txt"])
    store.tidy()
    assert store.add(document("copy.txt", text)).embedded == 0
    store.remove(["a.txt", "copy.txt"])
    assert store.add(document("moved.txt", text)).embedded == 0
    assert store.search(text[:200], 1, mode="vector")[0].start == 0


def test_progress_ends_exact_and_a_cancelled_document_resumes(store):
    large, seen = document("large.txt", prose(1, 600)), []

    def cancel(done, total):
        if done == 400:
            assert 550 < total < 650
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.add(large, cancel)
    store.tidy()
    assert store.stamps() == {} and store.check() == []
    assert store.add(large, lambda *counts: seen.append(counts)).embedded == 200
    assert seen[-1] == (600, 600) and all(done <= total for done, total in seen)


def test_stamps_and_problems(store):
    stamp = store.add(document("a.txt", "good text")).stamp
    store.touch([touched := replace(stamp, mtime_ns=2**62, digest="other")])
    problems = {path: Problem(path, "failed", "locked", "mark") for path in ("a.txt", "b.txt", "c.txt", "d.txt")}
    store.record_problems(problems.values())
    assert (store.stamps(), store.problems(), store.text("a.txt")) == ({"a.txt": touched}, problems, "good text")
    store.add(document("a.txt", "new text"))
    assert store.remove(["b.txt"]) == 0
    store.clear_problems(["c.txt"])
    assert list(store.problems()) == ["d.txt"]


def test_what_needs_no_vectors_loads_no_embedder(store):
    store.add(document("a.txt", "notice period"))
    with Store(store.path, no_embedder, create=False) as other:
        assert other.embedder_name == "stand-in-0"
        assert other.search("notice", mode="keyword")[0].text == other.text("a.txt")
        assert other.check() == [] and other.remove(["a.txt"]) == 1
        other.tidy()


def test_the_records_come_without_heavy_imports():
    code = "import sys, edge_rag.index; print(*{'numpy', 'onnxruntime', 'sqlite_utils'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def test_removed_text_leaves_no_trace(store):
    choices = random.Random(1)  # `secure_delete` alone leaves two of these words in the file
    secrets = {}
    for number in choices.sample(range(400), 400):
        name, title, *words = secrets[number] = [invented_word(choices, 16) for _ in range(choices.randrange(3, 40))]
        store.add(document(f"{name}.txt", " ".join(words), title=title))
    with closing(sqlite3.connect(store.path)) as db:
        blocks = dict(db.execute("SELECT path, data FROM documents JOIN blocks USING (first_chunk)"))
    for start in range(3):
        removed = range(start, 400, 4)
        store.remove(f"{secrets[number][0]}.txt" for number in removed)
        store.tidy()
        stored = b"".join(file.read_bytes() for file in store.path.parent.iterdir())
        # FTS5 stores a term without the letters that it shares with the one before.
        assert not [word for number in removed for word in secrets[number] if word[5:].encode() in stored]
        assert not [number for number in removed if blocks[f"{secrets[number][0]}.txt"][-24:] in stored]
        assert secrets[3][2][5:].encode() in stored and blocks[f"{secrets[3][0]}.txt"][-24:] in stored


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from([None, "tidy", 0, 1, 3, 270])), max_size=10))
def test_any_history_ends_as_a_fresh_library_would(tmp_path_factory, steps):
    folder, embedder, held = tmp_path_factory.mktemp("history"), BagOfWords(64), {}
    with Store(folder / "a.db", lambda name: embedder) as lived, Store(folder / "b.db", lambda name: embedder) as fresh:
        lived.choose_index("graph")
        for number, (path, action) in enumerate(steps):
            if action == "tidy":
                lived.tidy()
            elif action is None:
                assert lived.remove([path]) == (held.pop(path, None) is not None)
            else:
                held[path] = document(path, prose(number, action))
                lived.add(held[path])
            lived.search(prose(0))  # so that its codes in memory have to keep up
        lived.tidy()
        list(fresh.add_all(held.values()))
        assert lived.check() == [] and lived.stamps() == fresh.stamps()
        for mode in ("hybrid", "vector", "keyword"):
            ours, theirs = ([hit.score for hit in one.search(prose(0), mode=mode)] for one in (lived, fresh))
            assert ours == pytest.approx(theirs)


def test_new_keyword_rules_rebuild_the_keywords(store, monkeypatch):
    list(store.add_all([document("a.txt", "alpha"), document("b.txt", "beta")]))
    monkeypatch.setattr(keywords, "RULES", "later")
    monkeypatch.setattr(terms, "terms", lambda text: [word[::-1] for word in text.split()])
    store.remove(["a.txt"])
    assert [hit.text for hit in store.search("alpha beta", mode="keyword")] == ["beta"]
    assert store.check() == []


@pytest.mark.parametrize("other", [BagOfWords(seed=1), BagOfWords(dimensions=64), BagOfWords(window=30)])
def test_another_embedder_is_refused(store, other):
    store.add(document("a.txt", "text"))
    with Store(store.path, lambda name: other) as mismatched:
        for action in (lambda: mismatched.search("text"), lambda: mismatched.add(document("b.txt", "more"))):
            with pytest.raises(EmbedderMismatch, match="reindex"):
                action()


def test_reindex_is_all_or_nothing_and_resumes(store, embedder):
    texts = {f"{number}.txt": prose(number, 100) for number in range(4)} | {"empty.txt": ""}
    list(store.add_all(document(path, text, [Section(0, len(text), Locator(page=7))]) for path, text in texts.items()))
    store.choose_index("graph")
    store.tidy()
    other, query = BagOfWords(dimensions=256, window=20, seed=1), texts["2.txt"][:80]

    def cancel(done, total):
        if done > total * 0.8:
            raise KeyboardInterrupt

    with Store(store.path, {embedder.name: embedder, other.name: other}.get) as reader:
        before = reader.search(query)
        with pytest.raises(KeyboardInterrupt):
            store.reindex(other, cancel)
        assert reader.search(query) == before and reader.embedder_name == embedder.name
        other.embedded.clear()
        store.reindex(other)
        status = reader.status()
        assert (status.embedder, status.index) == (other.name, "graph")
        assert len(other.embedded) < status.chunks / 3 and status.chunks > 700
        best = reader.search(query, 1, mode="vector")[0]
        assert (best.path, best.start, best.locator.page) == ("2.txt", 0, 7)
    store.reindex(other)
    assert {path: store.text(path) for path in store.stamps()} == texts and store.check() == []


def test_the_language_notice(store, embedder):
    store.add(document("a.txt", "The tenant must give notice before the end of the month."))
    assert store.language_notice() is None
    store.add(document("b.txt", "Der Mieter muss die Kündigung vor dem Ende des Monats einreichen."))
    assert "50%" in store.language_notice() and "--embedder default" in store.language_notice()
    embedder.english_only = False
    store.reindex(embedder)
    assert store.language_notice() is None


def test_the_threads_that_run_models_do_not_grow_with_a_large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "usable_cpus", lambda: 64)
    with Store(tmp_path / "library.db", lambda name: BagOfWords()) as store:
        for pool, most in ((store.search_workers, 4), (store._ingestion_workers, 16)):
            release = threading.Event()
            before = threading.active_count()
            for _ in range(64):
                pool.submit(release.wait)
            started = threading.active_count() - before
            release.set()
            assert started == most
