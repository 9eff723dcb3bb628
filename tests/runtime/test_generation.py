"""The loop and its speculation, over a model whose behaviour and costs are known. Real engines come in elsewhere."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.runtime import drafting, generation
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.drafting import DraftModel
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from edge_rag.runtime.generation import Generator
from edge_rag.runtime.options import Sampling
from edge_rag.runtime.speculation import PromptLookup
from edge_rag.runtime.text import load_tokenizer
from tests.support.small_gguf import TRAINING_TEXT, VOCABULARY, write_small_qwen3


class ToyEngine:
    """Favours the token that `rule` gives for the text so far, and keeps a clock that only its passes advance."""

    streams = False

    def __init__(self, rule, context=2048, batch=16, cost=lambda tokens: 1 + 0.05 * (tokens - 1), noise=0.0):
        self.rule, self.context, self.batch, self.cost, self.noise = rule, context, batch, cost, noise
        self.tokens, self.calls, self.clock = [], [], 0.0

    def extend(self, tokens, logits=1, watch=None):
        if watch:
            watch(0)
        assert logits <= len(tokens) <= self.batch
        self.tokens += tokens
        assert len(self.tokens) <= self.context
        self.calls.append((len(tokens), logits))
        self.clock += self.cost(len(tokens))
        return np.array([self._logits(self.tokens[: len(self.tokens) - back]) for back in reversed(range(logits))])

    def _logits(self, text):
        row = np.zeros(VOCABULARY, np.float32)
        if self.noise:  # it depends on every token, so a wrong one left in the cache shows
            row += np.random.default_rng(text).normal(0, self.noise, VOCABULARY)
        row[self.rule(text)] += 10
        return row

    def refine(self, row, logits, among):
        pass

    def mark(self, lasting=False):
        pass

    def truncate(self, length):
        assert length <= len(self.tokens)
        del self.tokens[length:]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(open_checkpoint(write_small_qwen3(tmp_path_factory.mktemp("model") / "m.gguf")))


@pytest.fixture
def toy(tokenizer, monkeypatch):
    def make(rule, streams=False, draft=None, **options):
        engine = ToyEngine(rule, **options)
        engine.streams = streams
        if draft:
            monkeypatch.setattr(drafting, "perf_counter", lambda: draft.clock)
        monkeypatch.setattr(generation, "perf_counter", lambda: engine.clock)
        return Generator(engine, tokenizer, draft and DraftModel(draft, VOCABULARY))

    return make


def recites(tokens):
    return lambda text: tokens[len(text) % len(tokens)]


def finished(run):
    pieces = list(run)
    assert all(pieces)
    assert "".join(pieces) == run.text
    return run


def test_text_streams_in_whole_characters_until_a_stop_token(toy, tokenizer):
    answer = tokenizer.encode("Ünï 👩‍🚀 ไทย")
    for stop in tokenizer.stop_tokens:
        run = finished(toy(recites([5, *answer, stop])).generate([5]))
        assert (run.text, run.tokens, run.stop_reason) == ("Ünï 👩‍🚀 ไทย", answer, "stop")


def test_limits_are_told_apart_and_split_no_character(toy, tokenizer):
    rule = recites(tokenizer.encode("☃"))
    run = finished(toy(rule).generate([1, 2, 3], max_tokens=7))
    assert (run.text, len(run.tokens), run.stop_reason) == ("☃☃", 7, "length")
    run = finished(toy(rule, context=40).generate([1, 2, 3]))
    assert (run.text, len(run.tokens), run.stop_reason) == ("☃" * 12, 37, "context")


def test_requests_that_cannot_work_are_refused_at_once(toy):
    generator = toy(recites([1]), context=10)
    with pytest.raises(ContextOverflow, match=r"10 tokens.*--context"):
        generator.generate([1] * 10)
    with pytest.raises(ModelFault, match="empty"):
        generator.generate([])
    assert finished(generator.generate([1] * 9)).tokens == [1]


def test_prefill_goes_in_batches_with_progress_and_one_row_of_logits(toy):
    generator, seen = toy(recites([65]), cost=lambda tokens: tokens / 8), []
    run = finished(generator.generate(list(range(40)), 3, speculate=False, progress=lambda *step: seen.append(step)))
    assert generator.engine.calls == [(16, 0), (16, 0), (8, 1), (1, 1), (1, 1)]
    assert seen == [(0, 40), (16, 40), (32, 40), (40, 40)]
    assert run.stats == generation.GenerationStats(40, 0, 3, 5.0, 8.0, 8.0, 0, 0)


def test_the_readers_time_is_not_counted(toy):
    generator = toy(recites([65]))
    run = generator.generate([1], 5, speculate=False)
    for _ in run:
        generator.engine.clock += 100
    assert run.stats.decode_tokens_per_s == 1


def test_the_longest_common_prefix_is_reused(toy):
    generator, prompt = toy(recites([65, 66, 67]), noise=5), list(range(30))
    generator.prefill(prompt[:10])
    first = finished(generator.generate(prompt, 6))
    again = finished(generator.generate(prompt, 6))
    follow_up = finished(generator.generate([*prompt, *first.tokens, 1, 2], 6))
    other = finished(generator.generate([*prompt[:20], 99, 98], 6))
    assert [run.stats.restored_tokens for run in (first, again, follow_up, other)] == [10, 29, 35, 20]
    assert again.tokens == first.tokens
    assert other.tokens == finished(toy(recites([65, 66, 67]), noise=5).generate([*prompt[:20], 99, 98], 6)).tokens
    generator.prefill(prompt[:10])
    assert len(generator.engine.tokens) == 27


@pytest.mark.parametrize("passes", [0, 2, 5])
def test_cancelling_stops_before_the_next_pass_and_keeps_the_work(toy, passes):
    generator, prompt = toy(recites([65])), list(range(40))
    run = finished(generator.generate(prompt, speculate=False, cancelled=lambda: len(generator.engine.calls) >= passes))
    assert (run.stop_reason, len(generator.engine.calls)) == ("cancelled", passes)
    assert finished(generator.generate(prompt, 1)).stats.restored_tokens == min(16 * passes, 39)


def test_a_run_ends_when_closed_or_overtaken(toy):
    generator = toy(recites([65]))
    closed, overtaken = generator.generate([1]), generator.generate([2])
    next(closed)
    closed.close()
    next(overtaken)
    finished(generator.generate([3], 2))
    assert [(list(run), run.stop_reason) for run in (closed, overtaken)] == [([], "cancelled")] * 2


@given(
    seed=st.integers(0, 10**6),
    temperature=st.sampled_from([0, 0.8, 1.2]),
    penalty=st.sampled_from([1, 1.1]),
    max_tokens=st.integers(20, 60),
    context=st.sampled_from([70, 200]),
    batch=st.sampled_from([3, 16]),
)
def test_speculation_never_changes_the_text(toy, tokenizer, seed, temperature, penalty, max_tokens, context, batch):
    passage = tokenizer.encode(TRAINING_TEXT)[:40]
    sampling = Sampling(temperature=temperature, top_k=50, repetition_penalty=penalty, seed=seed)
    runs = []
    for speculate in False, True:
        generator = toy(recites(passage), noise=2.5, context=context, batch=batch)
        run = finished(generator.generate([*passage[:-1], seed % 500], max_tokens, sampling, speculate))
        runs.append((run.text, run.tokens, run.stop_reason, generator.engine.tokens))
    assert runs[0] == runs[1]
    assert run.stats.drafted_tokens > 0 or run.stop_reason == "stop"


def speed(generator, prompt, tokens=400):
    return finished(generator.generate(prompt, tokens)).stats.decode_tokens_per_s


def test_copying_takes_long_drafts(toy):
    assert speed(toy(recites(range(500))), list(range(500))) > 7


def test_drafts_stay_short_of_a_cliff_in_the_cost(toy):
    generator = toy(recites(range(500)), cost=lambda tokens: 1 if tokens <= 4 else tokens)
    speed(generator, list(range(500)))
    assert speed(generator, list(range(500))) > 3.5


def test_it_switches_off_where_verifying_costs_as_much_as_decoding(toy):
    generator = toy(recites(range(500)), cost=lambda tokens: tokens * 1.2 - 0.2)
    assert speed(generator, list(range(500))) > 0.98
    assert generator.engine.calls[-100:] == [(1, 1)] * 100


def test_it_switches_off_where_guesses_fail_and_on_again_where_they_hold(toy):
    unrelated = np.random.default_rng(0).integers(0, 100, 2000).tolist()
    generator = toy(recites(unrelated), cost=lambda tokens: 1 + 0.2 * (tokens - 1))
    assert speed(generator, list(range(100))) > 0.97
    generator.engine.rule = recites(range(500))
    assert speed(generator, list(range(500))) > 3


def test_one_slow_pass_does_not_switch_it_off(toy):
    delays = iter([0] * 33 + [100])
    generator = toy(recites(range(500)), cost=lambda tokens: 1 + 0.05 * (tokens - 1) + next(delays, 0))
    assert finished(generator.generate(list(range(500)), 100)).stats.accepted_tokens > 80


def test_a_streamed_model_drafts_at_length_from_its_first_pass(toy):
    generator = toy(recites(range(500)), streams=True, batch=2048, cost=lambda tokens: max(1, tokens / 40))
    finished(generator.generate([*range(500), *range(20)], 100))
    assert [tokens for tokens, _ in generator.engine.calls[1:4]] == [16, 32, 32]


def test_a_streamed_pass_can_be_cancelled_from_inside(toy):
    generator, asked = toy(recites([65]), streams=True), []
    run = finished(generator.generate([1], cancelled=lambda: asked.append(1) or len(asked) == 3))
    assert (run.stop_reason, len(generator.engine.calls)) == ("cancelled", 1)


NOVEL = np.random.default_rng(0).permutation(500).tolist()  # no lookup can guess it


def drafter(right_share, cost):
    return ToyEngine(
        lambda text: NOVEL[len(text)] if len(text) * 0.618 % 1 < right_share else 0, batch=2048, cost=lambda _: cost
    )


@given(right_share=st.floats(0, 1), seed=st.integers(0, 1000), temperature=st.sampled_from([0, 1.2]))
def test_a_draft_model_never_changes_the_text(toy, right_share, seed, temperature):
    drafts = (None, drafter(right_share, 0.01))
    generators = (toy(recites(NOVEL), noise=2.5, streams=True, draft=draft) for draft in drafts)
    plain, drafted = (
        finished(each.generate([1, 2], 30, Sampling(temperature=temperature, seed=seed))) for each in generators
    )
    assert plain.tokens == drafted.tokens


def test_the_lookup_goes_on_while_the_draft_model_is_set_aside(toy):
    generator = toy(recites(range(100)), streams=True, draft=(draft := drafter(1, 0.01)))
    assert finished(generator.generate(list(range(50)), 100, ask_draft_model=False)).stats.accepted_tokens > 40
    assert draft.calls == []


def test_a_draft_model_is_asked_only_while_it_pays(toy):
    def passes_and_guesses(draft):
        generator = toy(recites(NOVEL), streams=True, draft=draft, batch=2048, cost=lambda tokens: 1 + tokens / 100)
        finished(generator.generate([1, 2], 300))
        return len(generator.engine.calls), len(draft.calls)

    assert passes_and_guesses(drafter(0.9, 0.01))[0] < 60
    assert passes_and_guesses(drafter(0.9, 2))[1] < 30
    assert passes_and_guesses(drafter(0, 0.1))[1] * 0.1 < 0.05 * 300  # a useless one costs under 5%


@given(text=st.lists(st.integers(0, 3), min_size=1, max_size=60), appended=st.integers(0, 60))
def test_the_lookup_continues_a_longest_earlier_match(text, appended):
    lookup = PromptLookup(text[:appended])
    for token in text[appended:]:
        lookup.append(token)
    guess = (lookup.guess(lookup.matches) or (None,))[0]
    for length in range(min(len(text) - 1, 16), 0, -1):
        followers = {text[end] for end in range(length, len(text)) if text[end - length : end] == text[-length:]}
        if followers:
            assert guess in followers
            break
    else:
        assert guess is None
