"""The packed file is made once, never half, and again when it no longer fits its checkpoint."""

import errno
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.native import load_engine, packed_path, packing
from edge_rag.runtime.native.pack_file import MAGIC, VERSION
from tests.support.small_gguf import write_small_qwen3


@pytest.fixture
def model(tmp_path):
    return write_small_qwen3(tmp_path / "small.gguf")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def load(model, cache, progress=None):
    """The logits of a few tokens, and whether the model had to be packed."""
    reports = []
    engine = load_engine(open_checkpoint(model), cache, context=8, progress=progress or (lambda *r: reports.append(r)))
    assert reports == sorted(reports) and all(done == total for done, total in reports[-1:])
    return engine.extend([1, 2, 3]).tolist(), bool(reports)


def leftovers(cache):
    return [path.suffix for path in cache.iterdir() if path.suffix != ".lock"]


def test_a_model_is_packed_once_even_when_several_ask_together(model, cache):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(load, [model] * 3, [cache] * 3))
    assert sorted(packed for _, packed in results) == [False, False, True]
    assert load(model, cache) == (results[0][0], False)


def test_the_size_of_the_pieces_changes_nothing(model, tmp_path, monkeypatch):
    load(model, tmp_path / "whole")
    monkeypatch.setattr(packing, "PIECE_BYTES", 1)
    load(model, tmp_path / "pieces")
    whole, pieces = (packed_path(open_checkpoint(model), tmp_path / name) for name in ("whole", "pieces"))
    assert whole.read_bytes() == pieces.read_bytes()


def test_a_changed_checkpoint_replaces_its_pack(model, cache):
    before, _ = load(model, cache)
    after, packed = load(write_small_qwen3(model, seed=1), cache)
    assert packed and after != before and leftovers(cache) == [".pack"]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:10], lambda b: b"", lambda b: bytes(len(b))])
def test_a_cut_or_foreign_pack_is_made_again(model, cache, damage):
    logits, _ = load(model, cache)
    path = packed_path(open_checkpoint(model), cache)
    path.write_bytes(damage(path.read_bytes()))
    assert load(model, cache) == (logits, True)


def test_a_newer_pack_is_refused(model, cache):
    cache.mkdir()
    packed_path(open_checkpoint(model), cache).write_bytes(MAGIC + np.uint32(VERSION + 1).tobytes())
    with pytest.raises(ModelFault, match="newer edge-rag"):
        load(model, cache)


def test_an_interruption_leaves_nothing(model, cache):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(model, cache, interrupt)
    assert leftovers(cache) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_what_a_killed_process_left_is_replaced(model, cache, tmp_path):
    script = """import os, pathlib, sys
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.native import load_engine
model, cache = map(pathlib.Path, sys.argv[1:])
load_engine(open_checkpoint(model), cache, context=8, progress=lambda n, _: n > 9999 and os.kill(os.getpid(), 9))"""
    assert subprocess.run([sys.executable, "-c", script, model, cache]).returncode == -signal.SIGKILL
    assert leftovers(cache) == [".partial"]
    assert load(model, cache) == load(model, tmp_path / "other")
    assert leftovers(cache) == [".pack"]


def test_too_little_space_is_noticed_before_writing(model, cache, monkeypatch):
    usage = shutil.disk_usage(model.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(OSError, match="MB are free") as raised:
        load_engine(replace(open_checkpoint(model), format="safetensors"), cache, context=8, quantize="none")
    assert raised.value.errno == errno.ENOSPC and leftovers(cache) == []
