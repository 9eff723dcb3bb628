"""An ingestion that names no path."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag import InputError, Library
from edge_rag.cli import main
from edge_rag.index import Store
from tests.support.ingesting import counts, reasons, write


def names(library, folder):
    return [Path(path).relative_to(folder).as_posix() for path in library.files()]


def test_folders_and_named_files_are_brought_up_to_date(library, folder):
    write(folder, {"a/1.txt": "one", "a/2.txt": "two", "a/in/3.txt": "three", "4.txt": "four", "5.txt": "five"})
    (folder / "empty").mkdir()
    library.ingest(folder / "a", folder / "4.txt", folder / "5.txt", folder / "empty")
    library.ingest(folder / "a/in")
    write(folder, {"a/1.txt": "uno", "a/in/new.txt": "new", "4.txt": "vier", "beside.txt": "no", "empty/6.txt": "six"})
    (folder / "a/2.txt").unlink(), (folder / "5.txt").unlink()

    notices = []
    assert counts(library.ingest(dry_run=True)) == counts(library.ingest(progress=notices.append)) == (2, 2, 1, 2)
    assert names(library, folder) == ["4.txt", "a/1.txt", "a/in/3.txt", "a/in/new.txt", "empty/6.txt"]
    assert library.text("4.txt") == "vier" and not any(event.stage == "notice" for event in notices)
    assert library.places() == [str(folder / name) for name in ("4.txt", "a", "a/in", "empty")]
    assert library.remove(folder / "a", folder / "empty") == 4 and library.places() == [str(folder / "4.txt")]


def test_what_was_left_out_or_removed_stays_out_until_its_folder_is_named(library, folder, monkeypatch):
    write(folder, dict.fromkeys(("d/a.txt", "d/private/b.txt", "d/old/c.txt", "d/zebra.txt", "d/e.md"), "text"))
    monkeypatch.chdir(folder)
    library.ingest("d", include=["*.txt"], exclude=["d/private/"])
    library.remove("d/old", "d/zebra.txt")
    monkeypatch.chdir(folder.parent)
    write(folder, {"d/new.txt": "new", "d/old/newer.txt": "newer"})
    library.ingest()
    assert names(library, folder) == ["d/a.txt", "d/new.txt"]
    assert not any(b"zebra" in file.read_bytes() for file in library.path.parent.glob("test.db*"))
    library.ingest(folder / "d")
    write(folder, {"d/private/later.md": "later"})
    assert counts(library.ingest()) == (1, 0, 7, 0)


def test_a_renamed_folder_is_followed_under_its_new_name_and_a_missing_one_keeps_its_documents(library, folder):
    library.ingest(write(folder / "old", {"a.txt": "one"}), write(folder / "away", {"b.txt": "two"}))
    library.ingest((folder / "old").rename(folder / "new"))
    shutil.rmtree(folder / "away")
    assert list(reasons(library.ingest().failed)) == ["away"]
    assert names(library, folder) == ["away/b.txt", "new/a.txt"]


@pytest.mark.parametrize("record", ["{}", "[", '{"x": {"include": [1]}}', '{"x": {"unknown": 1}}'])
def test_with_no_record_of_a_folder_only_its_documents_are_updated(library, folder, record):
    library.ingest(write(folder, {"a.txt": "one", "b.txt": "two", "left out.txt": "no"}), exclude=["left*"])
    with Store(library.path, None) as store:
        store.set_folders(record)
    (write(folder, {"a.txt": "uno"}) / "b.txt").unlink()
    events = []
    assert counts(library.ingest(progress=events.append)) == (0, 1, 0, 1)
    assert f"New files in {folder} are not taken" in events[0].message


@pytest.mark.skipif(os.name != "posix", reason="makes a link")
def test_a_link_to_another_followed_folder_adds_no_copies(library, folder):
    write(folder, {"a/1.txt": "one", "b/2.txt": "two"})
    (folder / "a/link").symlink_to(folder / "b")
    library.ingest(folder / "a", folder / "b")
    assert counts(library.ingest()) == (0, 0, 2, 0)


PLACES = st.sampled_from(["", "a", "a/b", "c"])
PATTERNS = st.sampled_from([(), (), ("b/",), ("*.md",)])


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.tuples(PLACES, PATTERNS | st.none()), min_size=1, max_size=4))
def test_with_no_file_changed_it_changes_nothing(library, tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("steps").resolve()
    write(folder, {f"{place}{name}": place + name for place in ("", "a/", "a/b/", "c/") for name in ("1.txt", "2.md")})
    with Library(folder.with_suffix(".db")) as fresh:
        fresh.ingest(folder / "1.txt")
        for place, exclude in steps:
            if exclude is not None:
                fresh.ingest(folder / place, exclude=exclude)
            elif fresh.files([folder / place]):
                fresh.remove(folder / place)
        before = fresh.files()
        assert not fresh.places() or counts(fresh.ingest()) == (0, 0, len(before), 0)


def test_the_commands_update_and_list(library, folder, capsys, monkeypatch):
    def run(*arguments):
        return main([*arguments, "--library", str(library.path)]), *capsys.readouterr()

    with pytest.raises(InputError, match="nothing to bring up to date"):
        library.ingest()
    assert run("list")[:2] == (0, "") and not library.path.exists()
    library.ingest(write(folder, {"bill 2024-03-05.txt": "one"}))
    monkeypatch.chdir(write(folder, {"sub/new\x1b.md" if os.name == "posix" else "sub/new.md": "two"}))
    assert run("ingest")[1].startswith("1 added, 0 updated, 1 unchanged")
    assert run("ingest", "--exclude", "x")[0] == 2
    assert run("list")[1].splitlines()[0] == "2024-03-05       1  bill 2024-03-05.txt"
    assert len(lines := run("list", "sub")[1].splitlines()) == 1 and "\x1b" not in lines[0]
    assert [each["name"] for each in json.loads(run("list", "*.txt", "--json")[1])] == ["bill 2024-03-05.txt"]
