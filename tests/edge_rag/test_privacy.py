"""Once models are on disk, nothing touches the network."""

import shutil
import subprocess
import sys

import pytest

from tests.support.app_fixtures import REAL_MODEL

# Python raises these events before it acts, so a look-up or a connection is reported and never made.
WATCHED_COMMAND = """
import os, sys

def watch(event, details):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        print("network:", event, file=sys.stderr, flush=True)
        os._exit(99)

sys.addaudithook(watch)
from edge_rag.cli import main
sys.exit(main())
"""


def watched(*arguments, under=()):
    command = [*under, sys.executable, "-c", WATCHED_COMMAND, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", errors="replace")


@pytest.fixture
def question(run_command, notes, real_model_folder):
    """A command whose models are all on disk, because it has run once."""
    arguments = ("ask", "Who serviced the boiler?", "--docs", notes, "--model", REAL_MODEL, "--max-tokens", 2)
    assert run_command(*arguments).returncode == 0
    return arguments


def test_the_watch_sees_a_download(mock_hub):
    assert watched("generate", "Hello", "--model", "acme/model").returncode == 99


def test_no_command_opens_a_connection(question, tmp_path):
    # Native code, such as onnxruntime's telemetry, is invisible to Python. strace sees it, where there is one.
    log = tmp_path / "calls"
    tracer = ("strace", "--follow-forks", "--trace=socket,exit_group", "--output", log) if can_trace() else ()
    for arguments in [(*question, "--library", tmp_path / "new.db"), ("search", "boiler"), ("status",), ("doctor",)]:
        result = watched(*arguments, under=tracer)
        assert result.returncode == 0, result.stderr
        if tracer:
            assert "exit_group" in log.read_text() and "AF_INET" not in log.read_text()


def can_trace():
    return shutil.which("strace") and subprocess.run(["strace", "true"], capture_output=True).returncode == 0
