"""What is particular to the MLX back end. The conformance suite has what all back ends share."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from edge_rag.runtime import self_check
from edge_rag.runtime.backends import mlx
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.errors import Unsupported
from edge_rag.runtime.head.arc_head import ArcHead, ArcWeights, exact_rows
from edge_rag.runtime.head.fit import fit
from edge_rag.runtime.kv import bounded
from edge_rag.runtime.kv.cache import span
from edge_rag.runtime.machine import start_machine
from tests.runtime.test_against_transformers import FLOAT16_ROUNDING
from tests.runtime.test_families import ON_GPUS
from tests.support import family_models
from tests.support.kv_models import random_tokens
from tests.support.mixture_models import MIXTURES, mixture_model
from tests.support.numpy_backend import reference_engine
from tests.support.plans import caching, streaming
from tests.support.reference_models import RANDOM_MODELS, random_model
from tests.support.small_gguf import write_small_qwen3

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mx")]

# As FLOAT16_ROUNDING, where every product's inputs and results are float16 too.
ALL_FLOAT16 = 4e-2


def opened(path, folder, context=64, **options):
    return closing(mlx.load_engine(open_checkpoint(path), folder, context=context, threads=1, **options))


def one_by_one(engine, tokens):
    return np.vstack([engine.extend([token]) for token in tokens])


def prompt_and_tokens(engine, tokens):
    return np.vstack([engine.extend(tokens[:-4], len(tokens) - 4), one_by_one(engine, tokens[-4:])])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small_qwen3(tmp_path_factory.mktemp("small") / "small.gguf", layers=4)


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_dense_models_against_transformers(name, precision, tmp_path):
    expected = random_model(name, "gguf" if name.startswith("llama") else "safetensors")
    with opened(expected.path, tmp_path, len(expected.tokens), quantize="none") as engine:
        worst = np.abs(prompt_and_tokens(engine, expected.tokens) - expected.logits).max() / expected.logits.std()
    assert worst < (FLOAT16_ROUNDING if precision == "float32" else ALL_FLOAT16)


@pytest.mark.parametrize("precision", ["float32"], indirect=True)
@pytest.mark.parametrize("name", dict(MIXTURES))
def test_mixtures_against_transformers(name, precision, tmp_path):
    expected = mixture_model(name, "safetensors")
    with opened(expected.path, tmp_path, len(expected.tokens), quantize="none") as engine:
        logits = prompt_and_tokens(engine, expected.tokens)
    assert np.abs(logits - expected.logits).max() < FLOAT16_ROUNDING * expected.logits.std()


@pytest.mark.parametrize("name", ON_GPUS)
def test_todays_families_against_transformers(name, precision, tmp_path):
    expected, checkpoint = family_models.family_model(name), family_models.opened(name)
    with closing(mlx.load_engine(checkpoint, tmp_path, context=90, threads=1, quantize="none")) as engine:
        # The CPU build gathers no float16 experts for single tokens, and float16 sends a few tokens to other experts.
        is_coarse = checkpoint.graph.moe and precision == "float16"
        logits = engine.extend(expected.tokens, 90) if is_coarse else prompt_and_tokens(engine, expected.tokens)
    errors = np.abs(logits - expected.logits).max(axis=1)
    worst = np.median(errors) if is_coarse else errors.max()
    assert worst < (FLOAT16_ROUNDING if precision == "float32" else ALL_FLOAT16) * expected.logits.std()


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e"])
def test_a_window_wraps_round_its_ring_and_is_restored_from_a_snapshot(name, tmp_path, monkeypatch):
    from edge_rag.runtime.backends.mlx import backend

    monkeypatch.setattr(backend, "ring_rows", lambda *_: 48)
    monkeypatch.setattr(bounded, "RUN", 16)
    expected = family_models.family_model(name)
    with opened(expected.path, tmp_path, 90, quantize="none") as engine:
        found = [engine.extend(expected.tokens[:20], 20)]
        engine.mark()
        found += [engine.extend(expected.tokens[start : start + 22], 22) for start in (20, 42, 64)]
        found.append(one_by_one(engine, expected.tokens[86:]))
        assert np.abs(np.vstack(found) - expected.logits).max() < FLOAT16_ROUNDING * expected.logits.std()
        engine.truncate(30)
        assert len(engine.tokens) == 20
        np.testing.assert_array_equal(engine.extend(expected.tokens[20:42], 22), found[1])


@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-moe"])
def test_gemma_gives_the_same_streamed(name, tmp_path):
    path, tokens = family_models.family_model(name, "safetensors").path, random_tokens(300)
    results = []
    for plan in None, streaming(mlx.planner(open_checkpoint(path), quantize="none").smallest(320), range(3)):
        with opened(path, tmp_path, 320, quantize="none", plan=plan) as engine:
            results.append(np.vstack([engine.extend(tokens, 2), engine.extend([5])]))
    assert np.abs(results[1] - results[0]).max() < 1e-3 * results[0].std()


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_quantized_experts_give_the_same_however_few_are_held(name, precision, tmp_path):
    expected = mixture_model(name, "fp8")
    tokens, planner = expected.tokens[:24], mlx.planner(open_checkpoint(expected.path), quantize="q8")
    with opened(expected.path, tmp_path, quantize="q8") as engine:
        resident = prompt_and_tokens(engine, tokens)
    # Rounding sends a few tokens to other experts, so this holds the typical token. A wrong one is off by 1.
    for some in slice(-4), slice(-4, None):
        assert np.median((resident - expected.logits[:24])[some].std(axis=1)) < 0.15 * expected.logits.std()
    for plan in caching(planner.resident(64), 1), caching(planner.smallest(64), 300_000):
        with opened(expected.path, tmp_path, quantize="q8", plan=plan) as engine:
            np.testing.assert_array_equal(prompt_and_tokens(engine, tokens), resident)
            assert engine.backend.experts.slots.counts.missed > 12 * len(engine.backend.graph.moe_layers)  # some twice


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v2-lite"])
def test_a_pass_of_several_batches(name, tmp_path, monkeypatch):
    from edge_rag.runtime.backends.mlx import backend, experts

    monkeypatch.setattr(backend._MlxPass, "batch", 16)
    monkeypatch.setattr(experts, "BATCH", 5)
    expected = mixture_model(name, "safetensors")
    with opened(expected.path, tmp_path, quantize="none") as engine:
        engine.extend(expected.tokens[:20], 0)
        logits = engine.extend(expected.tokens[20:60], 19)
    assert np.abs(logits - expected.logits[41:60]).max() < ALL_FLOAT16 * expected.logits.std()


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_q4_k_m_against_the_reference_and_streamed(small, precision, kv_type, tmp_path):
    checkpoint, tokens = open_checkpoint(small), random_tokens(14)
    expected = reference_engine(checkpoint, 64).extend(tokens, len(tokens))
    with opened(small, tmp_path, kv_type=kv_type) as engine:
        resident = prompt_and_tokens(engine, tokens)
    assert (resident - expected).std() < 0.04 * expected.std()
    with opened(small, tmp_path, kv_type=kv_type, plan=mlx.planner(checkpoint).smallest(64)) as engine:
        assert engine.streams
        np.testing.assert_array_equal(prompt_and_tokens(engine, tokens), resident)


@pytest.mark.parametrize("rescoring", [False, True])
def test_the_compressed_head_keeps_its_codes(precision, rescoring, tmp_path):
    checkpoint, machine = open_checkpoint(random_model("llama", "safetensors").path), start_machine(1)
    with closing(exact_rows(checkpoint, machine)) as rows:
        factors = fit(rows, np.random.default_rng(0).standard_normal((256, 128), np.float32), machine)
    head, states = ArcWeights(factors, checkpoint, rescoring), []
    expected = np.empty((10, checkpoint.graph.vocabulary), np.float32)
    with (
        closing(exact_rows(checkpoint, machine)) as rows,
        opened(checkpoint.files[0].parent, tmp_path, head=head) as engine,
    ):
        engine.backend.observer = states.append
        logits = engine.extend(random_tokens(12), 10)
        ArcHead(factors, machine, rows if rescoring else None).logits(np.vstack(states)[2:], expected)
    # The CPU rounds the states to 8 bits. Rounding the head afresh would give 0.1.
    assert (logits - expected).std() < 0.025 * expected.std()
    best = expected.argmax(axis=1)[:, None]
    assert (np.take_along_axis(logits - expected, best, axis=1) == 0).all() == rescoring


def test_the_self_check_passes(precision, tmp_path):
    self_check.check(mlx, tmp_path)


@pytest.mark.parametrize("streamed", [False, True])
def test_memory_is_within_the_plan_and_is_given_back(mx, small, streamed, tmp_path):
    planner, before = mlx.planner(open_checkpoint(small)), mx.get_active_memory()
    plan = planner.smallest(300) if streamed else planner.resident(300)
    mx.reset_peak_memory()
    with opened(small, tmp_path, 300, plan=plan) as engine:
        weights = plan.head_bytes + plan.memory.layer_bytes + plan.memory.slot_bytes
        assert weights <= mx.get_active_memory() - before < weights + 200_000
        engine.extend(random_tokens(280))
        assert mx.get_peak_memory() - before < mx.get_memory_limit() < plan.total_bytes

        cache, full = engine.backend.cache, mx.get_active_memory()
        rows = [span(0, 280 if head == 1 else 5 + head) for head in range(cache.count)]
        allocated = cache.allocated_bytes
        cache.evict(rows, 280, 0)
        assert cache.allocated_bytes == cache.head_bytes(sum(map(len, rows)))
        assert full - mx.get_active_memory() > 0.8 * (allocated - cache.allocated_bytes)
    assert mx.get_active_memory() == before


def test_tokens_are_appended_in_place(small, tmp_path):
    from edge_rag.runtime.backends.mlx.matrices import host_view

    with opened(small, tmp_path) as engine:
        engine.extend([1, 2])  # an empty cache has no room to spare
        addresses = set()
        for token in range(5):
            engine.extend([token])
            engine.backend.cache.read(0, 0, 1)
            blocks = [block for layer in engine.backend.cache.layers for block in layer]
            addresses.add(tuple(host_view(array).ctypes.data for block in blocks for array in block.arrays))
    assert len(addresses) == 1


def test_a_model_passes_between_threads_even_after_an_abandoned_pass(small, tmp_path):
    def abandon(share):
        if share > 0.4:
            raise KeyboardInterrupt

    def in_new_thread(function, *arguments, **options):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments, **options).result()

    with in_new_thread(opened, small, tmp_path) as engine:
        expected = one_by_one(engine, [1, 2])
        engine.truncate(1)
        with pytest.raises(KeyboardInterrupt):
            in_new_thread(engine.extend, [7], watch=abandon)
        np.testing.assert_array_equal(in_new_thread(engine.extend, [2]), expected[1:])


def test_weights_are_converted_once_and_again_if_damaged(small, tmp_path):
    def logits_and_whether_converted(**options):
        reports = []
        with opened(small, tmp_path, progress=lambda *report: reports.append(report), **options) as engine:
            return engine.extend([3]).tolist(), bool(reports)

    with pytest.raises(Unsupported, match="--no-pack"):
        logits_and_whether_converted(pack=False)
    expected, converted = logits_and_whether_converted()
    assert converted
    assert logits_and_whether_converted(pack=False) == (expected, False)
    (path,) = tmp_path.glob("*.pack")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")
    assert logits_and_whether_converted() == (expected, True)


def test_a_plan_stays_within_what_macos_gives_the_gpu(small):
    from edge_rag.runtime.backends.mlx import costs

    def planner(working_set):
        return costs.planner(open_checkpoint(small), costs.Hardware("float16", 0, working_set))

    whole = planner(None).resident(256).total_bytes
    assert planner(whole).within(10 * whole, 256).resident
    assert planner(whole - 1).within(10 * whole, 256).total_bytes < whole
    with pytest.raises(Unsupported, match="gives the GPU"):
        planner(1000).within(10 * whole, 256)
