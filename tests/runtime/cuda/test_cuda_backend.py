"""The whole back end against the NumPy reference, in every tier. These run on a card too."""

from contextlib import closing

import numpy as np
import pytest

from edge_rag.runtime.backends import cpu
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.head.fit import fit
from edge_rag.runtime.kv import bounded, scoring
from edge_rag.runtime.kv.cache import span
from edge_rag.runtime.kv.restore_pass import append_restore_rows
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.weights.pack_file import packed_path
from tests.runtime.cuda import tiny_models as tiny
from tests.runtime.cuda.tiny_models import TOKENS, error, load, make, placed, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda_extra")]

CLOSE = 5e-3  # the cache is float16
PASSES = (20, 1, 1)  # tiles, and then a pass that is captured and one that is replayed


def agrees(checkpoint, plan=None, passes=PASSES, **options):
    with closing(load(checkpoint, plan, **options)) as engine:
        return error(run(engine, *passes), tiny.expected_logits(checkpoint, TOKENS[: sum(passes)]))


@pytest.mark.parametrize("name", ["LLAMA", "QWEN", "QWEN_MIXTURE", "DEEPSEEK", "SMOLLM3"])
def test_each_architecture_gives_the_reference_logits(tmp_path, name):
    assert agrees(make(tmp_path, getattr(tiny, name))) < CLOSE


def test_an_8_bit_cache_loses_what_the_cpus_does(tmp_path):
    checkpoint = make(tmp_path, tiny.QWEN)
    with closing(on_cpu(checkpoint, kv_type="q8")) as engine:
        loss = error(run(engine, *PASSES), tiny.expected_logits(checkpoint, TOKENS[: sum(PASSES)]))
    assert agrees(checkpoint, kv_type="q8") == pytest.approx(loss, abs=CLOSE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a slot starts as NaNs
def test_warming_up_leaves_no_trace(tmp_path):
    checkpoint = make(tmp_path, tiny.DEEPSEEK)
    with closing(load(checkpoint, placed(checkpoint, "cd", "r", context=2))) as engine:
        with engine.backend.card.active():
            engine.backend.warm_up()
        assert error(run(engine, 2), tiny.expected_logits(checkpoint, TOKENS[:2])) < CLOSE


@pytest.mark.parametrize(("layers", "slots"), [("rdcdd", 2), ("drd", 1)])
def test_layers_stream_from_memory_and_from_the_disk(tmp_path, any_timing, layers, slots):
    checkpoint = make(tmp_path, tiny.LLAMA, layers=len(layers))
    assert agrees(checkpoint, placed(checkpoint, layers, slots=slots), (3, 1, 1)) < CLOSE


@pytest.mark.parametrize(("layers", "experts", "slots"), [("cc", "rd", 2), ("cr", "dr", 1)])
def test_experts_stream_in_rounds(tmp_path, any_timing, layers, experts, slots):
    checkpoint = make(tmp_path, tiny.QWEN_MIXTURE)
    assert agrees(checkpoint, placed(checkpoint, layers, experts, slots, round_experts=slots), (3, 1, 1)) < CLOSE


@pytest.mark.parametrize(
    ("name", "layers", "experts"), [("QWEN", "crdd", ""), ("QWEN_MIXTURE", "cc", "dr"), ("DEEPSEEK", "rd", "d")]
)
def test_short_passes_leave_the_overflow_to_the_cpu(tmp_path, monkeypatch, name, layers, experts):
    checkpoint = make(tmp_path, getattr(tiny, name), layers=len(layers))
    plan = placed(checkpoint, layers, experts, 1, round_experts=2)
    with closing(load(checkpoint, plan, cpu_tokens=2)) as engine:
        found = [run(engine, 3)]
        with monkeypatch.context() as patch:
            patch.setattr(engine.backend.card, "send", lambda *_: pytest.fail("weights crossed the bus"))
            found.append(run(engine, 1, 1, 2))
        found.append(run(engine, 3))
    assert error(np.vstack(found), tiny.expected_logits(checkpoint, TOKENS[:10])) < CLOSE


@pytest.mark.parametrize(("layers", "experts", "cpu_tokens"), [("cc", "rd", 0), ("rc", "dr", 1)])
def test_a_layer_ends_after_its_absent_experts_have_come(tmp_path, layers, experts, cpu_tokens):
    checkpoint = make(tmp_path, tiny.GEMMA_MIXTURE)
    plan = placed(checkpoint, layers, experts, round_experts=2)
    assert agrees(checkpoint, plan, (3, 1, 1), cpu_tokens=cpu_tokens) < CLOSE


def test_a_window_wraps_round_its_ring_and_is_restored_from_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(bounded, "RUN", 16)
    for module in "backend", "costs":
        monkeypatch.setattr(f"edge_rag.runtime.backends.cuda.{module}.LONGEST_SHARED_PASS", 36)
    checkpoint = make(tmp_path, tiny.GEMMA)
    expected = tiny.expected_logits(checkpoint, TOKENS[:104])
    with closing(load(checkpoint)) as engine:
        found = [run(engine, 30)]
        engine.mark()
        found.append(run(engine, 72, 1, 1))
        assert error(np.vstack(found), expected) < 2 * CLOSE  # Gemma 4 does not scale its scores down
        engine.truncate(40)
        assert len(engine.tokens) == 30
        assert error(run(engine, 2), expected[30:32]) < 2 * CLOSE


def test_a_pass_that_is_cancelled_midway_changes_nothing(tmp_path, any_timing):
    checkpoint = make(tmp_path, tiny.LLAMA, layers=4)

    def cancel(share):
        if share >= 0.5:
            raise KeyboardInterrupt

    with closing(load(checkpoint, placed(checkpoint, "drdd"))) as engine:
        first = run(engine, 3)
        with pytest.raises(KeyboardInterrupt):
            engine.extend(TOKENS[50:54], 1, cancel)
        assert error(np.vstack([first, run(engine, 2)]), tiny.expected_logits(checkpoint, TOKENS[:5])) < CLOSE


def test_a_file_that_changes_while_it_streams_is_a_clear_error(tmp_path):
    checkpoint = make(tmp_path, tiny.LLAMA, layers=3)
    with closing(load(checkpoint, placed(checkpoint, "ddd"))) as engine:
        with packed_path(checkpoint, tmp_path, "none").open("ab") as file:
            file.write(b"more")
        with pytest.raises(ModelFault, match="was changed"):
            run(engine, 1)


@pytest.mark.parametrize("rescoring", [False, True])
def test_the_compressed_head_gives_the_cpus_logits(tmp_path, rescoring):
    checkpoint, machine = make(tmp_path, tiny.QWEN, layers=1), start_machine(1)
    with closing(exact_rows(checkpoint, machine)) as rows:
        factors = fit(rows, np.random.default_rng(0).standard_normal((256, 64), np.float32), machine)
    with closing(load(checkpoint, head=ArcWeights(factors, checkpoint, rescoring))) as engine:
        found = run(engine, 3)
    with closing(on_cpu(checkpoint, head=ArcWeights(factors, checkpoint, rescoring))) as engine:
        assert error(found, run(engine, 3)) < 0.015  # the CPU rounds the head's input to 8 bits
    exact, best = tiny.expected_logits(checkpoint, TOKENS[:3]), found.argsort()[:, -32:]
    assert (error(*(np.take_along_axis(each, best, 1) for each in (found, exact))) < CLOSE) == rescoring


class Adapter:
    embeddings = np.random.default_rng(1).standard_normal((4, 64), np.float32)

    def change(self, name, inputs):
        return inputs[:, :32] / 2 if name.endswith("attn_v.weight") else None


def on_cpu(checkpoint, **options):
    folder = checkpoint.files[0].parent
    return cpu.load_engine(checkpoint, folder, context=tiny.CONTEXT, threads=1, quantize="none", **options)


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f16", CLOSE), ("q8", 0.03)])
def test_scoring_restoring_and_uneven_eviction_match_the_cpu(tmp_path, kv_type, tolerance):
    checkpoint = make(tmp_path, tiny.QWEN)

    def results(engine):
        with closing(engine):
            backend, cache = engine.backend, engine.backend.cache
            run(engine, 19, 1)  # so that there is a graph to go stale
            yield from scoring.kvzip_scores(backend, TOKENS[:20], 0, lambda _, at: TOKENS[: at.stop], 20, ["kvzip+"])
            yield scoring.key_scores(backend, 0, 20)
            append_restore_rows(backend, Adapter(), 20)
            cache.evict([np.r_[span(0, 20)[:: 1 + 2 * head], span(20, 24)] for head in range(cache.count)], 20, 4)
            yield run(engine, 1, 1)

    ours = results(load(checkpoint, placed(checkpoint, "cr"), kv_type=kv_type))
    for found, expected in zip(list(ours), results(on_cpu(checkpoint, kv_type=kv_type)), strict=True):
        assert error(found, expected) < tolerance


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_stored_rows_come_back_bit_for_bit(tmp_path, kv_type):
    with closing(load(make(tmp_path, tiny.DEEPSEEK, first_k_dense_replace=2), kv_type=kv_type)) as engine:
        cache = engine.backend.cache
        run(engine, 8)
        stored, expected = [cache.read(head, 0, 8) for head in range(cache.count)], run(engine, 1)
        cache.clear()
        cache.reserve(0, 8)
        for head, rows in enumerate(stored):
            cache.write(head, 3, rows, 8, range(3, 8))
            cache.write(head, 0, rows, 8, range(3))
        engine.assume(TOKENS[:8])
        assert np.array_equal(run(engine, 1), expected)
