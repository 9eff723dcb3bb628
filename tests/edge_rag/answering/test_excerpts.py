from dataclasses import replace

import pytest

from edge_rag import Hit
from edge_rag.answering.excerpts import choose, document_text, from_each, key_sentences


def hit(text, score=0.0, **fields):
    return Hit("a.txt", None, None, text, score, relevance=score, **fields)


def chosen(*hits, room=2400):
    return choose(hits, lambda texts: [10.0 * ("key" in text) for text in texts], len, room)


def read(*hits):
    return [document_text([one]) for one in chosen(*hits)]


def test_the_best_passage_is_whole_and_the_others_keep_what_matters():
    best, other = "It rained. The key is lost.", "A key was cut. It was May. The key was brass. Nobody came."
    assert read(hit(best), hit(other), hit("Tea is served.", -5.0)) == [best, "A key was cut. ... The key was brass."]


def test_overlap_and_weak_passages_are_dropped():
    hits = hit("The key is lost."), hit("The key is lost. A key was cut."), hit("This key is faint.", -5.0)
    assert read(*hits) == ["The key is lost.", "A key was cut."]


def test_the_same_words_under_another_title_are_read():
    hits = hit("The key is brass.", title="Shed"), hit("The key is brass.", title="Garage")
    assert read(*hits) == ["Shed\nThe key is brass.", "Garage\nThe key is brass."]


def test_each_file_is_named_and_keeps_a_sentence_that_another_has_too():
    hits = [replace(hit("The key is brass."), name=name, path=name) for name in ("shed/keys.txt", "garage\n/keys.txt")]
    assert read(*hits) == ["File: shed/keys.txt\nThe key is brass.", "File: garage /keys.txt\nThe key is brass."]


def test_a_table_keeps_its_header():
    assert read(hit("The key is lost."), hit("item,price\nkey,3\ntea,2", row=1))[1] == "item,price\nkey,3\ntea,2"


def test_passages_that_cannot_be_judged_are_read_whole_within_the_budget():
    hits = [Hit("a.txt", None, None, f"{letter * 500}. {letter.upper() * 500}.", 0.0) for letter in "abc"]
    assert [one.text for one in choose(hits, lambda texts: None, len, 2400)] == [one.text for one in hits[:2]]


@pytest.mark.parametrize(
    "part",
    [
        "Bring these:\n- a torch\n- the key\n- a map",
        "Spare key\n4417",
        "Room: shed | Held: key\nRoom: loft | Held: ladder",
    ],
)
def test_trimming_parts_no_value_from_its_label_and_no_list_from_its_lead_in(part):
    assert chosen(hit("The key is lost."), hit(f"Tea is served.\n\n{part}"))[1].text == part


def test_a_documents_passages_stand_together_in_its_order_under_its_stated_date():
    lease = {"path": "lease", "name": "lease.txt", "date": "2024-08-20", "is_date_stated": True}
    late, early = (
        replace(hit(text, start=start), **lease) for text, start in (("A key is late.", 4), ("A key is early.", 0))
    )
    other = replace(hit("A key is spare."), name="note.txt", date="2026-01-01")
    assert document_text(chosen(late, other, early)) == (
        "File: note.txt\nA key is spare.\n\nFile: lease.txt, dated 2024-08-20\nA key is early.\n\nA key is late."
    )


def test_each_document_gets_a_passage_before_any_gets_two():
    documents = [[replace(hit(f"{name}{number}"), path=name) for number in range(2)] for name in "abc"]
    assert [one.text for one in from_each(documents, len, 14)] == ["c0", "b0", "a0", "c1"]


FILLER = "It rained all through the spring. Nobody came to the house until the summer was nearly over."


def key(*hits):
    def judge(texts):
        return [10.0 * ("key" in text) - 0.5 * ("cut" in text) for text in texts]

    return key_sentences(choose(hits, judge, len, 2400), judge)


def test_of_a_table_one_row_is_repeated_unless_several_match():
    rows = [f"Room: {room} | Held: {thing}" for room, thing in [("shed", "key"), ("loft", "ladder"), ("hall", "coat")]]
    assert key(hit("\n".join(rows))) == rows[0]
    assert key(hit("\n".join([*rows[:1] * 3, *rows[1:] * 5]))) == ""


def test_the_key_sentence_follows_its_close_rival():
    assert key(hit(f"The key is lost. {FILLER}")) == "The key is lost."
    assert key(hit(f"The key is lost. A key was cut. {FILLER}")) == "A key was cut.\nThe key is lost."


def test_key_sentences_on_different_subjects_say_which():
    hits = hit(f"The key is lost. {FILLER}", title="Shed"), hit("Tea is served. A key was cut.", title="Garage")
    assert key(*hits) == "Garage\nA key was cut.\nShed\nThe key is lost."


@pytest.mark.parametrize("line", ["# The key", "- Take the key.", "2. Turn the key."])
def test_what_is_no_answer_by_itself_is_no_key_sentence(line):
    assert key(hit(f"{line}\n\n{FILLER}")) == ""


def test_short_texts_and_what_cannot_be_judged_have_no_key_sentence():
    assert key(hit("The key is lost. Alas.")) == ""
    assert key_sentences(choose([hit(f"The key is lost. {FILLER}")], lambda texts: None, len, 2400), None) == ""
