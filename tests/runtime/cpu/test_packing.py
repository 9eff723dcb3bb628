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

from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.weights import packing
from edge_rag.runtime.weights.layout import file_size, plan_layout
from edge_rag.runtime.weights.pack_file import MAGIC, VERSION, packed_path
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


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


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


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:10], lambda b: b"", lambda b: bytes(len(b)), flip])
def test_a_cut_foreign_or_altered_pack_is_made_again(model, cache, damage):
    logits, _ = load(model, cache)
    path = packed_path(open_checkpoint(model), cache)
    path.write_bytes(damage(path.read_bytes()))
    assert load(model, cache) == (logits, True)


def test_a_newer_pack_is_refused(model, cache):
    cache.mkdir()
    packed_path(open_checkpoint(model), cache).write_bytes(MAGIC + np.uint32(VERSION + 1).tobytes())
    with pytest.raises(ModelFault, match="newer edge-rag"):
        load(model, cache)


def test_an_early_interruption_leaves_nothing(model, cache):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(model, cache, interrupt)
    assert leftovers(cache) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("changed", [False, True])
def test_packing_goes_on_after_a_kill_unless_the_checkpoint_changed(model, cache, tmp_path, changed):
    script = """import os, pathlib, sys
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.weights import packing
packing.SAVED_EVERY = 100_000
model, cache = map(pathlib.Path, sys.argv[1:])
load_engine(open_checkpoint(model), cache, context=8, progress=lambda n, of: n > of * 0.7 and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", script, model, cache]).returncode == -signal.SIGKILL
    assert leftovers(cache) == [".partial"]
    if changed:
        write_small_qwen3(model, seed=1)
    shares = []
    load(model, cache, lambda done, total: shares.append(done / total))
    assert shares[0] < 0.01 if changed else shares[0] > 0.5
    assert leftovers(cache) == [".pack"]
    load(model, tmp_path / "other")
    resumed, whole = (packed_path(open_checkpoint(model), folder) for folder in (cache, tmp_path / "other"))
    assert resumed.read_bytes() == whole.read_bytes()


def test_a_pack_of_an_older_version_is_made_again(model, cache):
    logits, _ = load(model, cache)
    path, layout = packed_path(open_checkpoint(model), cache), plan_layout(open_checkpoint(model), "none")
    data = path.read_bytes()
    path.write_bytes(MAGIC + np.uint32(1).tobytes() + data[len(MAGIC) + 4 : file_size(layout)])
    assert load(model, cache) == (logits, True)


def test_a_gguf_file_that_there_is_no_room_to_copy_is_read_as_it_is(model, cache, tmp_path, monkeypatch):
    logits, _ = load(model, tmp_path / "roomy")
    usage = shutil.disk_usage(model.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    assert load(model, cache) == (logits, False)
    assert leftovers(cache) == []


def test_too_little_space_is_noticed_before_writing(model, cache, monkeypatch):
    usage = shutil.disk_usage(model.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(OSError, match="MB are free") as raised:
        load_engine(replace(open_checkpoint(model), format="safetensors"), cache, context=8, quantize="none")
    assert raised.value.errno == errno.ENOSPC and leftovers(cache) == []
