import errno
import os
import random
import shutil

import pytest

from edge_rag import InputError, Library, readers
from edge_rag.ingest import pool
from edge_rag.readers import ocr
from tests.index.stand_in import prose
from tests.support.documents import PDF_PICTURE, docx, paragraph, pdf, placed
from tests.support.ingesting import counts, held, reasons, write


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are handed to a worker."""
    names, parse = [], pool._Worker.replies

    def recording(worker, job):
        names.append(os.path.basename(job.path))
        return parse(worker, job)

    monkeypatch.setattr(pool._Worker, "replies", recording)
    return names


def test_a_second_run_opens_nothing_and_says_the_same(library, folder, opened):
    files = {"a.txt": "one", "b/c.MD": "two", "empty.txt": "", "bad.docx": "x", "blob": bytes(range(256)), "a.mp3": "x"}
    first = library.ingest(write(folder, files))
    assert counts(first) == (2, 0, 0, 0)
    assert reasons(first.skipped) == {"empty.txt": "no text", "blob": "binary file", "a.mp3": "audio or video"}
    assert list(reasons(first.failed)) == ["bad.docx"]
    opened.clear()
    second = library.ingest(folder, folder / "b", folder / "a.txt")
    assert (counts(second), opened) == ((0, 0, 2, 0), [])
    assert (second.failed, reasons(second.skipped)) == (first.failed, reasons(first.skipped))
    assert list(library.status().failed) == first.failed


def test_an_edit_embeds_only_what_changed(library, folder):
    paragraphs = prose(1, 200).split("\n\n")
    first = library.ingest(write(folder, {"a.txt": "\n\n".join(paragraphs)}))
    paragraphs.insert(20, "The boiler was serviced in October.")
    second = library.ingest(write(folder, {"a.txt": "\n\n".join(paragraphs)}))
    assert counts(second) == (0, 1, 0, 0)
    assert 0 < second.embedded <= first.embedded / 10
    assert "boiler" in library.search("boiler serviced", k=1)[0].text


def test_moved_copied_and_touched_files_are_not_embedded_again(library, folder):
    library.ingest(write(folder, {name: prose(name, 5) for name in ("a.md", "b.txt", "c.txt", "d.txt")}))
    (folder / "new").mkdir()
    (folder / "a.md").rename(folder / "new" / "z.md")
    shutil.copy(folder / "b.txt", folder / "copy.txt")
    os.utime(folder / "c.txt", (1e9, 1e9))
    (folder / "d.txt").unlink()
    report = library.ingest(folder)
    assert (counts(report), report.embedded) == ((2, 0, 2, 2), 0)
    assert sorted(map(os.path.basename, held(library.path))) == ["b.txt", "c.txt", "copy.txt", "z.md"]


@pytest.mark.skipif(os.name != "posix", reason="Windows keeps no change time")
def test_an_edit_that_keeps_the_size_and_time_is_seen(library, folder):
    library.ingest(write(folder, {"a.txt": "one"}))
    before = (folder / "a.txt").stat()
    os.utime(write(folder, {"a.txt": "two"}) / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (library.ingest(folder).updated, library.text("a.txt")) == (1, "two")


def test_newer_readers_read_everything_again(library, folder, monkeypatch):
    library.ingest(write(folder, {"a.txt": "one"}))
    monkeypatch.setattr(readers, "VERSION", readers.VERSION + 1)
    report = library.ingest(folder)
    assert (counts(report), report.embedded) == ((0, 1, 0, 0), 0)


def test_a_missing_root_deletes_nothing(library, folder, tmp_path):
    other = write(tmp_path / "docs-2", {"b.txt": "two"})
    library.ingest(write(folder, {"a.txt": "one"}), other)
    folder.rename(tmp_path / "away")
    with pytest.raises(InputError, match=r"nothing was removed.*keeps its 1 document"):
        library.ingest(folder)
    assert "nothing was removed" in reasons(library.ingest(folder, other).failed)["docs"]
    assert library.status().documents == 2
    assert (library.remove(folder), library.text("b.txt")) == (1, "two")


def test_a_file_that_goes_bad_keeps_its_last_good_text(library, folder):
    good = {"a.docx": docx(paragraph("one")), "b.txt": "two"}
    library.ingest(write(folder, good))
    report = library.ingest(write(folder, {"a.docx": good["a.docx"][:50], "b.txt": bytes(500)}))
    assert ["last good text" in reason for reason in reasons(report.failed).values()] == [True, True]
    assert (library.text("a.docx"), library.text("b.txt")) == ("one", "two")
    assert counts(library.ingest(write(folder, good))) == (0, 0, 2, 0)
    assert library.status().failed == ()


def test_an_emptied_file_loses_its_text_and_a_deleted_one_its_failure(library, folder):
    library.ingest(write(folder, {"a.txt": "one", "bad.pdf": "x"}))
    (folder / "bad.pdf").unlink()
    assert counts(library.ingest(write(folder, {"a.txt": "\n"}))) == (0, 0, 0, 1)
    assert (library.status().documents, library.status().failed) == (0, ())


def test_a_partly_read_file_is_reported_and_tried_again_when_ocr_arrives(library, folder, monkeypatch, opened):
    monkeypatch.setattr(pool, "_PROGRAM", "import sys; sys.modules['rapidocr'] = None; " + pool._PROGRAM)
    monkeypatch.setattr(ocr, "available", lambda: False)
    write(folder, {"a.pdf": pdf(placed(9, 9, "Typed"), PDF_PICTURE)})
    for expected in ((1, 0, 0, 0), (0, 0, 1, 0)):
        report = library.ingest(folder)
        assert (counts(report), reasons(report.incomplete)) == (expected, {"a.pdf": f"page 2 {ocr.NEEDED}"})
    assert (opened, list(library.status().incomplete)) == (["a.pdf"], report.incomplete)
    monkeypatch.setattr(ocr, "available", lambda: True)
    assert reasons(library.ingest(folder, dry_run=True).planned) == {"a.pdf": "update"}


def test_a_password_given_later_opens_the_file_for_good(library, shared_data):
    path = shared_data / "documents" / "password-protected.pdf"
    assert "password" in library.ingest(path).failed[0].reason
    assert "password" in library.ingest(path, passwords="caf\udce9").failed[0].reason  # typed in another encoding
    assert library.ingest(path, passwords="openpassword").added == 1
    assert counts(library.ingest(path)) == (0, 0, 1, 0)
    library.close()
    assert b"openpassword" not in library.path.read_bytes()


def test_a_dry_run_changes_nothing(library, folder):
    assert library.ingest(write(folder, {"a.txt": "one", "b.txt": "two"}), dry_run=True).added == 2
    assert list(library.path.parent.iterdir()) == []
    library.ingest(folder)
    (folder / "a.txt").unlink()
    before = held(library.path)
    report = library.ingest(write(folder, {"b.txt": "three", "c.txt": "four"}), dry_run=True)
    assert reasons(report.planned) == {"a.txt": "remove", "b.txt": "update", "c.txt": "add"}
    assert held(library.path) == before
    assert counts(library.ingest(folder)) == counts(report)


def test_leaving_a_file_out_does_not_remove_it(library, folder):
    library.ingest(write(folder, {"a.txt": "one", "b.md": "two"}), include=["*.txt"])
    assert counts(library.ingest(folder, exclude="*.txt")) == (1, 0, 0, 0)
    assert library.status().documents == 2


def test_any_history_ends_as_a_fresh_library_would(library, folder, home):
    generator = random.Random(3)
    names = [f"{place}{name}.txt" for place in ("", "x/", "x/y/") for name in "abc"]
    for _ in range(6):
        write(
            folder, {name: prose(generator.randrange(4), generator.randrange(6)) for name in generator.sample(names, 4)}
        )
        first, second = generator.sample(sorted(folder.rglob("*.txt")), 2)
        first.replace(second)
        library.ingest(folder)
    with Library(home / "fresh.db") as fresh:
        fresh.ingest(folder)
    assert (held(library.path), library.check()) == (held(fresh.path), [])


def test_progress_rises_to_its_total(library, folder):
    events = []
    library.ingest(write(folder, {"a.txt": prose(1, 40), "b.txt": "", "c.pdf": "bad"}), progress=events.append)
    done = [event.done for event in events if event.stage == "ingest"]
    assert done == sorted(done) and len(set(done)) > 5
    assert {event.total for event in events if event.stage == "ingest"} == {done[-1]}


def test_excluding_a_file_forgets_that_it_failed(library, folder):
    write(folder, {"old/a.docx": "x", "b.DOCX": "x", "c.pdf": "x", "held.docx": docx(paragraph("Keys"))})
    library.ingest(folder)
    library.ingest(write(folder, {"held.docx": "x"}))
    for options in ({"include": "*.txt"}, {"exclude": "*.docx", "dry_run": True}):
        library.ingest(folder, **options)
        assert len(library.status().failed) == 4
    assert library.ingest(folder, exclude=["old/", "b.docx", "held.*"]).removed == 0
    assert reasons(library.status().failed).keys() == {"c.pdf", "held.docx"}  # Its text is held, and out of date.
    assert library.text("held.docx") == "Keys"
    assert len(library.ingest(folder).failed) == 4


def test_a_path_that_may_not_be_looked_at_is_not_called_missing(library, folder, monkeypatch):
    def refusing(path, *arguments, stat=os.stat, **options):
        if str(path).endswith("a.txt"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, *arguments, **options)

    write(folder, {"a.txt": "one"})
    monkeypatch.setattr(os, "stat", refusing)
    with pytest.raises(InputError, match=r"a\.txt cannot be opened: Permission denied"):
        library.ingest(folder / "a.txt")
