import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Hit
from edge_rag.answering.attribution import attribute

TEXTS = (
    "The lease runs for two years. The rent is 950 pounds a month. Pets are not allowed in the flat.",
    "The boiler is in the loft. It was serviced by Northgate Heating in October 2021. The invoice was paid in cash.",
    "锅炉在阁楼里。钥匙放在蓝色花盆下面。",
)
SOURCES = [Hit(f"{number}.txt", None, None, text, 0.0) for number, text in enumerate(TEXTS)]


def quotations(answer, question):
    return [
        TEXTS[one.source][one.source_start : one.source_end] if one.supported else None
        for one in attribute(answer, question, SOURCES)
    ]


@pytest.mark.parametrize(
    ("question", "answer", "quotation"),
    [
        ("What is the rent?", "According to the text, it is 950 pounds.", "The rent is 950 pounds a month."),
        ("Who serviced it?", "Northgate Heating", "It was serviced by Northgate Heating in October 2021."),
        ("How long is the lease?", "The lease runs for 2 years.", "The lease runs for two years."),
        ("Are pets allowed?", "No, pets are not allowed.", "Pets are not allowed in the flat."),
        ("Are pets allowed?", "No.", "Pets are not allowed in the flat."),
        ("Is the boiler in the loft?", "Yes.", "The boiler is in the loft."),
        ("钥匙在哪里？", "钥匙在蓝色花盆下面。", "钥匙放在蓝色花盆下面。"),
    ],
)
def test_a_sentence_cites_the_span_that_says_it(question, answer, quotation):
    assert quotations(answer, question) == [quotation]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What is the rent?", "The rent is 900 pounds a month."),
        ("Who serviced the boiler?", "The boiler was serviced by Southgate Heating in October 2021."),
        ("Where is the boiler?", "The boiler is in the cellar."),
        ("Are pets allowed?", "Pets are allowed in the flat."),
        ("Are pets allowed?", "Yes."),
        ("Is the rent 900?", "Yes, the rent is 900 pounds a month."),
        ("Did Southgate service it?", "It was serviced by Southgate in October 2021."),
        ("Who serviced it in 2019?", "Northgate Heating serviced it in 2019."),
        ("Was the invoice paid?", "No."),
        ("Was the invoice paid?", "The invoice was not paid."),
        ("What is the capital of Peru?", "Lima is the capital of Peru."),
    ],
)
def test_an_altered_or_invented_fact_is_unsupported(question, answer):
    assert quotations(answer, question) == [None]


def test_each_sentence_has_its_own_citation():
    answer = "Here is the answer:\n1. The rent is 950 pounds.\n2. The invoice was paid in cash.\n\n---\nI play tuba."
    assert quotations(answer, "What do I know?") == [
        "The rent is 950 pounds a month.",
        "The invoice was paid in cash.",
        None,
    ]


PROSE = st.lists(st.sampled_from(["rent", "950", "Pets", "not", "the", ".", "!", "\n", "花盆", "。"]), max_size=30).map(
    " ".join
)


@given(PROSE, PROSE, st.lists(PROSE, max_size=4))
def test_a_citation_points_only_into_the_answer_and_its_sources(answer, question, texts):
    end = 0
    for one in attribute(answer, question, [Hit("a", None, None, text, 0.0) for text in texts]):
        assert end <= one.start < one.end <= len(answer)
        assert one.supported == (one.source is not None)
        assert not one.supported or 0 <= one.source_start < one.source_end <= len(texts[one.source])
        end = one.end


def test_a_late_passage_of_a_whole_file_is_as_good_as_an_early_one():
    texts = ["The rent is 950 pounds a week.", *["Tea is served."] * 6, "The big flat's rent is 950 pounds."]
    sources = [Hit("a", None, None, text, 0.0) for text in texts]
    assert attribute("The rent is 950 pounds.", "What is the flat's monthly rent in pounds?", sources)[0].source == 7
