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


CLAUSES = (
    "The employer pays the travel costs. Notice must be given before the first of March.",
    "The rent is 950 pounds a month. The deposit is 1,325 pounds.",
    "Name: Ann Roe | Extension: 201 | Salary: 58000\nName: Bo Lin | Extension: 202 | Salary: 47000",
    "Die Haltung von Hunden ist nicht erlaubt. Die Kaution beträgt 1.400,50 Euro.",
    "Smoking is prohibited inside the building.",
)


def is_supported(question, answer, check=None):
    sources = [Hit(f"{number}.txt", None, None, text, 0.0) for number, text in enumerate(CLAUSES)]
    return all(one.supported for one in attribute(answer, question, sources, check))


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("Who pays for travel?", "The employer pays the travel costs.", "The employee pays the travel costs."),
        (
            "When is notice due?",
            "It must be given before the first of March.",
            "It must be given after the first of March.",
        ),
        ("What is the rent?", "The rent is 950 pounds.", "The rent is 1,325 pounds."),
        ("What is the deposit?", "The deposit is 1325 pounds.", "The deposit is 950 pounds a month."),
        ("What is Bo's salary?", "Bo Lin's salary is 47,000.", "Bo Lin's salary is 58,000."),
        ("What is Bo's extension?", "Bo Lin's extension is 202.", "Bo Lin's extension is 47000."),
        ("Sind Hunde erlaubt?", "Die Haltung von Hunden ist nicht erlaubt.", "Die Haltung von Hunden ist erlaubt."),
    ],
)
def test_a_small_change_of_meaning_is_unsupported_whatever_a_model_says(question, right, wrong):
    assert is_supported(question, right)
    assert not is_supported(question, wrong, lambda *_: True)


@pytest.mark.parametrize(
    ("question", "answer", "quoted"),
    [
        ("Can I smoke?", "Smoking is not allowed inside the building.", CLAUSES[4]),
        ("How much is the bond?", "The bond comes to 1,400.50 euros.", "Die Kaution beträgt 1.400,50 Euro."),
    ],
)
def test_a_paraphrase_or_a_translation_is_left_to_the_check_of_its_meaning(question, answer, quoted):
    sources = [Hit("a.txt", None, None, text, 0.0) for text in CLAUSES]
    (cited,) = attribute(answer, question, sources, lambda sentence, is_quoted: not is_quoted)
    assert CLAUSES[cited.source][cited.source_start : cited.source_end] == quoted
    assert not is_supported(question, answer)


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


@pytest.mark.parametrize(
    ("passage", "question", "right", "wrong"),
    [
        (
            "The rent is £900 and the deposit is £1,200.",
            "What is the rent?",
            "The rent is £900.",
            "The rent is £1,200.",
        ),
        (
            "Name: Ann | Role: Cook\nName: Bo | Role: Driver",
            "What is Ann's role?",
            "Ann's role is Cook.",
            "Ann's role is Driver.",
        ),
        ("Notice is thirty days.", "What is the notice?", "Notice is 30 days.", "Notice is sixty days."),
        ("Notice is three months.", "What is the notice?", "Notice is three months.", "Notice is one month."),
        ("Notice is 30 days, after 12 months.", "What is the notice?", "Notice is 30 days.", "Notice is 30 months."),
        ("The fee is €500.", "What is the fee?", "The fee is €500.", "The fee is $500."),
        ("Acme shall pay Birch.", "Who pays?", "Acme shall pay Birch.", "Birch shall pay Acme."),
        ("Pets are allowed but smoking is not.", "Are pets allowed?", "Pets are allowed.", "Pets are not allowed."),
    ],
)
def test_the_passages_own_words_can_be_made_to_say_another_thing(passage, question, right, wrong):
    sources = [Hit("a.txt", None, None, passage, 0.0)]
    assert [attribute(answer, question, sources)[0].supported for answer in (right, wrong)] == [True, False]
