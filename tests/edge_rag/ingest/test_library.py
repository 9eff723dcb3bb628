import datetime
import json
import os
import queue
import subprocess
import sys
import threading

import pytest

from edge_rag import InputError, Library, LibraryError
from edge_rag.models import search_models
from edge_rag.readers import ocr
from tests.index.stand_in import prose
from tests.support.documents import pdf, placed
from tests.support.ingesting import write

FILES = {
    "lease.md": "# Lease\n\nSigned in May.\n\n## Notice\n\nTwo months, in writing.\n",
    "old/scan.pdf": pdf("", placed(9, 9, "The boiler was serviced.")),
    "staff.csv": "Staff\n\nname;city\nZoë;Köln\n",
    "faq.jsonl": '{"_id": "q7", "title": "Keys", "text": "Under the mat."}\n',
}


@pytest.mark.parametrize(
    ("query", "name", "location"),
    [
        ("months writing", "lease.md", "lines 5-7, Lease > Notice"),
        ("boiler", "scan.pdf", "page 2"),
        ("Köln", "staff.csv", "rows 1-4, Staff"),
        ("mat", "faq.jsonl", "record q7"),
    ],
)
def test_a_hit_says_where_it_is(library, folder, query, name, location):
    library.ingest(write(folder, FILES))
    (hit,) = library.search(query, k=1)
    assert (os.path.basename(hit.path), hit.location) == (name, location)
    assert (hit.id, hit.page) == ({"faq.jsonl": "q7"}.get(name), {"scan.pdf": 2}.get(name))
    assert library.text(hit.path)[hit.start : hit.end] == hit.text


def test_every_chunk_of_a_long_table_or_text_has_its_own_rows_and_lines(library, folder):
    table = "item,cost\n" + "".join(f"item{row},{row}\n" + "\n" * (row % 50 == 0) for row in range(400))
    library.ingest(write(folder, {"a.csv": table, "b.txt": prose(1, 40).replace("\n", "\r\n")}))
    for hit in library.search("item", k=1000, mode="vector"):
        if hit.row:
            assert table.split("\n")[hit.last_row - 1].split(",")[0] in hit.text.split("\n")[-1].split()
        else:
            assert hit.text in "\n".join(prose(1, 40).split("\n")[hit.line - 1 : hit.last_line])


def test_filters(library, folder, monkeypatch):
    os.utime(write(folder, FILES) / "staff.csv", (1e9, 1e9))
    library.ingest(folder)
    monkeypatch.chdir(folder / "old")

    def names(**filters):
        return {os.path.basename(hit.path) for hit in library.search("anything", k=9, mode="vector", **filters)}

    assert names(paths=["."]) == names(paths="old") == names(types=[".PDF"]) == {"scan.pdf"}
    assert names(paths=["*.md", folder / "faq.jsonl"]) == {"lease.md", "faq.jsonl"}
    assert names(before=datetime.date(2002, 1, 1), after=datetime.date(1, 1, 1)) == {"staff.csv"}
    assert names(after=datetime.date(2002, 1, 1), types="csv") == set()


def test_text_and_remove_name_what_they_cannot_find(library, folder):
    library.ingest(write(folder, FILES | {"old/lease.md": "Void", "older.txt": "Stays", "bad.pdf": "x"}))
    assert (library.text(folder / "lease.md"), library.text("old/lease.md")) == (FILES["lease.md"], "Void")
    for name, message in (("lease.md", "2 files are called"), ("bad.pdf", "damaged"), ("ease.md", "holds no file")):
        with pytest.raises(InputError, match=message):
            library.text(name)
    with pytest.raises(InputError, match="holds nothing"):
        library.remove(folder / "old", folder / "ol")
    assert (library.remove(folder / "old"), library.text("older.txt")) == (2, "Stays")
    assert (folder / "old" / "lease.md").exists()


def test_only_ingesting_creates_a_library(library, folder):
    for call in (lambda: library.search("a"), lambda: library.text("a"), lambda: library.remove("a"), library.reindex):
        with pytest.raises(LibraryError, match="is empty"):
            call()
    for call in (
        library.ingest,
        lambda: library.ingest(""),
        lambda: library.search("a", 0),
        lambda: library.search("a", mode="x"),
    ):
        with pytest.raises(InputError):
            call()
    assert (library.status().documents, library.check(), library.path.exists()) == (0, [], False)
    library.close()
    with pytest.raises(LibraryError, match="closed"):
        library.ingest(folder)


def test_a_file_that_is_not_a_library_is_left_alone(library, folder):
    with pytest.raises(LibraryError, match="not an edge-rag library"):
        Library(write(folder, {"notes.txt": "My only copy"}) / "notes.txt").ingest(folder)
    assert [path.read_text() for path in folder.iterdir()] == ["My only copy"]


def test_another_embedder_is_refused_until_reindexing(library, folder):
    library.ingest(write(folder, FILES))
    with Library(library.path, embedder="other/model") as other, pytest.raises(LibraryError, match="reindex"):
        other.ingest(folder)
    library.reindex("other/model")
    assert (library.status().embedder, library.search("boiler", k=1)[0].page) == ("other/model", 2)


def test_a_writers_callback_does_not_hear_of_another_threads_work(library, folder, monkeypatch):
    library.ingest(write(folder, FILES))
    told = []

    def refuse(offline, progress, name):
        told.append(progress)
        raise InputError("no reranker")

    def search():
        with pytest.raises(InputError):
            library.search("boiler", rerank=True)

    def search_meanwhile(event):
        searching = threading.Thread(target=search)
        searching.start()
        searching.join()

    monkeypatch.setattr(search_models, "load_reranker", refuse)
    library.ingest(write(folder, {"new.txt": "More words."}), progress=search_meanwhile)
    assert set(told) == {None}


def test_the_commands(run_command, folder):
    def as_json(*arguments, status=0):
        result = run_command(*arguments, "--json", cwd=folder)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)

    write(folder, FILES | {"bad.docx": "x", "a.mp3": "x"})
    report = as_json("ingest", ".", "--index", "graph", status=3)
    assert (report["added"], report["failed"][0]["path"]) == (4, str(folder / "bad.docx"))
    assert run_command("ingest", ".", cwd=folder).stdout.splitlines() == [
        "0 added, 0 updated, 4 unchanged, 0 removed, 1 skipped, 1 failed; 0 chunks embedded.",
        "Skipped, audio or video: a.mp3",
        f"Failed: bad.docx: {report['failed'][0]['reason']}",
    ]
    (hit,) = as_json("search", "heating repair", "-k", "1", "--mode", "vector", "--rerank", "--after", "2001-01-01")
    assert (hit["page"], hit["id"], hit["text"]) == (2, None, "The boiler was serviced.")
    assert hit["relevance"] is not None
    assert as_json("show", "lease.md") == {"text": FILES["lease.md"]}
    assert as_json("remove", "old") == {"removed": 1}
    status = as_json("status")
    assert (status["documents"], status["index"], status["failed"]) == (3, "graph", report["failed"])
    assert all(status["bytes"][part] > 0 for part in ("text", "keywords", "vectors", "total"))
    assert as_json("reindex")["chunks"] == status["chunks"]


def test_watching(folder, tmp_path):
    command = [sys.executable, "-m", "edge_rag", "ingest", "--watch", write(folder, {"a.txt": "one"})]
    lines = queue.Queue()

    def expect(words):
        while words not in lines.get(timeout=120):
            pass

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        reader = threading.Thread(target=lambda: list(map(lines.put, process.stdout)), daemon=True)
        reader.start()
        try:
            expect("Watching")
            folder.rename(tmp_path / "unplugged")
            expect("nothing was removed")
            write(tmp_path / "unplugged", {"a.txt": "two", "b.txt": "three"}).rename(folder)
            expect("1 added, 1 updated")
        finally:
            process.terminate()
            reader.join(120)
    assert Library().text("a.txt") == "two"


@pytest.mark.skipif(ocr.available(), reason="OCR would read them")
def test_photographs_are_no_failure(library, folder):
    write(folder, {"a.txt": "one", "holiday.JPG": b"\xff\xd8\xff"})
    for _ in range(2):
        report = library.ingest(folder)
        assert report.failed == [] and "needs OCR" in report.skipped[0].reason
    assert library.status().failed == ()


def test_any_text_is_embedded_whole_and_reranked(notes_library, tmp_path):
    filler, boiler = "The tomatoes are watered on Tuesday. " * 80, "The boiler was serviced in October. " * 80
    with Library() as library, Library(tmp_path / "none.db") as absent:
        query, garden, both = library.embed(["Who serviced the boiler?", filler, filler + boiler])
        assert absent.embed([filler]) == [garden] and not absent.path.exists()
        near, far = (sum(a * b for a, b in zip(query.vector, each.vector, strict=True)) for each in (both, garden))
        assert near > far + 0.1 and both.tokens > garden.tokens > 512
        assert sum(value**2 for value in both.vector) == pytest.approx(1, 1e-5)
        [hit] = library.search("Who serviced the boiler?", 1, rerank=True)
        right, wrong = absent.rerank("Who serviced the boiler?", [hit.text, filler])
        assert right > 0 > wrong
