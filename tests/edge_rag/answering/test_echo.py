import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Generation, Hit
from edge_rag.answering import echo, prompt
from edge_rag.answering.excerpts import whole

QUESTION = "Which formats (if any) can it load?"
ASKING = prompt.messages(QUESTION, [whole(Hit("", None, None, "Text.", 0.0))], ())[-1].content.removeprefix("Text.\n\n")
SUMMARIZING = prompt.summary_messages(QUESTION, "Text.")[-1].content.removeprefix("Text.\n\n")


def heard(text, size, stop_reason="stop"):
    def run():
        yield from (text[at : at + size] for at in range(0, len(text), size))
        return Generation(text, None, stop_reason, ())

    stream, pieces = echo.without(prompt.own_words(QUESTION), run()), []
    while True:
        try:
            pieces.append(next(stream))
        except StopIteration as end:
            assert "".join(pieces) == end.value.text and all(pieces)
            return end.value


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (f"It loads GGUF.\n\n{ASKING}\n", "It loads GGUF."),
        (f"It loads GGUF. {SUMMARIZING}", "It loads GGUF."),
        (f"Question: {QUESTION}\nIt loads GGUF.", "It loads GGUF."),
        ("Yes. Key sentence: It loads GGUF.", "Yes. It loads GGUF."),
    ],
)
def test_the_prompts_words_never_reach_the_reader(written, shown, size):
    assert heard(written, size).text == shown


def test_an_echo_that_the_limit_cuts_short_goes_too():
    assert heard(f"GGUF.\n{ASKING}\n{ASKING[:20]}", 2, "length").text == "GGUF."


def test_a_reply_of_nothing_else_says_so():
    reply = heard(ASKING, 2)
    assert reply.text == "" and "only repeated its prompt" in reply.notices[0]


@given(
    st.lists(st.sampled_from(["Question: Why?", "Answer in", "Key", "You", QUESTION, " ", "\n", "é"])).map("".join),
    st.integers(1, 9),
    st.sampled_from(["stop", "length"]),
)
def test_any_other_reply_is_unchanged(text, size, stop_reason):
    assert heard(text, size, stop_reason) == Generation(text, None, stop_reason, ())
