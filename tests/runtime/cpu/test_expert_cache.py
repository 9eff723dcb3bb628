"""However few experts fit in memory, the logits are those of a resident run, and only what is missing is read."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag.runtime.backends import cpu
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.weights.layout import is_expert
from tests.support.mixture_models import mixture_model
from tests.support.plans import caching, streaming

CONTEXT = 320
TOKENS = np.random.default_rng(0).integers(448, size=300).tolist()  # more than one batch
MODELS = [("qwen3-moe", "safetensors"), ("deepseek-v3", "gguf"), ("deepseek-v2-lite", "unsplit-q8")]


class Subject:
    def __init__(self, name, form, folder):
        self.checkpoint, self._folder = open_checkpoint(mixture_model(name, form).path), folder
        with closing(load_engine(self.checkpoint, folder / "resident", context=CONTEXT, threads=1)) as engine:
            self.logits = engine.extend(TOKENS, len(TOKENS))
        self.moe, self.layers = self.checkpoint.graph.moe, len(self.checkpoint.graph.moe_layers)
        self.experts = self.layers * self.moe.experts

    def open(self, slots, threads=1, stream_layers=False):
        """A GGUF file is read as it is, and a folder through its packed copy."""
        planner = cpu.planner(self.checkpoint)
        whole = planner.resident(CONTEXT)
        plan = caching(whole, whole.memory.expert_bytes * slots // self.experts)
        if stream_layers:
            plan = streaming(plan, range(3))
        return closing(
            load_engine(self.checkpoint, self._folder, context=CONTEXT, plan=plan, threads=threads, pack=False)
        )


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def subject(request, tmp_path_factory):
    return Subject(*request.param, tmp_path_factory.mktemp("packed"))


def watch_reads(engine):
    """Counts each expert's reads from now on."""
    source, counts = engine.backend.weights.source, Counter()
    reads = source.reads

    def counted(group, buffer):
        counts.update([group] * is_expert(group))
        return reads(group, buffer)

    source.reads = counted
    return counts


def step_through(engine, tokens):
    return np.concatenate([engine.extend([token]) for token in tokens])


@settings(max_examples=10)
@given(
    slots=st.sampled_from([1, 2, 5, 17, 24]),
    threads=st.integers(1, 3),
    stream_layers=st.booleans(),
    pieces=st.lists(st.sampled_from([1, 1, 2, 5, 17, 258]), min_size=3, max_size=8).filter(lambda p: sum(p) <= 300),
)
def test_logits_are_those_of_a_resident_run(subject, slots, threads, stream_layers, pieces):
    with subject.open(slots, threads, stream_layers) as engine:
        for size in pieces:
            end, wanted = len(engine.tokens) + size, size // 2 + 1 if size != 5 else 0
            assert np.array_equal(engine.extend(TOKENS[end - size : end], wanted), subject.logits[end - wanted : end])


@pytest.mark.parametrize("slots", [1, 7])
def test_a_long_prompt_reads_each_expert_once(subject, slots):
    with subject.open(slots) as engine:
        reads = watch_reads(engine)
        engine.extend(TOKENS, len(TOKENS))
        assert set(reads.values()) == {1}
        assert len(reads) == engine.backend.experts.counts.routed > 7


def test_only_routed_experts_that_are_missing_are_read(subject):
    with subject.open(12) as engine:
        engine.extend(TOKENS[:1])
        counts, source = engine.backend.experts.counts, engine.backend.weights.source
        before, bytes_before, reads = replace(counts), source.bytes_read, watch_reads(engine)
        step_through(engine, TOKENS[1:21])
        routed = 20 * subject.layers * subject.moe.used
        assert 0 < reads.total() == counts.missed - before.missed < counts.routed - before.routed == routed
        assert source.bytes_read - bytes_before == counts.missed_bytes - before.missed_bytes


def test_popular_experts_outlast_a_run_of_others(subject):
    """The first token of a context always takes the same route."""
    with subject.open(subject.layers * subject.moe.used + 4) as engine:
        for token in [TOKENS[0]] * 12 + TOKENS[1:6]:
            engine.truncate(0)
            engine.extend([token])
        reads = watch_reads(engine)
        engine.truncate(0)
        engine.extend(TOKENS[:1])
        assert not reads


def test_a_pass_can_be_stopped_anywhere(subject):
    def stop_after(calls):
        return Mock(side_effect=[None] * calls + [KeyboardInterrupt])

    with subject.open(6) as engine:
        for calls in range(1, 7):
            with pytest.raises(KeyboardInterrupt):
                engine.extend(TOKENS[:40], 40, stop_after(calls))
        assert np.array_equal(engine.extend(TOKENS[:40], 40), subject.logits[:40])


def test_a_failed_read_is_reported_and_leaves_nothing_wrong_behind(subject, monkeypatch):
    def fail(group, buffer):
        buffer.fill(255)
        raise ModelFault("Cannot read the file.")

    with subject.open(6) as engine:
        engine.extend(TOKENS[:3])
        with monkeypatch.context() as patch:
            patch.setattr(engine.backend.weights.source, "reads", lambda *place: [lambda: fail(*place)])
            with pytest.raises(ModelFault, match="Cannot read"):
                engine.extend(TOKENS[3:30])
        assert np.array_equal(step_through(engine, TOKENS[3:30]), subject.logits[3:30])


def test_a_plan_gives_up_experts_before_layers(tmp_path):
    checkpoint = open_checkpoint(mixture_model("qwen3-moe", "gguf").path)
    planner = cpu.planner(checkpoint)
    whole = planner.resident(CONTEXT)
    shortage = whole.memory.expert_bytes // 9  # four experts
    plan = planner.within(whole.total_bytes - shortage, CONTEXT)
    assert (plan.slots, plan.disk.expert_bytes) == ([], shortage)
    with closing(load_engine(checkpoint, tmp_path, context=CONTEXT, plan=plan)) as engine:
        for _ in range(2):
            engine.truncate(0)
            engine.extend(TOKENS, len(TOKENS))
        counts = engine.backend.experts.counts
        assert counts.routed / 2 < counts.missed < counts.routed
