"""A streamed model gives a resident one's bits, or an error."""

import errno
import gc
import os
import sys
import threading
from contextlib import closing
from itertools import chain

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.weights import pack_file, sources
from edge_rag.runtime.weights.disk import DiskFile
from edge_rag.runtime.weights.pack_file import packed_path
from tests.support.plans import streaming
from tests.support.small_gguf import VOCABULARY, write_small_qwen3

LAYERS = 7
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 600).tolist()
ALL_STREAMED = ((0, 2, 4, 6), (1, 3, 5))
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs preadv or fork")


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.model = write_small_qwen3(folder / "deep.gguf", layers=LAYERS)
        self.checkpoint = open_checkpoint(self.model)
        self.pack = packed_path(self.checkpoint, folder)
        with self.load(()) as resident:
            self.expected = resident.extend(TOKENS, len(TOKENS))

    def load(self, slots=ALL_STREAMED, pack=True):
        plan = streaming(cpu.planner(self.checkpoint).resident(len(TOKENS)), sorted(chain(*slots)), len(slots))
        folder = self.folder if pack else self.folder / "empty"
        return closing(load_engine(self.checkpoint, folder, context=len(TOKENS), plan=plan, pack=pack, threads=2))

    def check(self, engine, count=3):
        start = len(engine.tokens)
        logits = engine.extend(TOKENS[start : start + count], count)
        np.testing.assert_array_equal(logits, self.expected[start : start + count])


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("rig"))


def readers():
    return [thread for thread in threading.enumerate() if "reader" in thread.name]


@settings(max_examples=20)
@given(
    streamed=st.sets(st.integers(0, LAYERS - 1)),
    slots=st.integers(1, 3),
    pack=st.booleans(),
    counts=st.lists(st.sampled_from([1, 2, 17, 257]), min_size=2, max_size=2),
)
def test_any_placement_gives_the_same_bits(shared_rig, streamed, slots, pack, counts):
    turns = tuple(filter(None, (tuple(sorted(streamed)[slot::slots]) for slot in range(slots))))
    with shared_rig.load(turns, pack) as engine:
        for count in (*counts, 1):
            shared_rig.check(engine, count)
    assert not (shared_rig.folder / "empty").exists()


@pytest.mark.parametrize("pack", [True, False])
def test_the_size_of_the_reads_changes_nothing(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(pack_file, "CHECKED_BYTES", 40960)
    monkeypatch.setattr(sources, "STAGED_BYTES", 1)
    rig = Rig(tmp_path)
    with rig.load(pack=pack) as engine:
        rig.check(engine)


@pytest.mark.parametrize("wanted", [0, 1, 300])
def test_a_long_prompt_reads_each_layer_once(shared_rig, wanted):
    with shared_rig.load() as engine:
        source = engine.backend.weights.source
        np.testing.assert_array_equal(engine.extend(TOKENS, wanted), shared_rig.expected[len(TOKENS) - wanted :])
    read_ahead = sum(len(source.extents[f"blk.{layer}"]) for layer in (0, 1))
    assert 0 <= source.bytes_read - sum(map(len, source.extents.values())) <= read_ahead


def test_pinned_layers_are_not_read_again(shared_rig):
    with shared_rig.load(((1, 5), (3,))) as engine:
        source = engine.backend.weights.source
        for _ in range(10):
            shared_rig.check(engine, 1)
    again = source.bytes_read - sum(map(len, source.extents.values()))
    assert 18 <= again / len(source.extents["blk.1"]) <= 19


@pytest.mark.parametrize("share", [0, 0.3, 0.8])
def test_an_abandoned_pass_leaves_no_read_running_and_no_token(shared_rig, share):
    def watch(done):
        if done >= share:
            raise KeyboardInterrupt

    with shared_rig.load() as engine:
        shared_rig.check(engine)
        with pytest.raises(KeyboardInterrupt):
            engine.extend(TOKENS[:300], 1, watch)
        assert len(engine.tokens) == 3 and not engine.backend.weights.readers._busy
        shared_rig.check(engine)


@pytest.mark.parametrize("options", [{}, {"pack": False}, {"slots": ()}])
def test_closing_frees_threads_files_and_maps(rig, options):
    def held():
        process = psutil.Process()
        maps = process.memory_maps() if sys.platform == "linux" else []
        return [each.path for each in (*process.open_files(), *maps) if str(rig.folder) in each.path]

    gc.collect()
    before = readers()
    with rig.load(**options) as engine:
        rig.check(engine)
        assert held()
    assert readers() == before and not held()


@posix_only
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("failing", [3, 9])
def test_a_read_error_is_reported_and_the_next_pass_is_right(shared_rig, monkeypatch, pack, failing):
    real, reads = os.preadv, iter(range(10**6))

    def flaky(*arguments):
        if "reader" in threading.current_thread().name and next(reads) == failing:
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments)

    with shared_rig.load(pack=pack) as engine:
        monkeypatch.setattr(os, "preadv", flaky)
        with pytest.raises(ModelFault, match=r"Cannot read .*Input/output error"):
            for _ in range(2):
                shared_rig.check(engine)
        shared_rig.check(engine)


@posix_only
def test_short_reads_and_a_refusal_of_direct_reads_are_survived(shared_rig, monkeypatch):
    import fcntl

    real = os.preadv

    def awkward(descriptor, buffers, *place):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, [buffers[0][:10_001]], *place)

    monkeypatch.setattr(os, "preadv", awkward)
    with shared_rig.load() as engine:
        shared_rig.check(engine)


def test_a_system_without_direct_reads_streams_too(shared_rig, monkeypatch):
    monkeypatch.setattr(DiskFile, "_set_direct", lambda self, direct: False)
    with shared_rig.load() as engine:
        shared_rig.check(engine)


@pytest.mark.parametrize("pack", [True, False])
def test_a_file_that_is_cut_while_in_use_is_reported(rig, pack):
    with rig.load(pack=pack) as engine:
        rig.check(engine)
        os.truncate(path := rig.pack if pack else rig.model, path.stat().st_size // 2)
        with pytest.raises(ModelFault, match="was changed"):
            rig.check(engine)


def test_a_flipped_bit_is_reported_and_the_next_load_mends_it(rig):
    data = bytearray(rig.pack.read_bytes())
    data[len(data) // 2] ^= 4
    rig.pack.write_bytes(data)
    with rig.load() as engine, pytest.raises(ModelFault, match="damaged"):
        rig.check(engine)
    with rig.load() as engine:
        rig.check(engine)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_streams_on(shared_rig):
    with shared_rig.load() as engine:
        shared_rig.check(engine)
        if not (child := os.fork()):
            try:
                shared_rig.check(engine)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_a_file_is_read_where_python_has_no_preadv(tmp_path, monkeypatch):
    """As on Windows, and on a Mac if Python was built for a macOS before 11."""
    monkeypatch.delattr(os, "preadv", raising=False)
    (tmp_path / "file").write_bytes(bytes(range(256)))
    with closing(DiskFile(tmp_path / "file")) as file:
        file.read(100, buffer := np.empty(3, np.uint8))
    assert buffer.tolist() == [100, 101, 102]
