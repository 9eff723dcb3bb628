"""The planner's arithmetic and the driver's probe, which need neither torch nor Triton."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu.models import SHAPES, checkpoint_of
from edge_rag.runtime.backends.cuda import costs, driver
from edge_rag.runtime.backends.cuda.overflow_speed import Speeds, most_tokens_for_cpu
from edge_rag.runtime.errors import Unavailable, Unsupported
from edge_rag.runtime.tensors import TENSOR_TYPES
from edge_rag.runtime.weights.layout import group_sizes, plan_layout

GB = 10**9
DESKTOP = Speeds(bus_bytes_per_s=25e9, memory_bytes_per_s=60e9, cpu_operations_per_s=1e12)
_MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 12, "mlp_only_layers": [0], "num_experts": 32}
SETTINGS = SHAPES | {"mixture": SHAPES["8B"] | _MOE | {"num_experts_per_tok": 4, "moe_intermediate_size": 2048}}
names, card_rooms, host_rooms = (
    st.sampled_from(["8B", "70B", "mixture"]),
    st.integers(GB, 24 * GB),
    st.integers(GB, 48 * GB),
)


@cache
def checkpoint(name):
    return checkpoint_of(SETTINGS[name])


def layout(name):
    return plan_layout(checkpoint(name), "none")


def planner(name, card_room):
    with patch.object(costs, "card_room", lambda budget: card_room):
        return costs.planner(checkpoint(name))


def plan_for(name, card_room, host_room, context=None):
    try:
        return planner(name, card_room).within(host_room, context)
    except Unsupported:
        return None


@given(names, card_rooms, host_rooms, st.sampled_from([None, 256, 8192]))
def test_a_plan_keeps_to_both_budgets_and_places_every_weight_once(name, card_room, host_room, context):
    if not (plan := plan_for(name, card_room, host_room, context)):
        return
    assert plan.bytes_in("gpu") - costs.CONTEXT_BYTES + plan.spare_kv_bytes <= card_room
    assert plan.total_bytes <= host_room and plan.context == (context or plan.context)
    gpu, memory, disk, graph = plan.gpu, plan.memory, plan.disk, checkpoint(name).graph
    weights = sum(size for group, size in group_sizes(layout(name)).items() if group.startswith("blk."))
    assert gpu.weight_bytes + memory.weight_bytes + disk.weight_bytes == weights
    assert sorted(gpu.layers + memory.layers + disk.layers) == list(range(len(graph.layers)))
    assert sorted(gpu.experts + memory.experts + disk.experts) == list(graph.moe_layers)
    assert bool(gpu.slots) == bool(memory.weight_bytes + disk.weight_bytes) and bool(memory.slots) != plan.resident
    # A layer serves every token, so it never gives way to experts.
    assert not (gpu.experts and memory.layers + disk.layers) and not (memory.experts and disk.layers)


@given(names, card_rooms, host_rooms, st.integers(0, 8 * GB))
def test_more_host_memory_never_puts_more_on_the_disk(name, card_room, host_room, more):
    if (less := plan_for(name, card_room, host_room, 2048)) and less.memory.slots != 1:
        assert plan_for(name, card_room, host_room + more, 2048).disk.weight_bytes <= less.disk.weight_bytes


@given(names, st.integers(3 * GB, 24 * GB), st.sampled_from([None, 1024]))
def test_the_smallest_plan_is_the_least_that_works(name, card_room, context):
    least = planner(name, card_room).smallest(context)
    assert planner(name, card_room).within(least.total_bytes, context)
    assert not planner(name, card_room).within(least.total_bytes - 1, least.context)


@pytest.mark.parametrize("name", ["8B", "70B", "mixture"])
def test_too_small_a_card_is_told_a_budget_that_works(name):
    with pytest.raises(Unsupported, match="--gpu-memory") as refusal:
        planner(name, GB // 10).within(64 * GB)
    needed = int(str(refusal.value).split(" needs ")[1].split("MB")[0]) * 10**6 - costs.CONTEXT_BYTES
    assert plan_for(name, needed, 64 * GB) and not plan_for(name, needed - 2 * 10**6, 64 * GB)


def test_twelve_gigabytes_hold_8b_whole_and_stream_70b_from_memory():
    room = 12 * GB - costs.CONTEXT_BYTES
    whole = planner("8B", room).within(4 * GB)
    assert (whole.gpu.slots, whole.context, whole.batch) == (0, 4096, 2048)
    large = plan_for("70B", room, 48 * GB)
    assert large.resident and large.gpu.slots == 2 and large.gpu.layers
    assert large.spare_kv_bytes < 0.6 * GB  # no layer more would fit


def test_the_cpu_takes_the_overflow_only_where_it_beats_the_bus():
    def tokens(name, **speeds):
        return most_tokens_for_cpu(checkpoint(name).graph, layout(name), replace(DESKTOP, **speeds))

    # A layer of 70B: 0.51 GB cross the bus in 20.6 ms. A token's 1.7e9 operations take 1.7 ms, and trips 0.6 ms.
    assert tokens("70B") == (11, 0)
    assert tokens("70B", memory_bytes_per_s=20e9) == tokens("70B", cpu_operations_per_s=5e10) == (0, 0)
    layer_tokens, expert_tokens = tokens("mixture")
    assert expert_tokens > layer_tokens > 0


def test_experts_of_different_types_are_refused():
    name, sound = "blk.3.exp.5.ffn_up.weight", checkpoint("mixture")
    tensors = sound.tensors | {name: replace(sound.tensors[name], type=TENSOR_TYPES["Q8_0"])}
    with pytest.raises(Unsupported, match="different types"):
        costs.planner(replace(sound, tensors=tensors))


def fake_driver(monkeypatch, cards, status=0):
    """Returns the contexts that are held, and those that are current."""
    held, current = [], []

    def giving(value):
        def function(place, *arguments):
            getattr(place, "_obj", place).value = value(*arguments)
            return 0

        return function

    library = SimpleNamespace(
        cuInit=lambda flags: status,
        cuDriverGetVersion=giving(lambda: 13000),
        cuDeviceGetCount=giving(lambda: len(cards)),
        cuDeviceGet=giving(lambda index: index),
        cuDeviceGetName=giving(lambda size, device: cards[device][0]),
        cuDeviceGetAttribute=giving(lambda attribute, device: cards[device][1][attribute - 75]),
        cuDeviceTotalMem_v2=giving(lambda device: cards[device][2]),
        cuDevicePrimaryCtxRetain=giving(lambda device: held.append(device) or 1000 + device),
        cuCtxPushCurrent_v2=lambda context: current.append(context.value - 1000) or 0,
        cuMemGetInfo_v2=giving(lambda total: cards[current[-1]][2] // 2),
        cuCtxPopCurrent_v2=giving(current.pop),
        cuDevicePrimaryCtxRelease_v2=held.remove,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    return held, current


def test_the_largest_card_that_is_new_enough_is_chosen(monkeypatch):
    contexts = fake_driver(
        monkeypatch, [(b"Old", (6, 1), 24 * GB), (b"Small", (8, 9), 8 * GB), (b"Large", (7, 5), 12 * GB)]
    )
    assert driver.best_card() == driver.CardFacts(2, "Large", (7, 5), 12 * GB, 13000)
    assert (driver.free_bytes(2), contexts) == (6 * GB, ([], []))


@pytest.mark.parametrize(
    ("cards", "status", "complaint"), [([(b"Old", (6, 1), GB)], 0, "6.1"), ([], 100, "no GPU"), ([], 803, "error 803")]
)
def test_without_a_usable_card_the_reason_is_given(monkeypatch, cards, status, complaint):
    fake_driver(monkeypatch, cards, status)
    with pytest.raises(Unavailable, match=complaint):
        driver.best_card()


def test_looking_for_a_card_and_planning_import_no_torch():
    code = "import sys, edge_rag.runtime.backends.cuda.costs; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
