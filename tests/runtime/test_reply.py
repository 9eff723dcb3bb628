"""Reasoning, stop strings and loops, however the text is cut."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.reply import LoopWatch, Reply
from edge_rag.runtime.text import load_tokenizer
from tests.support.small_gguf import TRAINING_TEXT

CUTS = st.lists(st.integers(0, 100))
SENTENCE = "The tenant must pay the rent on time. "


def streamed(reply, text, cuts):
    said = ""
    for start, end in pairwise(sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})):
        said += "" if reply.is_stopped else reply.push(text[start:end])
    return said + reply.finish()


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "answer"),
    [
        ("<think>\nHmm.\n</think>\n\nIt is blue.", False, "Hmm.", "It is blue."),
        ("\n<think></think>It is blue.", False, "", "It is blue."),
        ("Hmm.</think> It is blue.", True, "Hmm.", "It is blue."),
        ("<think>Hmm, and never", False, "Hmm, and never", ""),
        ("The tag <think> is closed by </think>.", False, "", "The tag <think> is closed by </think>."),
        ("<thin", False, "", "<thin"),
        ("<think>Raw.</think> Blue.", None, "", "<think>Raw.</think> Blue."),
        ("<think>STOP it.</think>Blue. STOP Red.", False, "STOP it.", "Blue. "),
    ],
)
@given(cuts=CUTS)
def test_reasoning_never_reaches_the_stream(text, thinking, reasoning, answer, cuts):
    reply = Reply(["STOP"], thinking)
    assert (streamed(reply, text, cuts), reply.text, reply.reasoning) == (answer, answer, reasoning)


@given(st.text("ab\n", max_size=30), st.text("ab\n", min_size=1, max_size=4), CUTS)
def test_text_ends_before_a_stop_string(text, stop, cuts):
    reply = Reply([stop, "", "never"])
    assert (streamed(reply, text, cuts), reply.is_stopped) == (text.partition(stop)[0], stop in text)


@pytest.fixture(scope="module")
def first_loop(real_model_folder):
    """How many tokens of a text are let through, or None for all."""
    tokenizer = load_tokenizer(open_checkpoint(real_model_folder))

    def count(text, passage="", asked="What must the tenant do?"):
        watch = LoopWatch(tokenizer, tokenizer.encode(f"{passage}\n{asked}"), asked)
        return next((at for at, token in enumerate(tokenizer.encode(text), 1) if watch.sees_loop(token)), None)

    return count


@pytest.mark.parametrize(
    ("text", "most"),
    [
        (SENTENCE * 60, 130),
        (f"Well. {'very ' * 400}", 132),
        ("Der Mieter zahlt.\n\n" * 90, 130),
        ("租客必须按时支付租金。" * 40, 140),
        (TRAINING_TEXT[:420] * 9, 400),
        ("0, " * 900, 1025),
        ("| None | None |\n" * 400, 1025),
    ],
    ids=range(7),
)
def test_a_loop_is_seen_soon(first_loop, text, most):
    assert first_loop(text, passage=SENTENCE) <= most


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("".join(f"| Flat {n} | 900 euros | paid on time |\n" for n in range(200)), {}),
        ("".join(f"{n}. {SENTENCE}\n" for n in range(200)), {}),
        ("| Name | Date | Signed |\n" + "| none | none | no |\n" * 60, {}),
        ("none\tnone\tno\n" * 60, {}),
        ("[" + "0, " * 200, {}),
        ("".join(f"Verse {n} is new.\n{'Row, row, row your boat.' * 3}\n" for n in range(30)), {}),
        ("Monday: closed all day\n" * 40, {"passage": "Monday: closed all day\n" * 40}),
        ("I will not talk in class.\n" * 50, {"asked": "Write 'I will not talk in class' 50 times."}),
    ],
    ids=range(8),
)
def test_tables_lists_quotations_and_what_was_asked_for_are_no_loops(first_loop, text, prompt):
    assert first_loop(text, **prompt) is None
