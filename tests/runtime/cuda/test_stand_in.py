"""That the stand-in catches what a card would, and what it then shows of graphs and memory."""

import ast
import gc
import inspect
import json
import os
import subprocess
import sys
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from edge_rag.runtime.backends.cuda import costs
from edge_rag.runtime.errors import DeviceFull, ModelFault
from edge_rag.runtime.kv.cache import span
from tests.runtime.cuda import tiny_models as tiny
from tests.runtime.cuda.tiny_models import TOKENS, error, load, make, placed, run

pytestmark = pytest.mark.slow


@pytest.fixture
def card(stand_in):
    from edge_rag.runtime.backends.cuda.loading import open_card

    with closing(open_card()) as card, card.active():
        yield card


def test_its_functions_take_what_torchs_do(stand_in):
    import torch

    from edge_rag.runtime.backends.cuda import card

    stream = stand_in.Stream(0)
    pairs = [(stand_in, torch.cuda, name) for name in "get_device_capability mem_get_info empty_cache cudart".split()]  # noqa: SIM905
    pairs += [(stand_in, torch.cuda, "device"), (stand_in, torch.cuda, "stream")]
    pairs += [(stream, torch.cuda.Stream, name) for name in ("record_event", "wait_event", "synchronize")]
    pairs += [(stand_in.CUDAGraph(), torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end", "replay")]
    for ours, theirs, name in pairs:
        taken = dict.fromkeys(inspect.signature(getattr(ours, name)).parameters)
        inspect.signature(getattr(theirs, name)).bind(*[None] * inspect.isclass(theirs), **taken)
    others = set(Path(card.__file__).parent.glob("*.py")) - {Path(card.__file__)}
    nodes = [node for path in others for node in ast.walk(ast.parse(path.read_text()))]
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in used if name.startswith("torch.cuda.")} <= {"torch.cuda.is_available"}


@pytest.mark.parametrize("missing", ["compute waits for the copy", "the copy waits for compute", "the disk waits"])
def test_each_missing_wait_gives_wrong_logits(tmp_path, stand_in, monkeypatch, missing):
    from edge_rag.runtime.backends.cuda.feeding import HostFeed

    checkpoint = make(tmp_path, tiny.LLAMA, layers=3)
    stand_in.prompt_copies = missing == "the copy waits for compute"
    with closing(load(checkpoint, placed(checkpoint, "ddd", slots=1))) as engine:
        backend, found = engine.backend, np.empty((1, 96), np.float32)
        if missing == "the disk waits":
            monkeypatch.setattr(HostFeed, "keep_until", lambda self, copied: None)
        else:
            stream = backend.card.copies if stand_in.prompt_copies else backend.card.compute
            monkeypatch.setattr(stream, "wait_event", lambda event: None)
        with np.errstate(all="ignore"):
            backend.forward(TOKENS[:1], 0, found)
    assert error(found, tiny.expected_logits(checkpoint, TOKENS[:1])) > 0.1


def test_a_graph_replays_its_recorded_arguments_and_nothing_runs_in_the_capture(card):
    import torch

    from edge_rag.runtime.backends.cuda.kernels import rowwise

    rows, found = card.allocate(4 * 3 * 16).view(torch.float32).view(3, 16), np.empty((3, 16), np.float32)
    card.upload(rows, np.ones((3, 16), np.float32))
    chosen = [1]

    def launch():
        rowwise.add(rows[chosen[0] :][:1], rows[:1])

    launch()
    replay = card.capture(launch)
    chosen[0] = 2
    replay()
    card.download(rows, found)
    assert found[:, 0].tolist() == [1, 3, 1]


def test_it_refuses_what_a_card_would(card):
    import torch

    from edge_rag.runtime.backends.cuda.kernels import rowwise
    from tests.support.cuda_stand_in import Misuse

    rows, host = card.allocate(64).view(torch.float32).view(1, 16), np.zeros((1, 16), np.float32)
    in_capture = [
        card.finish,
        lambda: card.allocate(8),
        lambda: card.upload(rows, host),
        lambda: card.download(rows, host),
        lambda: rowwise.add(rows, rows),  # not yet compiled
    ]
    for misuse in in_capture:
        with pytest.raises(Misuse, match="during a capture"):
            card.capture(misuse)
    for misuse in rows.numpy, rows.sum, rows[0, 0].item, lambda: rowwise.add(rows, torch.from_numpy(host)):
        with pytest.raises(Misuse, match="host"):
            misuse()

    doomed = (memory := card.allocate(64)).view(torch.float32).view(1, 16)
    rowwise.add(rows, rows)
    replay = card.capture(lambda: rowwise.add(rows, doomed))
    card.free(memory)
    replay()
    with pytest.raises(Misuse, match="freed"):
        card.finish()


def test_decoding_replays_one_graph_and_launches_only_the_head(tmp_path, stand_in):
    with closing(load(make(tmp_path, tiny.QWEN_MIXTURE))) as engine:
        run(engine, 1)
        launches, replays = stand_in.launches, stand_in.replays
        run(engine, 1)
        assert (stand_in.launches - launches, stand_in.replays - replays) == (2, 1)


@pytest.mark.parametrize("name", ["LLAMA", "QWEN_MIXTURE", "DEEPSEEK"])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_plan_fits_its_budget_and_closing_frees_everything(tmp_path, stand_in, name, share):
    checkpoint = make(tmp_path, getattr(tiny, name), layers=8)
    whole = tiny.planner(checkpoint).within(1 << 40, tiny.CONTEXT)
    budget = whole.bytes_in("gpu") - int(share * 0.6 * whole.gpu.weight_bytes)
    plan = tiny.planner(checkpoint, gpu_memory=budget).smallest(tiny.CONTEXT)
    assert bool(plan.gpu.slots) == bool(share)
    stand_in.memory_bytes = plan.bytes_in("gpu") - costs.CONTEXT_BYTES
    engine = load(checkpoint, plan)
    cache, backend = engine.backend.cache, weakref.ref(engine.backend)
    assert sum(stand_in.pinned.values()) == plan.memory.weight_bytes + plan.memory.slot_bytes
    cache.evict([span(0, 100 - head) for head in range(cache.count)], 100, 0)
    cache.reserve(100, 1)
    gc.disable()
    try:
        engine.close()
        assert (stand_in.used_bytes, stand_in.pinned, backend()) == (0, {}, None)
    finally:
        gc.enable()


def test_a_card_that_fills_up_after_planning_says_so_and_takes_a_smaller_plan(tmp_path, stand_in):
    checkpoint = make(tmp_path, tiny.LLAMA, layers=6, intermediate_size=4096, hidden_size=256)
    plan = tiny.planner(checkpoint).within(1 << 40, tiny.CONTEXT)
    budget = plan.bytes_in("gpu") - plan.gpu.weight_bytes // 3
    smaller = tiny.planner(checkpoint, gpu_memory=budget).within(1 << 40, tiny.CONTEXT)
    stand_in.memory_bytes = budget - costs.CONTEXT_BYTES
    with pytest.raises(DeviceFull, match="--gpu-memory"):
        load(checkpoint, plan)
    assert (stand_in.used_bytes, stand_in.pinned) == (0, {})
    load(checkpoint, smaller).close()


def test_running_out_of_memory_later_is_a_clear_error_that_can_be_survived(tmp_path, stand_in):
    checkpoint = make(tmp_path, tiny.LLAMA)
    with closing(load(checkpoint)) as engine:
        cache = engine.backend.cache
        stand_in.memory_bytes = stand_in.used_bytes + cache.allocated_bytes // 2
        cache.budget = 3 * tiny.CONTEXT  # as for a document; the first of the two layers then takes all there is
        cache.clear()
        with pytest.raises(DeviceFull):
            run(engine, 2)
        cache.budget = tiny.CONTEXT
        assert error(run(engine, 2), tiny.expected_logits(checkpoint, TOKENS[:2])) < 5e-3


def test_pages_that_cannot_be_pinned_are_streamed_anyway(tmp_path, stand_in):
    checkpoint = make(tmp_path, tiny.LLAMA, layers=3)
    stand_in.pinnable = False
    with closing(load(checkpoint, placed(checkpoint, "drd", slots=1))) as engine:
        assert error(run(engine, 2), tiny.expected_logits(checkpoint, TOKENS[:2])) < 5e-3


def test_warming_up_compiles_all_that_passes_of_any_length_launch(stand_in, pytestconfig):
    command = [sys.executable, "-m", "tests.runtime.cuda.compiling_passes"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled, missed = json.loads(done.stdout)
    assert compiled > 10 and not missed


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Triton Error [CUDA]: out of memory", "ran out of memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "ran out of memory"),
        ("CUDA error: unspecified launch failure\nCUDA kernel errors might be", r"launch failure\. Run again"),
    ],
)
def test_the_drivers_errors_become_clear_ones(card, message, shown):
    with pytest.raises(ModelFault, match=shown), card.active():
        raise RuntimeError(message)
    with pytest.raises(RuntimeError), card.active():
        raise RuntimeError("from a callback")
