"""What macOS and Windows do to names and to output, imitated where this system does not do it."""

import io
import os
import stat
import sys
import unicodedata
from types import SimpleNamespace

import pytest

from edge_rag import cli
from edge_rag.cli.kv_commands import file_to_pin
from edge_rag.ingest import names, walk
from tests.support.ingesting import counts, write

COMPOSED = "Kündigung.txt"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)


@pytest.mark.parametrize(("stored", "typed"), [(DECOMPOSED, COMPOSED), (COMPOSED, DECOMPOSED)])
def test_an_accented_name_is_found_in_either_form(library, folder, stored, typed):
    write(folder, {stored: "Zum Monatsende.", "other.txt": "No."})
    assert library.ingest(folder, exclude=[typed]).added == 1
    library.ingest(folder)
    assert library.text(typed) == library.text(typed.upper()) == "Zum Monatsende."
    assert library.files([f"*{typed[:4]}*"]) == [str(file_to_pin(typed, library.path))] == [str(folder / stored)]


@pytest.mark.skipif(sys.platform != "linux", reason="imitates a disk that ignores case")
def test_a_folder_typed_in_another_case_is_the_same_folder(library, folder, monkeypatch):
    write(folder, {"Papers/a.txt": "one", "Both/b.txt": "two", "bOTH/b.txt": "three"})
    assert [names.absolute(folder / name) for name in ("Both", "bOTH", "papers")] == [
        str(folder / name) for name in ("Both", "bOTH", "papers")
    ]
    # Such a disk opens these names too, does not list them, and has no link to resolve.
    aliases = {"papers", "PAPERS"}
    for alias in aliases:
        (folder / alias).symlink_to("Papers")
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: [name for name in listdir(path) if name not in aliases])
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)
    names._listing.cache_clear()
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(names, "as_on_disk", str)
        library.ingest(folder / "papers", folder / "Both", folder / "bOTH")
    assert counts(library.ingest(folder / "papers")) == (1, 0, 0, 1)
    assert counts(library.ingest(folder / "PAPERS")) == (0, 0, 1, 0)
    assert counts(library.ingest()) == (0, 0, 3, 0)
    assert library.remove(folder / "papers") == 1 and len(library.files()) == 2


def test_what_the_finder_hides_is_hidden(monkeypatch):
    def entry(flags):
        return SimpleNamespace(name="a.txt", stat=lambda follow_symlinks: SimpleNamespace(st_flags=flags))

    monkeypatch.setattr(walk, "_HAS_HIDDEN_FLAGS", True)
    assert [walk._is_hidden(entry(flags)) for flags in (stat.UF_HIDDEN, stat.UF_COMPRESSED)] == [True, False]


def test_wildcards_are_expanded_and_redirected_output_is_whole(library, folder, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        return cli.main([*arguments, "--library", str(library.path)]), out.buffer.getvalue().decode()

    monkeypatch.chdir(
        write(folder, {"[1] a.txt": "契約 Łódź", "[1] b.txt": "two", "[1] c.md": "three", "1 d.txt": "no"})
    )
    monkeypatch.setattr(cli, "_ON_WINDOWS", True)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    assert run("ingest", "[1]*.txt")[1].startswith("2 added") and run("ingest", "*.pdf")[0] == 1
    assert run("show", "[1] a.txt")[1].strip() == "契約 Łódź"
    assert run("remove", "??? b.*")[1].strip() == "Removed 1 document."
