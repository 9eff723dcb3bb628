"""The planner's promises, for any budget."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.runtime.backends import cpu
from edge_rag.runtime.checkpoint import open_checkpoint
from tests.support.small_gguf import write_small_qwen3

LAYERS = 12
CONTEXTS = st.sampled_from([None, 16, 300, 5000])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_small_qwen3(tmp_path_factory.mktemp("model") / "deep.gguf", layers=LAYERS))


@pytest.fixture(scope="module")
def planner(checkpoint):
    return cpu.planner(checkpoint)


@given(extra=st.integers(-(10**6), 12 * 10**6), context=CONTEXTS)
def test_a_plan_exists_from_the_smallest_budget_on_and_stays_within_it(planner, extra, context):
    room = planner.smallest(context).total_bytes + extra
    plan = planner.within(room, context)
    assert (plan is not None) == (extra >= 0)
    if plan:
        shared = [layer for turns in plan.slots for layer in turns]
        assert plan.total_bytes <= room and plan.context == (context or plan.context)
        assert len(set(shared)) == len(shared) == LAYERS - len(plan.memory.layers)


@given(extra=st.integers(0, 8 * 10**6), more=st.integers(0, 10**6))
def test_more_memory_never_means_more_reading(planner, extra, more):
    room = planner.smallest(64).total_bytes + extra
    assert planner.within(room + more, 64).disk.layer_bytes <= planner.within(room, 64).disk.layer_bytes


def test_the_context_gives_way_before_a_layer_does_but_holds_a_prompt_and_its_answer(planner):
    assert planner.within(10**12).context == 4096
    tight = planner.within(planner.resident(1024).total_bytes, max_tokens=100)
    assert tight.resident and tight.context == 1024
    assert planner.within(10**12, max_tokens=6000).context == 6512
    assert planner.within(planner.resident(2512).total_bytes, max_tokens=2000).context == 2512


def test_a_long_answer_is_no_reason_to_stream(planner):
    assert planner.within(planner.resident(2048).total_bytes, max_tokens=7000) == planner.resident(2048)


@given(extra=st.integers(0, 12 * 10**6), more=st.integers(0, 10**6))
def test_more_memory_never_means_a_more_cramped_context(planner, extra, more):
    less, more = (planner.within(planner.smallest().total_bytes + each).context for each in (extra, extra + more))
    assert more >= min(less, 1024)


def test_a_draft_model_and_another_head_are_counted(checkpoint, planner):
    alone = planner.resident(100)
    assert cpu.planner(checkpoint, draft=planner).resident(100).total_bytes == 2 * alone.total_bytes
    assert cpu.planner(checkpoint, head_bytes=0).resident(100).head_bytes < alone.head_bytes / 10
