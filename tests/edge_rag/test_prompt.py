from hypothesis import given, settings
from hypothesis import strategies as st

from edge_rag import Hit
from edge_rag.answering import prompt
from edge_rag.answering.excerpts import whole


def excerpt(text):
    return whole(Hit("a.txt", None, None, text, 0.0))


def encode(messages):
    """A token a character, so that the tests can read a prompt back."""
    return [ord(character) for message in messages for character in f"<{message.role}>{message.content}"]


def count(messages):
    return len(encode(messages))


def texts(alphabet):
    return st.text(alphabet, min_size=1, max_size=200)


@settings(max_examples=300)
@given(
    st.lists(texts("абв ").map(excerpt), min_size=1, max_size=4),
    st.lists(st.tuples(texts("γδ"), texts("εζ")), max_size=5),
    st.integers(40, 1000),
)
def test_a_prompt_fits_and_every_cut_is_reported(passages, history, room):
    limit = len(encode(prompt.messages("Why?", [excerpt("")], ()))) + room
    fitted = prompt.fit("Why?", passages, history, count, limit)
    assert len(encode(fitted.messages)) <= limit
    assert "Why?" in "".join(map(chr, encode(fitted.messages)))
    assert bool(fitted.notices) == (encode(fitted.messages) != encode(prompt.messages("Why?", passages, history)))


def test_old_turns_give_way_first_then_weak_passages_then_the_end_of_the_best():
    passages, history = [excerpt("a" * 100), excerpt("b" * 100)], [("old", "reply"), ("new", "reply")]
    for kept, turns, last_notice in [
        (passages, history[1:], "1 of 2 earlier turns"),
        (passages[:1], [], "1 of 2 passages"),
        ([excerpt("a" * 60)], [], "first 60 of the best passage's 100"),
    ]:
        expected = encode(prompt.messages("Why?", kept, turns))
        fitted = prompt.fit("Why?", passages, history, count, len(expected))
        assert (encode(fitted.messages), len(fitted.passages)) == (expected, len(kept))
        assert last_notice in fitted.notices[-1]


def test_the_key_sentence_gives_way_after_old_turns_and_before_any_passage():
    passages, history = [excerpt("a" * 100), excerpt("b" * 100)], [("old", "reply")]
    for turns, key in [(history, "a" * 50), ([], "a" * 50), ([], "")]:
        expected = encode(prompt.messages("Why?", passages, turns, key=key))
        assert encode(prompt.fit("Why?", passages, history, count, len(expected), key="a" * 50).messages) == expected
