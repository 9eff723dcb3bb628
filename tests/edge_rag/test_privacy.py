"""Once models are on disk, nothing touches the network."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_rag.models import default_model
from tests.support.app_fixtures import REAL_MODEL

ROOT = Path(__file__).resolve().parents[2]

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


@pytest.mark.slow
def test_in_a_namespace_with_no_network_nothing_even_tries(question, notes, tmp_path):
    """None of the commands is told to be offline. The last is the control: it asks for a model that is not on disk."""
    isolated = ["unshare", "--net", "--map-root-user"]
    if not (can_trace() and shutil.which("unshare") and subprocess.run([*isolated, "true"]).returncode == 0):
        pytest.skip("needs strace, and leave to make a network namespace")
    default_model._remember(None, REAL_MODEL)
    library = ["--library", str(tmp_path / "new.db")]
    commands = [
        ["ingest", str(notes), *library],
        ["search", "boiler", "--rerank", *library],
        ["ask", "Who serviced the boiler?", "--max-tokens", "2", *library],
        ["chat", "--model", REAL_MODEL, "--max-tokens", "2", *library],
        ["generate", "Hello", "--model", "acme/model"],
    ]
    program = [*isolated, sys.executable, "-m", "tests.support.isolated", tmp_path, json.dumps(commands)]
    report = json.loads(subprocess.run(program, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    *quiet, control = report["results"]
    for command, result in zip(commands, quiet, strict=False):
        assert (result["status"], result["calls"], result["requests"]) == (0, [], 0), (command, result)
        assert result["processes"] >= 1 + (command[0] == "ingest")  # its parsers were traced too
    assert control["requests"] and any(f"htons({report['port']})" in call for call in control["calls"])
