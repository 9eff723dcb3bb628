"""Text that has left a library leaves the caches too, even if the run that dropped it never ended."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from edge_rag import InputError, Library, StorageError, paths, stored_kv
from edge_rag.errors import EdgeRagError
from edge_rag.index import Store
from edge_rag.runtime.kv.store import Header, KvStore
from tests.index.stand_in import prose
from tests.support.ingesting import write
from tests.support.namespaces import fill, in_a_process, mount, with_mounts

WORD = "xqzzyplughworth"


def cache(*files):
    for number, file in enumerate(files):
        header = Header("model", 1, 1, 0, [str(file)])
        KvStore(stored_kv.folder()).write(str(number), header, [1], [1], [memoryview(b"rows")], 4)
    write(paths.packed_folder(), {"model.states": "states"})


def cached():
    sources = [entry.header.sources[0] for entry in KvStore(stored_kv.folder()).entries()]
    return sorted(map(os.path.basename, (*sources, *paths.packed_folder().iterdir())))


def has_word(library_path):
    return any(WORD[4:].encode() in file.read_bytes() for file in library_path.parent.glob(f"{library_path.name}*"))


@pytest.fixture
def held(library, folder):
    library.ingest(write(folder, {"a.txt": f"The code is {WORD}.", "b.txt": prose(1, 100)}))
    cache(folder / "a.txt", folder / "b.txt")
    assert has_word(library.path) and cached() == ["a.txt", "b.txt", "model.states"]
    return library


@pytest.mark.parametrize("how", ["ingest", "refresh"])
@pytest.mark.parametrize("change", [os.unlink, lambda file: file.write_text("No code.")], ids=["deleted", "edited"])
def test_old_text_leaves_the_file_and_the_caches(held, folder, change, how):
    change(folder / "a.txt")
    held.ingest(folder) if how == "ingest" else held.refresh(*held.files())
    assert not has_word(held.path) and cached() == ["b.txt"] and held.check() == []


@pytest.mark.parametrize("how", ["delete", "remove"])
def test_what_was_embedded_of_an_unfinished_file_goes_with_it(held, folder, how):
    def stop(event):
        if event.done > event.total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        held.ingest(write(folder, {"zanzibar.txt": prose(2, 400)}), progress=stop)
    with Store(held.path, None) as store:
        assert store.unfinished() == {str(folder / "zanzibar.txt")}
    (folder / "zanzibar.txt").unlink()
    held.ingest(folder) if how == "delete" else held.remove(folder / "zanzibar.txt")
    assert b"zanzibar" not in held.path.read_bytes()


def killed_ingestion(library_path, folder):
    Store.tidy = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    Library(library_path).ingest(folder)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_any_next_run_completes_what_a_killed_one_began(held, folder):
    held.close()
    with pytest.raises(AssertionError):
        in_a_process(killed_ingestion, held.path, write(folder, {"a.txt": "No code."}))
    assert has_word(held.path) and "a.txt" in cached()
    with Library(held.path) as library:
        assert library.text("a.txt") == "No code."
    assert not has_word(held.path) and cached() == ["b.txt"]


READER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
print(db.execute("BEGIN").execute("SELECT count(*) FROM settings").fetchall(), flush=True)
sys.stdin.read()
"""


def test_a_program_that_goes_on_reading_holds_up_no_question_and_no_search(held, folder, monkeypatch):
    waits, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **options: waits.append(words[-1]) or run(words, **options))
    with subprocess.Popen([sys.executable, "-c", READER, held.path], stdin=-1, stdout=-1) as reader:
        reader.stdout.readline()
        assert held.refresh(str(write(folder, {"a.txt": "No code."}) / "a.txt")) == []
        with Library(held.path) as library:
            assert library.search("code", 1, mode="keyword")[0].text == "No code." and cached() == ["b.txt"]
    assert waits == ["1", "1"]
    with Library(held.path) as library:
        assert library.check() == [] and not has_word(held.path)


def remove_on_a_nearly_full_disk(folder):
    docs = write(folder / "docs", {f"{number}.txt": prose(number, 60) for number in range(30)} | {"a.txt": WORD})
    with Library(original := folder / "library.db") as library:
        library.ingest(docs)
    disk, outcomes = mount(folder / "disk"), set()
    for room in (0, 40_000, 90_000, 150_000, 3 * original.stat().st_size):
        path, filler = disk / os.path.basename(shutil.copy(original, disk)), fill(disk, room)
        try:
            with Library(path) as library:
                outcomes.add(library.remove(docs / "a.txt"))
        except EdgeRagError as error:
            assert "full" in str(error)
            filler.unlink()
            with Library(path) as library:
                outcomes.add(f"retried: {library.remove(docs / 'a.txt')}")
        with Library(path) as library:
            assert not has_word(path) and len(library.files()) == 30
            with pytest.raises((InputError, StorageError)):
                library.remove(docs / "a.txt")
        for file in disk.iterdir():
            file.unlink()
    assert outcomes == {"retried: 1", "retried: 0", 1}, outcomes


def test_a_removal_that_runs_out_of_room_is_completed_by_its_retry(tmp_path):
    with_mounts(remove_on_a_nearly_full_disk, tmp_path)
