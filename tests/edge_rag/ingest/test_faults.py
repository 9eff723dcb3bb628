import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from edge_rag import Library
from edge_rag.ingest import pool
from edge_rag.readers import limits
from tests.index.stand_in import prose
from tests.support.documents import docx, paragraph
from tests.support.ingesting import counts, held, reasons, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

ROOT = Path(__file__).parents[3]
# A reader of text files that does what the file says.
OBEDIENT_READER = """
import sys; sys.path[:] = sys.argv[1:]
import os, re, time
from edge_rag.readers.formats import txt
honest = txt.read
def read(source):
    yield from honest(source)
    if source.name.startswith("do-"):
        exec(source.whole())
txt.read = read
"""


def start(library_path, folder, die_at=0, **options):
    command = [sys.executable, "-m", "tests.support.ingesting", library_path, folder, str(die_at)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def everything(path):
    with Library(path) as library:
        hits = library.search(prose(1), k=8, mode="vector")
        return held(path), library.check(), library.status().failed, sorted(round(hit.score, 5) for hit in hits)


@pytest.fixture
def pending(library, folder, home):
    """A closed library, a folder that has since changed in every way, and what an undisturbed run makes of it."""
    library.ingest(
        write(folder, {f"{name}.txt": prose(name, 8) for name in ("kept", "edited", "moved", "gone", "bad")})
    )
    library.close()
    (folder / "gone.txt").unlink()
    (folder / "moved.txt").rename(folder / "there.txt")
    changes = {"edited.txt": prose("edited", 12), "bad.txt": bytes(99), "large.txt": prose(1, 150)}
    write(folder, changes | {f"new{number}.txt": prose(number + 2, 3) for number in range(6)})
    undisturbed = shutil.copy(library.path, home / "undisturbed.db")
    statements = int(start(undisturbed, folder).communicate()[0])
    return library.path, everything(undisturbed), statements


def assert_recovers(path, folder, before, expected):
    with Library(path) as library:
        assert library.check() == []
        for name, document in held(path).items():
            assert document in (before.get(name), expected[0].get(name))
        assert before.keys() & expected[0].keys() <= held(path).keys()
        library.ingest(folder)
    assert everything(path) == expected


@pytest.mark.parametrize("kills", [12, pytest.param(50, marks=pytest.mark.slow)])
def test_a_kill_before_any_statement_loses_nothing(pending, folder, home, kills):
    original, expected, statements = pending
    generator, before = random.Random(kills), held(original)
    for part in range(kills):
        path = shutil.copy(original, home / f"{part}.db")
        # The count of statements varies a little with the threads' timing.
        process = start(path, folder, 1 + int((part + generator.random()) / kills * (statements - 5)))
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        assert_recovers(path, folder, before, expected)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_of_a_first_run_loses_nothing(pending, folder, home, kills):
    def started(path):
        process = start(path, folder)
        process.stdout.readline()
        return process, time.monotonic()

    process, began = started(home / "whole.db")
    process.communicate()
    duration, expected, generator = time.monotonic() - began, everything(home / "whole.db"), random.Random(kills)
    for part in range(kills):
        process, _ = started(home / f"{part}.db")
        time.sleep(duration * (part + generator.random()) / kills)
        process.kill()
        process.communicate()
        assert_recovers(home / f"{part}.db", folder, {}, expected)


@pytest.mark.parametrize("room", [40_000, 130_000, 260_000])
def test_a_full_disk_loses_nothing(pending, folder, room):
    import resource

    path, expected, _ = pending
    before = held(path)
    process = start(path, folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert "disk is full" in process.communicate()[1].splitlines()[-1]
    assert_recovers(path, folder, before, expected)


def test_a_very_large_file_resumes_after_a_kill(library, folder, home):
    write(folder, {"large.txt": prose(1, 3000)})
    statements = int(start(home / "whole.db", folder).communicate()[0])
    start(library.path, folder, statements * 19 // 20).communicate()  # The codes come last.
    assert library.embedding_notice() and library.check() == []
    assert 0 < library.ingest(folder).embedded < 0.7 * library.status().chunks
    assert held(library.path) == held(home / "whole.db")


def test_a_parser_that_crashes_hangs_or_swells_fails_alone(library, folder, monkeypatch):
    monkeypatch.setattr(pool, "_PROGRAM", OBEDIENT_READER + pool._PROGRAM)
    monkeypatch.setattr(limits, "SILENT_SECONDS", 3.0)
    monkeypatch.setattr(limits, "PARSER_MEMORY_BYTES", 150 * limits.MB)
    orders = {
        "do-crash.txt": "os.kill(os.getpid(), 9)",
        "do-hang.txt": "re.match('(a*)*b', 'a' * 99)",
        "do-lock.txt": "raise PermissionError(13, 'Permission denied')",
        "do-print.txt": "print('noise', flush=True)",
        "do-swell.txt": "hoard = b'x' * 200_000_000; time.sleep(99)",
    }
    report = library.ingest(write(folder, {"a.txt": "one", **orders, "z.txt": "two"}))
    assert (report.added, reasons(report.failed)) == (
        3,
        {
            "do-crash.txt": "crashed its parser, and is probably damaged",
            "do-hang.txt": "gave no more text within the limit of 3 seconds",
            "do-lock.txt": "cannot be opened: Permission denied",
            "do-swell.txt": "needs more than the limit of 150 MB to parse",
        },
    )
    monkeypatch.setattr(pool, "_PROGRAM", pool._PROGRAM.removeprefix(OBEDIENT_READER))
    assert counts(library.ingest(folder)) == (4, 0, 3, 0)  # Such faults may pass, so the files are tried again.


def test_the_limit_on_memory_holds_behind_a_launcher(library, folder, monkeypatch, tmp_path):
    """A virtual environment's python.exe only starts the real one."""
    (launcher := tmp_path / "python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    monkeypatch.setattr(pool, "_PROGRAM", OBEDIENT_READER + pool._PROGRAM)
    monkeypatch.setattr(limits, "PARSER_MEMORY_BYTES", 150 * limits.MB)
    report = library.ingest(write(folder, {"do-swell.txt": "hoard = b'x' * 200_000_000; time.sleep(30)"}))
    assert reasons(report.failed) == {"do-swell.txt": "needs more than the limit of 150 MB to parse"}


def test_a_file_past_the_limit_is_refused_unread(library, folder):
    with (folder / "huge.txt").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert "larger than the limit of 4.0 GB" in library.ingest(folder).failed[0].reason


def test_cancelling_ends_the_workers_and_frees_the_library(library, folder, monkeypatch):
    def cancel(event):
        if any("edge_rag.ingest.worker" in " ".join(child.cmdline()) for child in psutil.Process().children()):
            raise KeyboardInterrupt

    children = psutil.Process().children()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool, "_PROGRAM", OBEDIENT_READER + pool._PROGRAM)
        library.ingest(write(folder, {"do-hang.txt": "time.sleep(999)"}), progress=cancel)
    assert psutil.Process().children() == children
    assert library.ingest(folder).added == 1


def test_a_worker_ends_when_its_parent_goes():
    command = [sys.executable, "-c", pool._PROGRAM, *sys.path]
    assert subprocess.run(command, input=b"", capture_output=True, timeout=60).returncode == 0


def test_searches_go_on_and_writers_take_turns(library, folder):
    library.ingest(write(folder, {"a.txt": "The boiler is new."}))
    write(folder, {f"{number}.txt": prose(number, 3) for number in range(5)})
    writing, waiting = threading.Event(), threading.Event()

    def hold(event):
        if event.done:
            writing.set()
            assert waiting.wait(60)

    def second():
        with Library(library.path) as other:
            assert "boiler" in other.search("boiler", k=1)[0].text == library.search("boiler", k=1)[0].text
            return other.ingest(folder, progress=lambda event: "Waiting" in event.message and waiting.set())

    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(library.ingest, folder, progress=hold)
        assert writing.wait(60)
        assert counts(threads.submit(second).result()) == (0, 0, 6, 0)
        assert counts(first.result()) == (5, 0, 1, 0)


def test_a_plain_script_needs_no_main_guard_and_its_folder_shadows_nothing(folder, tmp_path):
    write(folder, {"a.docx": docx(paragraph("one")), "pickle.py": "raise SystemExit", "lxml.py": "raise SystemExit"})
    script = "import edge_rag\nprint('ran')\nprint(edge_rag.Library().ingest('.').added)"
    result = subprocess.run(
        [sys.executable, write(tmp_path, {"use.py": script}) / "use.py"], cwd=folder, capture_output=True, text=True
    )
    assert result.stdout.split() == ["ran", "3"]
