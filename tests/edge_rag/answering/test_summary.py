import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag import ContextError, Generation, Stats
from edge_rag.answering.summary import Summarizer


def summarize(text, context=1000, max_tokens=512, stop_reason="stop"):
    """With a token a character, and a model that gives the range of the numbers which it read."""
    prompts = []

    def run(messages, limit):
        tokens = messages[-1].content
        assert len(tokens) + min(limit, 16) <= context
        prompts.append(prompt := tokens.partition("\n\nRequest:")[0])
        numbers = re.findall(r"\d+", prompt) or ["0"]
        yield (reply := f"From {numbers[0]} to {numbers[-1]}.")
        return Generation(reply, Stats(len(tokens), 0, 1, 0, 0, 0, 0, "", "", ""), stop_reason, ())

    def count(messages):
        return len(messages[-1].content)

    reply, pieces = Summarizer("Summarize it", count, run, context, lambda *_: None).summarize([text], max_tokens), []
    while True:
        try:
            pieces.append(next(reply))
        except StopIteration as end:
            assert end.value.text == "".join(pieces)
            return end.value, prompts


def numbered(count):
    return " ".join(f"Fact number {number} holds." for number in range(count))


@settings(max_examples=15)
@given(st.integers(1, 1500), st.integers(500, 3000), st.integers(1, 600))
def test_all_of_a_text_is_read_and_the_summary_spans_it(count, context, max_tokens):
    reply, prompts = summarize(numbered(count), context, max_tokens)
    assert "".join(prompt for prompt in prompts if "Fact" in prompt) == numbered(count)
    assert reply.text.startswith("From 0 ") and reply.text.endswith(f" to {count - 1}.")
    assert reply.stats.generated_tokens == len(prompts)


def test_a_few_parts_get_a_paragraph_each():
    reply, prompts = summarize(numbered(60))
    assert len(reply.text.split("\n\n")) == len(prompts) == 3 and "3 parts" in reply.notices[0]


def test_a_text_with_no_breaks_is_still_cut():
    assert "".join(prompt for prompt in summarize("x" * 120_000, 4000)[1] if "xx" in prompt) == "x" * 120_000


@pytest.mark.parametrize("count", [60, 600])
def test_cancelling_reads_no_further_part(count):
    reply, prompts = summarize(numbered(count), stop_reason="cancelled")
    assert (reply.stop_reason, len(prompts)) == ("cancelled", 1)


def test_a_last_round_that_the_limit_cuts_short_says_so():
    assert summarize(numbered(60), max_tokens=20, stop_reason="length")[0].stop_reason == "length"


def test_a_context_with_no_room_for_text_is_refused():
    with pytest.raises(ContextError, match="--context"):
        summarize("Text.", context=120)
