"""Streams on several threads and in an event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

from edge_rag import Model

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
