"""Indexes built by the leann package. The slow tests use the real package; the others only its files' layout."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import pytest

from edge_rag.index import Filter, IndexFault, LeannIndex, is_leann_index

PASSAGES = [
    ("The cat sleeps on the sofa all afternoon.", {"file_path": "/notes/pets.md"}),
    ("Income tax returns are due in April.", {"source": "/papers/tax.pdf", "page_label": "3"}),
    ("Tighten the XR-200 valve\u2028with a spanner.", {}),
    ("Dogs need a long walk every morning.", {"file_path": "/notes/pets.md"}),
]


@pytest.fixture
def base(tmp_path):
    base, offsets = tmp_path / "documents.leann", {}
    with open(f"{base}.passages.jsonl", "wb") as file:
        for number, (text, metadata) in [(0, ("A deleted cat.", {})), *enumerate(PASSAGES)]:
            offsets[str(number)] = file.tell()
            record = {"id": str(number), "text": text, "metadata": metadata}
            file.write(f"{json.dumps(record, ensure_ascii=False)}\n".encode())
    (tmp_path / "documents.leann.passages.idx").write_bytes(pickle.dumps(offsets))
    write_meta(base)
    return base


def write_meta(base, index_path="documents.leann.passages.idx", **settings):
    source = {"type": "jsonl", "path": "documents.leann.passages.jsonl", "index_path": index_path}
    meta = {"embedding_model": "some/model", "passage_sources": [source]} | settings
    base.with_name("documents.leann.meta.json").write_text(json.dumps(meta))


def test_an_index_is_named_in_any_usual_way(base):
    assert all(map(is_leann_index, (base, base.parent, f"{base}.meta.json")))
    assert not any(map(is_leann_index, (f"{base}.passages.jsonl", base.parent / "new.db")))


def test_keywords_text_and_status_need_no_leann(base):
    with closing(LeannIndex(base)) as index:
        (hit,) = index.search("taxes", mode="keyword")
        assert (hit.path, hit.locator.page, hit.locator.id) == ("/papers/tax.pdf", 3, "1")
        assert [hit.text for hit in index.search("cat xr200", mode="keyword", where=Filter(formats=("md",)))] == [
            PASSAGES[0][0]
        ]
        assert index.text("/notes/pets.md") == f"{PASSAGES[0][0]}\n\n{PASSAGES[3][0]}"
        assert (index.status().documents, index.status().chunks) == (3, 4)


@pytest.mark.skipif(find_spec("leann") is not None, reason="leann is installed")
def test_a_missing_extra_gives_its_install_command(base):
    with closing(LeannIndex(base)) as index, pytest.raises(IndexFault, match=r"pip install .*\[leann\]"):
        index.search("cat")


def test_a_query_is_never_sent_to_a_service(base):
    write_meta(base, embedding_mode="openai")
    with closing(LeannIndex(base)) as index, pytest.raises(IndexFault, match="sends no text"):
        index.search("cat")


def test_a_pickle_that_holds_code_is_refused(base):
    (base.parent / "documents.leann.passages.idx").write_bytes(pickle.dumps({"0": os.getcwd}))
    with pytest.raises(IndexFault, match="would run"):
        LeannIndex(base)


def test_metadata_that_names_another_file_is_refused(base):
    (other := base.parent / "other.idx").write_bytes(pickle.dumps({}))
    write_meta(base, index_path=str(other))
    with pytest.raises(IndexFault, match="outside the index"):
        LeannIndex(base)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("leann") is None, reason="needs the leann extra")
@pytest.mark.parametrize("pruned", [True, False])
def test_a_real_index_is_searched_in_place(tmp_path, run_command, pruned):
    build = f"""
import leann
model = "sentence-transformers/all-MiniLM-L6-v2"
builder = leann.LeannBuilder("hnsw", model, is_recompute={pruned}, is_compact={pruned})
for text, metadata in {PASSAGES!a}:
    builder.add_text(text, metadata)
builder.build_index({str(tmp_path / "documents.leann")!a})
"""
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with closing(LeannIndex(tmp_path)) as index:
        assert index.search("kitten napping", 2, mode="vector")[0].text == PASSAGES[0][0]
        assert index.search("xr200", 1)[0].text == PASSAGES[2][0]
        assert [hit.locator.page for hit in index.search("kitten", where=Filter(formats=("pdf",)))] == [3]
    done = run_command("search", "money owed to the state", "-k", 1, "--json", "--library", tmp_path)
    assert [hit["path"] for hit in json.loads(done.stdout)] == ["/papers/tax.pdf"], done.stderr
    if pruned:
        model = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-tokens", 8)
        done = run_command("ask", "When are tax returns due?", *model, "--json", "--library", tmp_path)
        assert json.loads(done.stdout)["sources"][0]["path"] == "/papers/tax.pdf", done.stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
