"""Streams on several threads and in an event loop, and reasoning kept apart from them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Barrier, Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Generation, Model, Stream
from edge_rag.reasoning import set_apart
from edge_rag.runner import Runner

PROMPTS = [f"Prompt {number}" for number in range(4)]


@pytest.fixture(scope="module")
def model(random_model):
    with Model(random_model, max_tokens=12, threads=1) as opened:
        yield opened


def test_streams_that_are_open_at_once_on_several_threads_all_finish(model):
    all_begun = Barrier(len(PROMPTS))

    def read(prompt):
        stream = model.stream(prompt)
        first = next(stream)
        all_begun.wait(60)
        return first + "".join(stream)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(read, PROMPTS)) == [model.generate(prompt).text for prompt in PROMPTS]


def test_a_stream_that_waits_for_its_turn_can_be_cancelled(model):
    begun, release = Event(), Event()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(model.generate, "A new prompt", progress=lambda event: (begun.set(), release.wait(60)))
        begun.wait(60)
        waiting = model.stream("Goodbye")
        waiting.cancel()
        assert waiting.result().stop_reason == "cancelled" and not busy.done()
        release.set()
        assert busy.result().stats.generated_tokens == 12


async def test_concurrent_tasks_get_what_each_would_get_alone(model):
    replies = await asyncio.gather(*(model.stream(prompt).aresult() for prompt in PROMPTS))
    assert [reply.text for reply in replies] == [model.generate(prompt).text for prompt in PROMPTS]


async def test_the_loop_runs_during_the_work_and_cancelling_the_task_stops_it(model):
    loop, begun, release = asyncio.get_running_loop(), asyncio.Event(), Event()
    stream = model.stream("Unread", progress=lambda event: (loop.call_soon_threadsafe(begun.set), release.wait(60)))
    task = asyncio.create_task(stream.aresult())
    await begun.wait()
    task.cancel()
    await asyncio.sleep(0.01)
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (stream.result().stop_reason, stream.result().text) == ("cancelled", "")


def scripted(text, cuts):
    places = sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})
    yield from (text[start:end] for start, end in pairwise(places))
    return Generation(text, None, "stop", ())


@pytest.mark.parametrize(
    ("reply", "begun", "reasoning", "answer"),
    [
        ("<think>\nHmm.\n</think>\n\nIt is blue.", False, "Hmm.", "It is blue."),
        ("\n<think></think>It is blue.", False, "", "It is blue."),
        ("Hmm.</think> It is blue.", True, "Hmm.", "It is blue."),
        ("<think>Hmm, and never", False, "Hmm, and never", ""),
        ("The tag <think> is closed by </think>.", False, "", "The tag <think> is closed by </think>."),
        ("<thin", False, "", "<thin"),
    ],
)
@given(cuts=st.lists(st.integers(0, 100)))
def test_reasoning_never_reaches_the_stream_however_it_is_cut(reply, begun, reasoning, answer, cuts):
    stream = Stream(set_apart(scripted(reply, cuts), begun), Event())
    assert "".join(stream) == stream.result().text == answer
    assert stream.result().reasoning == reasoning


def test_thinking_is_off_in_the_prompt_unless_asked_for_and_raw_text_is_left_alone(random_model, monkeypatch):
    prompts = []

    def think_aloud(runner, tokens, *_):
        prompts.append(runner._loaded.tokenizer.decode(tokens))
        return scripted("<think>Hmm.</think>Blue.", [3])

    monkeypatch.setattr(Runner, "_run", think_aloud)
    with Model(random_model) as plain, Model(random_model, think=True) as thinking:
        assert plain.generate("Why?").text == thinking.generate("Why?").text == "Blue."
        assert plain.generate("Why?", raw=True).text == "<think>Hmm.</think>Blue."
    assert prompts[0] == prompts[1] + "<think>\n\n</think>\n\n"
