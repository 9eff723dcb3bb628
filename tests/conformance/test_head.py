"""The compressed output head, and the states that it is fitted to."""

from contextlib import closing

import numpy as np
import pytest

from edge_rag import InputError
from edge_rag.runtime.head import calibration
from edge_rag.runtime.head.arc_head import RESCORED, ArcHead, exact_rows
from edge_rag.runtime.machine import start_machine
from tests.conformance.oracle import assert_close
from tests.conformance.targets import having, lacking


def exact_head(model):
    with closing(exact_rows(model.session.setup.checkpoint, start_machine(1))) as rows:
        return rows.span(0, rows.shape[0])


@having("arc")
def test_every_tokens_final_state_can_be_gathered(target, load, case):
    model = load(case)
    states = calibration.final_states(model.session.loaded.engine, [case.tokens[:35], case.tokens[:1]])
    target.assert_close(states @ exact_head(model).T, case.logits[[*range(35), 0]])


@having("arc")
def test_the_compressed_head_is_its_factors_and_its_best_logits_are_exact(target, load, case):
    logits, states = {}, []
    for head in "arc-pure", "arc":
        model, states = load(case, head=head), []
        engine = model.session.loaded.engine
        engine.backend.observer = lambda some, states=states: states.extend(some.copy())
        logits[head] = np.vstack([engine.extend(case.tokens[:10], 10), engine.extend(case.tokens[10:11])])
        assert model.head == head
    states, expected = np.array(states), np.empty_like(logits["arc"])
    exact = states @ exact_head(model).T

    ArcHead(model.session.setup.heads.file.load()[1], start_machine(1), None).logits(states, expected)
    assert_close(logits["arc-pure"], expected, 0.02)  # the CPU rounds its one input
    target.assert_close(exact, case.logits[:11])
    best = np.argsort(-logits["arc-pure"], kind="stable")[:, :RESCORED]
    np.put_along_axis(expected := logits["arc-pure"].copy(), best, np.take_along_axis(exact, best, 1), 1)
    np.testing.assert_allclose(logits["arc"], expected, atol=1e-4)
    assert np.abs(logits["arc"] - logits["arc-pure"]).max() > 0.01


@lacking("arc")
@pytest.mark.parametrize("head", ["arc", "arc-pure"])
def test_the_compressed_head_is_refused(load, case, head):
    with pytest.raises(InputError, match="--head"):
        load(case, head=head)
