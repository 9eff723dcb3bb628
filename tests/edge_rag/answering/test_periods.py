import datetime

import pytest

from edge_rag.answering import amounts, periods, values
from edge_rag.answering.words import FIGURE

MONTHS = [(year, month) for year in (2023, 2024) for month in range(1, 13)]


@pytest.mark.parametrize(
    ("words", "expected", "is_exact"),
    [
        ("in March", MONTHS[2::12], True),
        ("in 2023", MONTHS[:12], True),
        ("from November to February 2024", MONTHS[10:14], True),
        ("between November 2023 and January 2024", MONTHS[10:13], True),
        ("in December 2023 and January 2024", MONTHS[11:13], True),
        ("in March or May 2024", [(2024, 3), (2024, 5)], True),
        ("before 2024", MONTHS[:12], True),
        ("since April 2024", MONTHS[15:], True),
        ("after 2023", MONTHS[12:], True),
        ("excluding December", MONTHS[:11] + MONTHS[12:23], True),
        ("in Q1 2024", MONTHS[12:15], True),
        ("last year", MONTHS[:12], True),
        ("last month", [(2024, 5)], True),
        ("from 5 January to 28 February 2024", MONTHS[12:14], False),
        ("over the summer", MONTHS, False),
    ],
)
def test_the_months_of_a_period(words, expected, is_exact):
    period = periods.named_in(f"What did we pay {words}?", datetime.date(2024, 6, 9))
    assert ([month for month in MONTHS if period.holds(*month)], period.is_exact) == (expected, is_exact)


@pytest.mark.parametrize("question", ["What was due on 18 April?", "May I keep a cat?", "What is the rent?"])
def test_what_names_no_period(question):
    assert periods.named_in(question) is None


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("£1,038.05", 1038.05),
        ("£30.00 CR", -30),
        ("(£10.00)", -10),
        ("£-5.00", -5),
        ("-£5.00", -5),
        ("£7.00-", -7),
        ("1.200 €", 1200),
        ("1 200,50 €", 1200.5),
        ("5000 JPY", 5000),
    ],
)
def test_an_amount_is_read_with_its_sign_and_its_unit(written, value):
    text = f"Total due: {written}\nThank you."
    assert text[slice(*amounts.in_full(text, *[*FIGURE.finditer(text)][-1].span()))] == written
    assert amounts.value(written) == value


@pytest.mark.parametrize(
    "said", ["£48.00 (including VAT of £8.00)", "By 14 February 2024, with 20% VAT, it is £48.00", "48"]
)
def test_the_figure_that_a_reply_means(said):
    text = "Due 14 February 2024. VAT 20%: £8.00. Total: £48.00"
    assert text[slice(*values.as_figure(said, text))] == "£48.00"
