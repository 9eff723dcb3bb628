"""What follows from the model's judgements: scripted, and with SmolLM3's real ones."""

import pytest

from edge_rag import Chat, Library, Model
from edge_rag.answering import judge
from edge_rag.answering.request import Request

NOTES = {
    "power.txt": "The electricity bill for the quarter was £162.16.",
    "sales.md": "# Sales\n\nSales were 1,200 in 2023 and 1,500 in 2024.",
    "profit.txt": "The first profit was (120), and the second profit was 80.",
    "lease.txt": "The tenant may not keep animals in the flat. The deposit is £1,325.",
    "trips.csv": "Driver,Town,Miles\n" + "".join(f"{['Ann', 'Bo', 'Cy'][n % 3]},Town {n},{n}\n" for n in range(60)),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    for name, text in NOTES.items():
        (folder / name).write_text(text, "utf-8")
    with Library(tmp_path_factory.mktemp("library") / "notes.db") as opened:
        opened.ingest(folder)
        yield opened


def test_a_model_that_judges_against_the_passages_writes_nothing_until_the_user_insists(library, script):
    script.odds, script.reply = lambda message: -9.0, lambda message: NOTES["power.txt"]
    chat = Chat(library, script.model)
    stream = chat.stream("How much was the gas bill?")
    assert stream.declined and stream.result().declined and not script.asked and not chat.history
    insisted = chat.ask("How much was the gas bill?", insist=True)
    assert insisted.text == NOTES["power.txt"] and not insisted.citations[0].supported


def test_earlier_answers_raise_the_bar(library, script):
    script.odds, script.reply = lambda message: -1.0, lambda message: "No."
    histories = (), [("What were the sales in 2023?", "1,200.")]
    assert [Chat(library, script.model, history=one).ask("Is Rex welcome?").declined for one in histories] == [
        False,
        True,
    ]


def test_what_the_reranker_rates_low_is_left_to_the_model(library, script):
    script.reply = lambda message: "The tenant may not keep animals."
    answer = Chat(library, script.model).ask("Is Rex welcome?")
    assert not answer.declined and script.asked


def test_arithmetic_is_done_outside_the_model_and_shown(library, script):
    script.reply = lambda message: "(1500 - 1200) / 1200 * 100"
    answer = Chat(library, script.model).ask("What was the percentage change in sales?")
    assert answer.text == "25%\nComputed as (1500 - 1200) / 1200 * 100"
    assert answer.sources[answer.citations[0].source].name == "sales.md"


def test_a_calculation_with_one_figure_twice_is_no_answer(library, script):
    script.reply = lambda message: "1200 - 1200" if "calculation" in message else "They rose."
    assert Chat(library, script.model).ask("What was the change in sales?").text == "They rose."


def test_a_calculation_that_drops_a_sign_is_in_doubt(library, script):
    script.reply = lambda message: "80 - 120"
    answer = Chat(library, script.model).ask("What was the difference between the two profits?")
    assert "(120) may be negative" in answer.notices[0] and not answer.citations[0].supported


def test_a_model_of_random_weights_is_not_asked_to_judge(random_model):
    with Model(random_model) as model:
        assert not judge.is_able(Request(model.session, "?", 1))


@pytest.fixture(scope="module")
def smollm3():
    with Model("HuggingFaceTB/SmolLM3-3B", quantize="q4", head="dense", max_tokens=64) as model:
        yield model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How much was the gas bill?", None),
        ("What is my landlord's name?", None),
        ("How much is the deposit?", "1,325"),
        ("What was the increase in sales from 2023 to 2024?", "300"),
        ("How many miles did Bo drive in total?", str(sum(range(1, 60, 3)))),
    ],
)
def test_real_weights_answer_compute_and_decline(library, smollm3, question, expected):
    answer = Chat(library, smollm3).ask(question)
    assert answer.declined if expected is None else expected in answer.text and answer.citations[0].supported
