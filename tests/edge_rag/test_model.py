import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from edge_rag import ContextError, EdgeRagError, InputError, Model, ModelError


@pytest.fixture(scope="module")
def model(random_model):
    with Model(random_model, max_tokens=8, context=512) as loaded:
        yield loaded


def test_a_real_model_replies_and_stops_by_itself(real_model):
    reply = real_model.generate("What is the capital of France?")
    assert "Paris" in reply.text
    assert (reply.stop_reason, reply.notices) == ("stop", ())
    assert reply.stats.prompt_tokens > 7 and reply.stats.decode_tokens_per_s > 0


def test_raw_continues_the_text_without_a_template(real_model):
    reply = real_model.generate("one, two, three,", raw=True, max_tokens=2)
    assert (reply.text, reply.stats.prompt_tokens) == (" four,", 6)


def test_the_pieces_make_up_the_text(model):
    stream = model.stream("Hello")
    assert "".join(stream) == stream.result().text == model.generate("Hello").text != ""


def test_a_call_overrides_the_models_options_and_a_cut_is_reported(model):
    assert model.generate("Hello").stats.generated_tokens == 8
    reply = model.generate("Hello", max_tokens=3)
    assert (reply.stats.generated_tokens, reply.stop_reason) == (3, "length")
    assert "stopped at 3 tokens" in reply.notices[0]


def test_a_full_context_is_reported(random_model):
    with Model(random_model, context=16) as small:
        reply = small.generate("Hello", raw=True)
        assert reply.stop_reason == "context" and "--context" in reply.notices[0]
        with pytest.raises(ContextError, match="context of 16"):
            small.stream("word " * 100)


def test_a_seed_decides_the_sample(model):
    first, again, other = (model.generate("Hello", temperature=2.0, seed=seed).text for seed in (1, 1, 2))
    assert first == again != other


def test_cancelling_ends_a_stream_during_the_prompt(model):
    stream = model.stream("Once upon a time " * 5, progress=lambda event: stream.cancel())
    assert (stream.result().text, stream.result().stop_reason) == ("", "cancelled")


def test_an_abandoned_stream_blocks_nothing_and_cannot_go_on(model):
    abandoned = model.stream("Hello")
    next(abandoned)
    assert model.generate("Goodbye").stats.generated_tokens == 8
    with pytest.raises(EdgeRagError, match="used again"):
        abandoned.result()


def test_threads_take_turns(model):
    prompts = [f"Prompt {number}" for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = [reply.text for reply in pool.map(model.generate, prompts)]
    assert together == [model.generate(prompt).text for prompt in prompts]


def test_undecodable_bytes_in_a_prompt_are_replaced(model):
    assert model.generate("caf\udce9").text == model.generate("caf\ufffd").text


def test_a_closed_model_says_so(random_model):
    with Model(random_model) as closed:
        pass
    with pytest.raises(EdgeRagError, match="closed"):
        closed.generate("Hello")


def test_a_budget_shrinks_the_context_or_refuses_the_model(real_model):
    load = partial(Model, real_model.name, quantize="q8")
    with pytest.raises(ModelError, match=r"needs at least \d+ MB .* but --memory allows 100 MB") as refusal:
        load(memory="100MB")
    least = int(re.search(r"--memory (\d+)MB", str(refusal.value))[1])
    for too_little in {"memory": f"{least - 1}MB"}, {"memory": f"{least}MB", "context": 4096}:
        with pytest.raises(ModelError, match="needs at least"):
            load(**too_little)
    events = []
    with load(memory=f"{least}MB", progress=events.append) as squeezed:
        assert (squeezed.context, squeezed.memory) == (256, least * 10**6)
        assert squeezed.generate("Hello", max_tokens=4).text == real_model.generate("Hello", max_tokens=4).text
    assert "read from the disk" in events[[event.stage for event in events].index("notice")].message


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "q3"},
        {"kv_type": "f32"},
        {"threads": 0},
        {"context": 0},
        {"context": 10**9},
        {"memory": "plenty"},
        {"max_tokens": 0},
        {"temperature": float("nan")},
        {"top_p": 2},
    ],
)
def test_impossible_options_are_refused(random_model, options):
    with pytest.raises(InputError):
        Model(random_model, **options)


def test_a_count_may_be_a_whole_float(random_model):
    with Model(random_model, context=1e2, threads=1.0) as model:
        assert model.generate("Hello", max_tokens=5.0).text == model.generate("Hello", max_tokens=5).text
        assert model.context == 100


def test_a_misspelt_option_is_a_type_error(model):
    with pytest.raises(TypeError, match="temprature"):
        model.generate("Hello", temprature=1)
