import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edge_rag.answering.words import figures, names, sentences, stems


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. J. Smith paid 3.50 in the U.S. dollar.", " He left!", ' "Why?"', " Nobody knows."],
        ["# Leave", "\nDays lapse in March.", "\n\n- one item", "\n- another", "\n1. First step", "\n2. Second step"],
        ["This line of a letter was wrapped by its typist at seventy columns in\nMarch, and goes on."],
        ["|name|price|", "\n|tea|3|"],
        ["他来了。", "她走了！"],
        ["他说：（“好！”）", "然后走了。"],
        ["Er endet am 3. Oktober, z. B. mittags.", " Sie sagte: „Ja.“", " Es waren 3.", " Dann keine."],
        ["Так писал А. С. Пушкин.", " Он сказал: «Да.»", " Потом ушёл."],
        ["É. Zola dit : « Oui. »", " Puis il part."],
        ["یہ گھر ہے۔", " وہ گیا۔"],
        ["ቤት ነው።", " ሄደ።"],
        ["It was so.[12]", " Then not."],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(expected):
    text = "".join(expected)
    assert [text[start:end] for start, end in sentences(text)] == [piece.strip() for piece in expected]


@given(st.text('aB1 .!\n\r\t#|-。"\x85'))
@example("word " * 500)
@example("x" * 2000)
def test_every_visible_character_is_in_one_sentence_of_bounded_length(text):
    pieces = [text[start:end] for start, end in sentences(text)]
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(piece == piece.strip() and 0 < len(piece) <= 600 for piece in pieces)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,400 or 1400", {1400}),
        ("£1,325.50 or 1.325,50 €", {1325.5}),
        ("0,125 and two", {0.125, 2}),
        ("3.142", {3.142}),
    ],
)
def test_a_figure_has_one_value_however_it_is_written(text, values):
    assert figures(text) == values


@pytest.mark.parametrize(
    ("one", "other"),
    [("three months", "3 month"), ("the cities", "City"), ("servicing", "serviced")],
)
def test_forms_of_a_word_share_a_stem(one, other):
    assert stems(one) == stems(other) != set()


def test_names_are_runs_of_capitals_that_do_not_merely_open_a_sentence():
    text = "Work began when John F. Kennedy's aide met the Bank of England. The Rhine flows. Ada Lovelace did not."
    assert names(text) == ["John F. Kennedy", "Bank of England", "Rhine", "Ada Lovelace"]


def test_a_row_is_one_sentence_however_it_is_punctuated():
    rows = [f"name: Dr. Lee no. {n} | note: Paid. Late twice, and warned in writing by the office" for n in (1, 2)]
    text = "\n".join(["The tenants who are listed below have been late with the rent this year", *rows, "so far."])
    assert [text[start:end] for start, end in sentences(text)] == text.split("\n")
