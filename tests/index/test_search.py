import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edge_rag.index import Filter, IndexFault, Locator, Section, Store, blocks, vectors
from edge_rag.index.languages import is_foreign
from tests.index.stand_in import BagOfWords, document, prose

MODES = ("hybrid", "vector", "keyword")
SAMPLES = {
    "合同": "租户必须在合同到期前两个月通知房东。",
    "猫": "我家的小猫喜欢晒太阳。",
    "東京タワー": "昨日は友達と東京タワーへ行きました。",
    "계약": "임대 계약은 내년에 끝납니다.",
    "집": "오늘은 집에서 쉽니다.",
    "สัญญาเช่า": "ผู้เช่าต้องแจ้งก่อนสัญญาเช่าหมดอายุ",
    "ยา": "หมอสั่งให้กินยา",
    "مكتبة": "ذَهَبَ الطالبُ إلى المَكْتَبَةِ صباحاً",
    "किरायेदार": "किरायेदारों को दो महीने पहले सूचना देनी होगी।",
    "договор": "Срок ДОГОВОРА истекает весной.",
    "οδος": "Η ΟΔΌΣ είναι κλειστή.",
    "creme brulee": "La cre\u0300me brûlée est prête.",
    "STRASSE": "Die Straße ist gesperrt.",
    "istanbul": "İSTANBUL çok kalabalık.",
    "xr200b": "Order the XR-200B valve.",
    "XR-200C": "Order the ＸＲ２００Ｃ valve.",
    "XR-300B": "Order the XR-300B valve.",
    "4.2.17": "Fixed in release 4.2.17 of the driver.",
    "17.2.4": "Fixed in release 17.2.4 of the driver.",
    "max_retry_count": "Set maxRetryCount to three.",
    "http server": "class HTTPServerError(Exception): pass",
    "efficient": "A most e\ufb03\u00adcient engine.",
    "terminated": "Either side may terminate the lease.",
    "to be or not to be": "To be, or not to be, that is the question.",
    "٢٠٣١": "The plan runs until 2031.",
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory, real_embedder):
    with Store(tmp_path_factory.mktemp("samples") / "library.db", lambda name: real_embedder) as store:
        texts = [*SAMPLES.values(), "The physician prescribed antibiotics for her infection."]
        list(store.add_all(document("abcdefghijklmnopqrstuvwxyz"[at] * 3, text) for at, text in enumerate(texts)))
        yield store


@pytest.mark.parametrize("mode", ["keyword", "hybrid"])
@pytest.mark.parametrize("query", SAMPLES)
def test_every_script_and_identifier_is_found(samples, query, mode):
    assert samples.search(query, 1, mode=mode)[0].text == SAMPLES[query]


def test_meaning_is_found_without_a_shared_word(samples):
    query = "doctor gives medicine"
    assert samples.search(query, mode="keyword") == []
    for mode in ("hybrid", "vector"):  # the Thai sample says it too
        assert {hit.text[:13] for hit in samples.search(query, 2, mode=mode)} == {"The physician", SAMPLES["ยา"][:13]}


@given(st.text(st.characters(exclude_categories=())) | st.text('"*^-+:(){}\0 aNEAROR'))
@example("NEAR(a b) AND NOT terms:x")
@example("word" * 100_000)
@example(" ".join(map(str, range(5000))))
def test_any_string_is_a_query(samples, query):
    assert len(samples.search(query, 3)) == (3 if query.strip() else 0)


def test_titles_and_file_names_are_searched(store):
    list(store.add_all([document("in/Invoice_2031.txt", prose(1)), document("b.txt", prose(2, 3), title="Walrus")]))
    assert [hit.path for hit in store.search("invoice", mode="keyword")] == ["in/Invoice_2031.txt"]
    assert len(store.search("walrus", mode="keyword")) == 3


def test_neighbouring_chunks_of_a_record_are_one_hit(store, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_CHARACTERS", 700)  # so that some records cross blocks
    records = [prose(number, 2).replace(".", f" topic{number}.") for number in range(8)]
    text = "\n".join(records)
    starts = [text.index(record) for record in records]
    sections = [Section(at, at + len(one), Locator(id=str(at))) for at, one in zip(starts, records, strict=True)]
    store.add(document("a.jsonl", text, sections))
    for number, record in enumerate(records):
        hits = store.search(f"topic{number} {record}", 3)
        assert hits[0].text == record and len(hits) == 3
        assert all(hit.text == text[hit.start : hit.end] for hit in hits)


def test_bad_arguments_and_large_counts(store):
    assert store.search("nothing yet") == []
    store.add(document("a.txt", prose(1, 3)))
    assert all(len(store.search(prose(1, 3), 10**30, mode=mode)) == 3 for mode in MODES)
    for call in (lambda: store.search("a", 0), lambda: store.search("a", mode="x"), lambda: store.choose_index("x")):
        with pytest.raises(IndexFault):
            call()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("folders") / "library.db", lambda name: BagOfWords()) as store:
        store.add(document("/big/all.txt", "common common\n\n".join(prose(1, 400).split("\n\n")), mtime=100))
        for number, path in enumerate(["/a/r[1]/x.md", "/a/b/y.PDF", "/ab/z.md"], 2):
            store.add(document(path, prose(number, 6).replace(".", " common."), mtime=100 * number))
        store.choose_index("graph")
        store.tidy()
        yield store


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("where", "names"),
    [
        (Filter(paths=("/a",)), "xy"),
        (Filter(paths=("a/b/",)), "y"),
        (Filter(paths=("r[1]",)), "x"),
        (Filter(paths=("*.md",)), "xz"),
        (Filter(paths=("/ab/**/*.md", "y.*")), "yz"),
        (Filter(formats=(".pdf",)), "y"),
        (Filter(after=300), "yz"),
        (Filter(after=101, before=300), "x"),
        (Filter(paths=("/a",), formats=("md",)), "x"),
        (Filter(paths=("nowhere",)), ""),
    ],
)
def test_filters_return_all_that_they_allow(folders, mode, where, names):
    hits = folders.search("common", 15, mode=mode, where=where)
    assert sorted(hit.path.rpartition("/")[2][0] for hit in hits) == sorted(names * 6)


def assert_recall(store, embedder):
    chunks = np.array([embedder.embed_query(one.text) for path in store.stamps() for one in store.passages(path)])
    embedder.embedded.clear()
    found = 0
    for query in map(prose, range(1000, 1060)):
        store.searcher.recompute.cache_clear()
        third_best = np.sort(chunks @ embedder.embed_query(query))[-3]
        found += sum(hit.score > third_best - 1e-6 for hit in store.search(query, 3, mode="vector"))
    assert found / 180 >= 0.98
    assert len(embedder.embedded) / 60 <= 16


@pytest.mark.parametrize("index", ["scan", "graph"])
def test_recall_holds_after_half_is_replaced(store, embedder, index):
    store.choose_index(index)
    for added, removed in ((range(20), ()), (range(20, 30), range(0, 20, 2))):
        store.remove(map(str, removed))
        list(store.add_all(document(str(number), prose(number, 150)) for number in added))
        store.tidy()
        status = store.status()
        assert status.index == index
        assert status.vector_bytes <= {"scan": 0.04, "graph": 0.07}[index] * status.chunks * 384 * 4
        assert_recall(store, embedder)


def test_the_graph_follows_the_size_and_the_choice(store, monkeypatch):
    monkeypatch.setattr(vectors, "GRAPH_FROM", 100)

    def index_after(action, *arguments):
        action(*arguments)
        store.tidy()
        return store.status().index

    assert index_after(store.add, document("a", prose(1, 60))) == "scan"
    assert index_after(store.add, document("b", prose(2, 60))) == "graph"
    store.add(document("c", prose(3)))
    assert store.search(prose(3), 1, mode="vector")[0].path == "c"  # before it is linked
    assert index_after(store.remove, ["a"]) == "graph"
    assert index_after(store.remove, ["b"]) == "scan"
    assert index_after(store.choose_index, "graph") == "graph"
    assert index_after(store.choose_index, "scan") == "scan"


def test_recent_embeddings_are_not_recomputed(store, embedder):
    store.add(document("a", prose(1, 50)))
    first = store.search(prose(2), mode="vector")
    embedder.embedded.clear()
    assert store.search(prose(2), mode="vector") == first and store.search(prose(3))
    assert embedder.embedded == []


def test_the_reranker_reorders_english_only(store):
    class PrefersSeven:
        english_only = True

        def relevance(self, query, passage):
            return 100.0 * ("seven" in passage)

    list(store.add_all([document("a", "Haus house"), document("b", "Haus house with seven rooms and a garden")]))
    assert [(hit.path, hit.relevance) for hit in store.search("house", 1, reranker=PrefersSeven())] == [("b", 100)]
    hits = store.search("Wo ist das Haus?", 1, reranker=PrefersSeven())
    assert [(hit.path, hit.relevance) for hit in hits] == [("a", None)]


def test_languages_are_told_from_english():
    english = ["Who founded Los Angeles?", "def f(x): return x", "Where is the café?", "TGF-β binds SMAD3", "12 34", ""]
    others = ["¿Quién ganó el partido?", "Wie lang ist die Frist?", "合同何时到期", "Когда?", "Quel est le préavis ?"]
    assert [text for text in english + others if is_foreign(text)] == others
