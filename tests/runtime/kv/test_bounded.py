"""Windows and recurrent states: the same bits however a sequence came to be, and what is kept for the next prompt."""

import threading
from contextlib import ExitStack, closing, suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag import Model, stored_kv
from edge_rag.runtime import Message, Prompt
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.generation import Generator
from edge_rag.runtime.kv import compression, scoring
from edge_rag.runtime.kv.bounded import LEEWAY
from edge_rag.runtime.kv.prefix_cache import Label
from edge_rag.runtime.text import load_tokenizer
from edge_rag.streams import Stream
from tests.conformance.oracle import SIXTEEN_BITS, assert_close
from tests.support import numpy_backend
from tests.support.family_models import family_model, opened
from tests.support.kv_models import document, random_tokens, repetition
from tests.support.plans import streaming
from tests.support.small_gguf import TRAINING_TEXT

BOUNDED = ["gemma3", "gemma4-e", "gemma4-moe", "qwen35", "qwen35-moe", "gpt-oss-mxfp4"]
ONE_OF_EACH = ["gemma4-e", "qwen35", "gpt-oss-mxfp4"]
LONG = 1100  # tokens: more than any of their rings has rows
CONTEXT = 1600


class Stop(Exception):
    pass


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    with ExitStack() as stack:

        @cache
        def engine(name, use="", threads=1, streamed=False, quantize="q4", kv_type="f16"):
            checkpoint, options = opened(name, "safetensors"), {"quantize": quantize, "kv_type": kv_type}
            least = cpu.planner(checkpoint, **options).smallest(CONTEXT)
            plan = streaming(least, range(len(checkpoint.graph.layers))) if streamed else None
            loaded = cpu.load_engine(checkpoint, folder, context=CONTEXT, threads=threads, plan=plan, **options)
            return stack.enter_context(closing(loaded))

        yield engine


@pytest.fixture
def load():
    """Each call stands for a new process."""
    with ExitStack() as stack:

        def session(name, **options):
            usual = {"context": CONTEXT, "threads": 1, "head": "dense", "with_library": False, "device": "cpu"}
            return stack.enter_context(Model(family_model(name).path, **usual | options)).session

        yield session


def afresh(engine, tokens, logits=1):
    engine.truncate(0)
    return engine.extend(tokens, logits)


def reply(session, messages, store="all", **how):
    stream = Stream(session.run(Prompt(messages, store=store), **{"max_tokens": 40} | how), threading.Event())
    return stream.result()


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e"])
def test_a_text_longer_than_the_rings_has_the_references_logits(engine_of, name):
    tokens = random_tokens(LONG)
    expected = numpy_backend.reference_engine(opened(name, "safetensors"), LONG).extend(tokens, 100)
    assert_close(afresh(engine_of(name, quantize="none"), tokens, 100), expected, SIXTEEN_BITS)


@pytest.mark.parametrize(("name", "kv_type"), [*((name, "f16") for name in BOUNDED), ("gemma4-e", "q8")])
def test_any_batch_thread_count_or_budget_gives_the_same_bits(engine_of, name, kv_type):
    tokens = random_tokens(LONG)
    expected = afresh(engine_of(name, kv_type=kv_type), tokens, 40)
    in_pieces = engine_of(name, threads=2, kv_type=kv_type)
    afresh(in_pieces, tokens[:7], 0)
    for count in 300, 1, 33, LONG - 381:
        in_pieces.extend(tokens[len(in_pieces.tokens) :][:count], 0)
    found = [in_pieces.extend(tokens[len(in_pieces.tokens) :][:count], count) for count in (1, 1, 5, 33)]
    np.testing.assert_array_equal(np.vstack(found), expected)

    streamed = engine_of(name, streamed=True, kv_type=kv_type)
    assert streamed.streams
    found = [afresh(streamed, tokens[:-1], 39), streamed.extend(tokens[-1:])]
    np.testing.assert_array_equal(np.vstack(found), expected)


_COUNTS = st.integers(1, 40) | st.integers(200, 600)
_STEPS = st.tuples(st.sampled_from(["extend", "extend", "cut", "mark", "lasting", "abandon"]), _COUNTS)


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
@settings(max_examples=12)
@given(steps=st.lists(_STEPS, min_size=3, max_size=8))
def test_cuts_marks_and_abandoned_passes_leave_no_trace(engine_of, name, steps):
    def watch(share):
        if share > 0.8:
            raise Stop

    engine = engine_of(name, "stepped")
    afresh(engine, random_tokens(500), 0)
    for seed, (action, count) in enumerate(steps):
        before = list(engine.tokens)
        if action == "cut":
            engine.truncate(len(before) - count)
        elif action in ("mark", "lasting"):
            engine.mark(action == "lasting")
        elif len(before) + count < CONTEXT:
            with suppress(Stop):
                engine.extend(random_tokens(count, seed), 0, watch if action == "abandon" else None)
        assert list(engine.tokens[: len(before)]) == before[: len(engine.tokens)]
    found = engine.extend([5])
    np.testing.assert_array_equal(found, afresh(engine_of(name), list(engine.tokens)))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_cut_keeps_all_that_is_near_the_end_or_a_mark(engine_of, name):
    engine, tokens = engine_of(name), random_tokens(1500)
    generator = Generator(engine, load_tokenizer(opened(name)))
    engine.truncate(0)
    generator.prefill(tokens[:200])
    generator.score(tokens, [[5]])  # which leaves a short batch over
    for length, kept in (1500 - LEEWAY, 1500 - LEEWAY), (400, 200), (200 - LEEWAY, 200 - LEEWAY), (100, 0):
        engine.truncate(length)
        assert len(engine.tokens) == kept


@pytest.mark.parametrize("name", BOUNDED)
def test_a_restored_prompt_continues_bit_for_bit(load, name):
    tokens, first, again = random_tokens(600), load(name).loaded, load(name).loaded
    first.engine.extend(tokens, 0)
    first.prefixes.save(Label())
    first.engine.truncate(590)
    again.prefixes.restore([*tokens[:590], *[5] * 20])
    assert list(again.engine.tokens) == tokens[:590]
    np.testing.assert_array_equal(again.engine.extend([5, 6], 2), first.engine.extend([5, 6], 2))

    # The snapshot says nothing of an earlier place, and a damaged one is not used.
    other = load(name).loaded
    other.prefixes.restore([*tokens[:300], 5])
    assert not other.engine.tokens
    [entry] = stored_kv.folder().glob("*.kv")
    data = bytearray(entry.read_bytes())
    data[len(data) // 8] ^= 1
    entry.write_bytes(data)
    other.prefixes.restore(tokens)
    assert not other.engine.tokens and not entry.exists()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_conversation_is_read_once_though_its_passages_are_dropped(load, name):
    session, plain = load(name), load(name, kv_store=False, speculate=False)
    history = [Message("system", TRAINING_TEXT[:300])]
    for turn in range(3):
        asked = [*history, Message("user", f"{3 * TRAINING_TEXT[20 * turn :]} Why?")]
        plain.loaded.engine.truncate(0)
        found = reply(session, asked, "history")
        assert found.text == reply(plain, asked).text
        assert found.stats.restored_tokens >= bool(turn) * (session.count(Prompt(history[:-2] or history)) - 12)
        history += [Message("user", "Why?"), Message("assistant", "Rent is due on the first day of each month.")]
    resumed = reply(load(name), asked, "history")
    assert resumed.text == found.text and resumed.stats.restored_tokens > session.count(Prompt(history[:-2])) - 12


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_wrong_guesses_are_taken_back(load, name):
    """A mixture of other weights drafts for the dense model, and the reverse."""
    other = {"gemma4-e": "gemma4-moe", "qwen35": "qwen35-moe", "gpt-oss-mxfp4": "gpt-oss"}[name]
    session, asked = load(name, draft=family_model(other).path, kv_store=False), [Message("user", TRAINING_TEXT)]
    expected = reply(load(name, speculate=False, kv_store=False), asked).text
    engine, drafter, passes = session.loaded.engine, session.loaded.drafter, []

    def draft(room):
        tokens = list(session._running._history)
        for _ in range(min(room, 4)):
            tokens.append(drafter.guess(tokens)[0])
        return tokens[len(session._running._history) :]

    session._generator.speculator.draft, extend = draft, engine.extend
    engine.extend = lambda tokens, *others: passes.append(len(tokens)) or extend(tokens, *others)
    found = reply(session, asked)
    assert found.text == expected
    assert passes.count(5) > 3 and sum(passes) <= found.stats.prompt_tokens + 5 * found.stats.generated_tokens


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_continuations_are_scored_from_one_reading_of_the_prompt(load, name):
    session, prompt, texts = load(name), Prompt([Message("user", TRAINING_TEXT)]), [TRAINING_TEXT[:90], "Rent is due"]
    engine, extend, passes = session.loaded.engine, session.loaded.engine.extend, []
    engine.extend = lambda tokens, *others: passes.append(len(tokens)) or extend(tokens, *others)
    together = session.score(prompt, texts)
    assert sum(passes) < session.count(prompt) + 110
    assert together == [load(name, kv_store=False).score(prompt, [text])[0] for text in texts]


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(("keep", "budget"), [(1, CONTEXT), (0.3, 400)])
def test_a_pinned_document_is_restored_bit_for_bit_and_outlasts_its_questions(load, name, keep, budget):
    first, again, tokens = load(name).loaded, load(name).loaded, random_tokens(560)
    held = document(tokens, keep, budget)
    assert not first.prefixes.hold(held) and again.prefixes.hold(held)
    assert first.engine.backend.cache.lengths(560).mean() == 560 * keep
    expected = first.engine.extend([5, 6], 2)
    again.engine.extend(random_tokens(again.engine.context - 560, 1), 0)
    again.engine.mark()
    again.engine.truncate(560)
    np.testing.assert_array_equal(again.engine.extend([5, 6], 2), expected)
    if keep == 1:
        np.testing.assert_array_equal(expected, afresh(load(name).loaded.engine, [*tokens, 5, 6], 2))


@pytest.mark.parametrize("name", ["gemma4-e", "qwen35"])
def test_eviction_scores_and_drops_rows_of_the_layers_that_keep_every_token(engine_of, name):
    class Evicting(numpy_backend.NumpyBackend):
        hidden, shares = [], None

        def attention(self, op, queries, keys, values):
            if op.window:
                return super().attention(op, queries, keys, values)
            size, count = op.state.key_size, len(queries)
            keys, values = (part.reshape(len(part), -1, size) for part in (keys, values))
            scores = np.einsum("tkgd,rkd->kgtr", queries.reshape(count, keys.shape[1], -1, size), keys) * op.scale
            scores[..., np.arange(len(keys)) > self.position + np.arange(count)[:, None]] = -np.inf
            scores[..., self.hidden] = -np.inf
            shares = numpy_backend.softmax(scores)
            best = self.shares[self.graph.places[self.layer]]
            np.maximum(best, np.pad(shares.max(axis=(1, 2)), ((0, 0), (0, 200)))[:, :200], out=best)
            return np.einsum("kgtr,rkd->tkgd", shares, values).reshape(count, -1)

    engine, tokens = engine_of(name, "evicting", quantize="none"), random_tokens(70)
    oracle, backend, expected = Evicting(opened(name, "safetensors")), engine.backend, np.empty((3, 448), np.float32)
    oracle.shares = np.zeros((backend.cache.depth, backend.cache.rows.heads, 200), np.float32)
    engine.extend(tokens, 0)
    oracle.forward(tokens, 0, expected)
    oracle.shares.fill(0)
    oracle.forward(repetition(tokens, range(70)), 70, expected)
    (found,) = scoring.kvzip_scores(backend, tokens, 0, repetition, 100, ["kvzip"])
    assert_close(found, oracle.shares.reshape(-1, 200)[:, :70], SIXTEEN_BITS)

    compression.evict(backend, [np.arange(0, 70, 2, dtype=np.int32)] * backend.cache.count, 70)
    oracle.hidden = list(range(1, 70, 2))
    oracle.forward([5, 6, 7], 70, expected)
    assert_close(engine.extend([5, 6, 7], 3), expected, SIXTEEN_BITS)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_compressed_heads_best_logits_are_the_dense_ones_with_any_cap(load, name):
    tokens, among = random_tokens(60), np.arange(100, 120)
    dense, compressed = (load(name, head=head).loaded.engine for head in ("dense", "arc"))
    expected, found = dense.extend(tokens)[0], compressed.extend(tokens)[0]
    assert np.abs(found - expected).max() > 0.01
    compressed.refine(0, found, among)
    best = [*np.argsort(-expected)[:3], *among]
    np.testing.assert_allclose(found[best], expected[best], atol=1e-4)
