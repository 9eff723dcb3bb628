import os
import shutil
import subprocess
import sys

import pytest

from edge_rag import InputError, Library
from edge_rag.ingest.walk import File, Selection
from tests.support.ingesting import counts, reasons, write

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def found(root, *others, **patterns):
    files = Selection(**patterns).walk([str(path) for path in (root, *others)])
    return sorted(os.path.relpath(file.path, root).replace(os.sep, "/") for file in files if isinstance(file, File))


def test_hidden_files_are_taken_only_by_name(folder):
    write(folder, dict.fromkeys(["a.txt", ".env", ".git/config", "~$a.docx", "Thumbs.db", ".notes/b.txt"], "x"))
    assert found(folder) == ["a.txt"]
    assert found(folder, folder / ".notes", folder / ".env") == [".env", ".notes/b.txt", "a.txt"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git as the oracle")
def test_gitignore_agrees_with_git(folder):
    names = [
        f"{place}{name}"
        for place in ("", "build/", "src/", "src/build/", "src/x/")
        for name in ("a.log", "keep.log", "b.md")
    ]
    ignores = {
        ".gitignore": "*.log\r\n!keep.log\r\n/build/\r\n# b.md\r\n!\r\n",
        "src/.gitignore": "!a.log\nx/b.md\nbuild\n",
    }
    write(folder, dict.fromkeys(names, "x") | ignores | {"src/build/.gitignore": "!*"})
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    for root in (folder, folder / "src", folder / "src" / "x"):
        command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        listed = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.split()
        assert found(root) == sorted(name for name in listed if not name.endswith(".gitignore"))
    assert found(folder / "build") == ["a.log", "b.md", "keep.log"]  # Ignored, but asked for.


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"include": ["*.pdf"]}, ["A.PDF", "old/c.pdf"]),
        ({"include": ["old"]}, ["old/c.pdf", "old/d.txt"]),
        ({"include": ["*.pdf", "b.*"], "exclude": ["old/"]}, ["A.PDF", "b.txt"]),
        ({"exclude": ["old/*.txt", "*.pdf"]}, ["b.txt"]),
        ({"exclude": ["./docs/old"]}, ["A.PDF", "b.txt"]),
        ({"exclude": ["{folder}/old/**"]}, ["A.PDF", "b.txt"]),
        ({"exclude": ["docs"]}, ["A.PDF", "b.txt", "old/c.pdf", "old/d.txt"]),
    ],
)
def test_include_and_exclude(folder, monkeypatch, patterns, expected):
    write(folder, dict.fromkeys(["A.PDF", "b.txt", "old/c.pdf", "old/d.txt"], "x"))
    monkeypatch.chdir(folder.parent)
    assert (
        found(folder, **{key: [line.format(folder=folder) for line in lines] for key, lines in patterns.items()})
        == expected
    )


def test_a_bad_pattern_is_refused():
    with pytest.raises(InputError, match="pattern"):
        Selection(exclude=["!"])


@posix_only
def test_links_and_pipes_do_no_harm(library, folder, tmp_path):
    write(folder, {"sub/a.txt": "one"})
    outside = write(tmp_path / "outside", {"b.txt": "two"})
    links = {"loop": folder, "up": tmp_path, "twin": folder / "sub", "self": "self", "gone": "nowhere", "out": outside}
    for name, target in (links | {"out2": outside, "zero.txt": "/dev/zero"}).items():
        (folder / name).symlink_to(target)
    (outside / "again").symlink_to(outside)
    os.mkfifo(folder / "pipe.txt")
    report = library.ingest(folder, folder / "pipe.txt")
    assert (report.added, report.failed) == (2, [])
    assert set(reasons(report.skipped)) == {"loop", "up", "twin", "self", "gone", "pipe.txt", "zero.txt"}
    assert library.text(folder / "out" / "b.txt") == "two"
    outside.rename(tmp_path / "unplugged")
    assert library.ingest(folder).removed == 0
    (folder / "out").unlink()
    assert library.ingest(folder).removed == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_names(library, folder):
    names = ["caf\udce9.txt", "new\nline.txt", "[a]*?%'\".txt", "-rf", "😀 .TXT", "back\\xe8.txt", "n" * 250 + ".txt"]
    write(folder, {name: f"text {number}" for number, name in enumerate(names)})
    assert library.ingest(folder).added == len(names)
    assert counts(library.ingest(folder, exclude=["caf*"])) == (0, 0, len(names) - 1, 0)
    assert [library.text(folder / name) for name in names] == [f"text {number}" for number in range(len(names))]
    (folder / names[0]).unlink()
    assert library.ingest(folder).removed == 1


def test_a_library_inside_its_folder_is_not_a_document(library, folder):
    with Library(write(folder, {"a.txt": "one"}) / "mine.library") as inner:
        inner.ingest(folder)
        report = inner.ingest(folder)
    assert (counts(report), report.skipped, report.failed) == ((0, 0, 1, 0), [], [])


def test_a_folder_that_cannot_be_listed_keeps_its_documents(library, folder, monkeypatch):
    library.ingest(write(folder, {"locked/a.txt": "one"}))

    def refusing(listing):
        def refuse(path):
            if str(path).endswith("locked"):
                raise PermissionError(13, "Permission denied")
            return listing(path)

        return refuse

    with monkeypatch.context() as patch:  # Permissions would not stop a test that runs as root.
        patch.setattr(os, "scandir", refusing(os.scandir))
        patch.setattr(os, "listdir", refusing(os.listdir))
        report = library.ingest(folder)
    assert (report.removed, reasons(report.failed)) == (0, {"locked": "the folder cannot be listed: Permission denied"})
    assert (library.ingest(folder).unchanged, library.status().failed) == (1, ())
