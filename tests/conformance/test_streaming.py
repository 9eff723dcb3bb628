"""A budget that the weights do not fit."""

import re

import numpy as np
import pytest

from edge_rag import ModelError
from edge_rag.runtime import placement
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.devices import package_of
from edge_rag.runtime.self_check import least_plan
from tests.conformance.conftest import CONTEXT
from tests.conformance.oracle import EIGHT_BITS, assert_close
from tests.conformance.targets import every_model, having


def least_budgets(target, case):
    checkpoint = open_checkpoint(case.path)
    on_card, plan = least_plan(package_of(target.device), checkpoint, "q4", CONTEXT)
    memory = placement.process_bytes(checkpoint.graph.vocabulary) + plan.total_bytes
    return {"memory": memory, "gpu_memory": on_card if target.device == "cuda" else None}


@having("streaming")
@pytest.mark.parametrize("kind", ["qk-norm", "experts"])
def test_the_least_memory_streams_and_gives_the_same_logits(target, start, case_of, kind):
    case = case_of(kind)
    engine = start(case, **least_budgets(target, case))
    assert engine.streams
    found = np.vstack([engine.extend(case.tokens[:20], 2), *(engine.extend([token]) for token in case.tokens[20:22])])
    # A card may leave what it cannot hold to the CPU.
    assert_close(found, case.logits[18:22], EIGHT_BITS)
    if target.exact_cuts:
        np.testing.assert_array_equal(found, start(case).extend(case.tokens[:22], 4))


@every_model
def test_a_budget_that_cannot_be_kept_is_refused_with_one_that_can(target, load, case):
    """Without streaming, that one holds all the weights."""
    with pytest.raises(ModelError) as refusal:
        load(case, memory="30MB")
    events, [least] = [], re.findall(r"--memory (\d+MB)", str(refusal.value))
    load(case, memory=least, progress=events.append)
    if "streaming" in target.lacks:
        assert "streamed" not in str(refusal.value) and not any("disk" in event.message for event in events)
