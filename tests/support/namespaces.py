"""Runs a function of a test module in a process with private mounts, or without root's leave to ignore permissions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_PROGRAM = """
import runpy, sys
from pathlib import Path
from edge_rag.models import search_models
from tests.support.ingesting import load_stand_in
search_models.load_embedder = load_stand_in
runpy.run_path(sys.argv[1])[sys.argv[2]](Path(sys.argv[3]), *sys.argv[4:])
"""


def _run(under, function, *arguments):
    if under and not (shutil.which(under[0]) and subprocess.run([*under, "true"], capture_output=True).returncode == 0):
        pytest.skip("needs leave to make a namespace")
    command = [*under, sys.executable, "-c", _PROGRAM, function.__code__.co_filename, function.__name__, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def in_a_process(function, *arguments):
    _run([], function, *arguments)


def with_mounts(function, *arguments):
    _run(["unshare", "--mount", "--map-root-user"], function, *arguments)


def with_permissions(function, *arguments):
    _run(["unshare", "--user"] if os.name != "posix" or os.geteuid() == 0 else [], function, *arguments)


def mount(place, source=None, size="8m"):
    """A new disk in memory, or else the folder `source`."""
    place.mkdir(parents=True, exist_ok=True)
    what = ["--bind", source] if source else ["-t", "tmpfs", "-o", f"size={size}", "disk"]
    subprocess.run(["mount", *what, place], check=True)
    return place


def unmount(place):
    subprocess.run(["umount", place], check=True)


def fill(folder, leaving=0):
    """Returns the file that takes the room."""
    with open(file := folder / "filler", "wb", buffering=0) as filler:
        filler.write(bytes(max(shutil.disk_usage(folder).free - leaving, 0)))
    return file
