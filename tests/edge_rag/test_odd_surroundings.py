"""Commands that are started without streams or a current folder, or given a name that begins with a tilde."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from edge_rag import InputError
from edge_rag.cli.app import app
from edge_rag.models import opening
from edge_rag.runtime.kv.training import course

posix_only = pytest.mark.skipif(os.name != "posix", reason="changes the child process before it starts")


@posix_only
@pytest.mark.parametrize("closed", [(2,), (0, 1, 2)], ids=str)
def test_ingesting_needs_no_standard_stream(run_command, tmp_path, closed):
    (tmp_path / "blank.txt").write_text(" ")
    result = run_command("ingest", tmp_path, "--json", preexec_fn=lambda: list(map(os.close, closed)))
    assert result.returncode == 0, result.stderr
    assert result.stdout[:1] == ("" if 1 in closed else "{")


@posix_only
def test_a_deleted_current_folder_is_named_as_the_cause(run_command, tmp_path):
    result = run_command("ingest", "notes", cwd=tmp_path, preexec_fn=tmp_path.rmdir)
    assert (result.returncode, result.stderr) == (1, "Error: The current folder has been deleted. Change to another.\n")


@pytest.mark.parametrize("command", ["pin", "chat", "train-restore"])
def test_a_tilde_that_names_no_user_is_part_of_the_name(run_command, command):
    result = run_command(command, "~draft.txt")
    assert result.returncode == 1 and result.stderr.startswith("Error: ") and "~draft.txt" in result.stderr


def test_training_takes_its_options_before_the_settings(monkeypatch, tmp_path):
    def stop(options):
        raise InputError(f"{options.quantize} {options.offline}")

    monkeypatch.setattr(opening, "locate", stop)
    monkeypatch.setattr(course, "require_torch", str)
    monkeypatch.setenv("EDGE_RAG_OFFLINE", "1")
    monkeypatch.setenv("EDGE_RAG_QUANTIZE", "q8")
    for options, expected in (([], "q8 True"), (["--online", "--quantize", "q4"], "q4 False")):
        assert str(CliRunner().invoke(app, ["train-restore", str(tmp_path), *options]).exception) == expected


INTERRUPTING = """
import os, signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[0]:
            sys.meta_path.remove(self)
            {}

def interrupt(_=None):
    os.kill(os.getpid(), 2)
    for _ in range(1000):
        pass

def disguised():
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
sys.argv.pop(0)
sys.meta_path.insert(0, Interrupter())
from edge_rag.__main__ import main
sys.exit(main())
"""


@posix_only
@pytest.mark.parametrize(
    ("module", "how"),
    [
        *((module, "interrupt()") for module in ("edge_rag.cli", "edge_rag.errors", "click", "numpy")),
        ("numpy", "disguised()"),
        ("numpy", "type('Finalized', (), {'__del__': interrupt})()"),
    ],
)
def test_ctrl_c_during_an_import_shows_no_traceback(notes_library, module, how):
    command = [sys.executable, "-c", INTERRUPTING.format(how), module, "search", "boiler"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (130, "Interrupted.")
