"""Which of several like documents a question means, and what is computed across them."""

import re
from pathlib import Path
from threading import Event

import pytest

from edge_rag import Chat, Library
from edge_rag.answering import judge

WATER = {"01": "41.20", "02": "1,038.05", "03": "52.75", "04": "47.00"}
PAY = {"Apr": "2,100", "Oct": "2,300", "Feb": "2,000"}
RULES = "Effective 1 {}.\n\nMileage is repaid at {} pence a mile. Claims must be made within a month."
CONTRACT = "Date: 1 May {}\n\n{} shall provide the service with care. Either party may end it on {} days notice."


def bill(total):
    return f"Clearwell Water\n\nWater bill\n\nStanding charge: £9.00\nTotal due: £{total}\n\nPay within a month."


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    texts = {f"water_2024-{month}.txt": bill(total) for month, total in WATER.items()}
    texts |= {"rules_old.txt": RULES.format("June 2021", 40), "rules_v2.txt": RULES.format("June 2024", 45)}
    texts |= {"acme.txt": CONTRACT.format(2020, "Acme", 30), "birch.txt": CONTRACT.format(2023, "Birch", 60)}
    texts |= {f"{month} 2023.txt": f"Payslip from Harbour Ferries\n\nNet pay: £{pay}" for month, pay in PAY.items()}
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    with Library(tmp_path_factory.mktemp("library") / "papers.db") as opened:
        opened.ingest(folder)
        yield opened


@pytest.fixture
def chat(library, script):
    script.reply = lambda message: (re.findall(r"£[\d,.]+|Mileage.*?mile\.", message) or ["None."])[-1]
    return Chat(library, script.model)


def files(answer):
    return [Path(hit.path).name for hit in answer.sources]


@pytest.mark.parametrize(
    ("question", "result"),
    [
        ("How much did we pay for water in total?", "£1,179.00, the sum of these 4:"),
        ("How much was the water from February to April?", "£1,137.80, the sum of these 3:"),
        ("What was the average water bill?", "£294.75, the average of these 4:"),
        ("Which water bill was the highest?", "It was highest in February 2024, at £1,038.05:"),
        ("Was the water bill lower in March or in April?", "It was lower in April 2024, at £47.00:"),
        ("How many water bills are there?", "4, counting these documents:"),
    ],
)
def test_a_figure_is_taken_from_each_document_that_is_meant(chat, question, result):
    answer = chat.ask(question)
    assert answer.text.split("\n")[0] == result
    assert all(one.supported for one in answer.citations) and not answer.notices


@pytest.mark.parametrize(
    ("question", "file"),
    [
        ("What is the total of the March water bill?", "water_2024-03.txt"),
        ("How much was the latest water bill?", "water_2024-04.txt"),
        ("What is my net pay?", "Oct 2023.txt"),
        ("What is the mileage rate?", "rules_v2.txt"),
        ("What is the mileage rate in total?", "rules_v2.txt"),
        ("What is the mileage rate in the old rules?", "rules_old.txt"),
        ("What was the mileage rate in 2021?", "rules_old.txt"),
        ("How much notice does Acme need?", "acme.txt"),
    ],
)
def test_one_of_them_is_read_without_its_look_alikes(chat, question, file):
    first, *others = files(chat.ask(question))
    assert first == file and not any(other[:4] == file[:4] for other in others)


def test_contracts_with_other_parties_do_not_supersede_each_other(chat):
    assert {"acme.txt", "birch.txt"} <= set(files(chat.ask("How many days of notice are needed?")))


def test_the_older_version_is_mentioned_where_it_disagrees(chat):
    answer = chat.ask("What is the mileage rate?")
    assert "45 pence" in answer.text
    assert answer.notices == ('The older rules_old.txt, of 2021-06-01, says: "Mileage is repaid at 40 pence a mile."',)


def test_a_follow_up_changes_the_month(chat):
    chat.ask("How much was the water bill for March?")
    assert files(chat.ask("And in January?"))[0] == "water_2024-01.txt"


def test_a_comparison_reads_each_document(chat):
    assert {"rules_old.txt", "rules_v2.txt"} <= set(files(chat.ask("What changed in the rate for mileage?")))


def test_the_changes_between_versions_are_listed_without_the_model(chat, script):
    assert chat.ask("What changed between the old and the new rules?").text.split("\n")[1:] == [
        "- Effective 1 June 2024. (Was: Effective 1 June 2021.)",
        "- Mileage is repaid at 45 pence a mile. (Was: Mileage is repaid at 40 pence a mile.)",
    ]
    assert not script.asked


def test_a_fragment_asks_the_last_question_of_another_party(chat, script):
    chat.ask("How much notice does Acme need?")
    assert files(chat.ask("What about Birch?"))[0] == "birch.txt"
    assert "How much notice does Birch need?" in script.asked[-1]


def test_the_model_reads_only_until_the_figures_place_is_known(chat, script):
    chat.ask("How much did we pay for water in total?")
    assert len(script.asked) == 2


def test_a_figure_that_its_document_lacks_is_left_out_and_said_so(chat, script):
    script.reply = lambda message, usual=script.reply: "£99.99" if "2024-02" in message else usual(message)
    answer = chat.ask("How much did we pay for water in total?")
    assert answer.text.startswith("£140.95") and "water_2024-02.txt" in answer.notices[0]
    assert not answer.citations[0].supported


def test_values_are_kept_until_their_document_changes(chat, script, library):
    question, path = "How much did we pay for water in total?", Path(library.files(["*-01.txt"])[0])
    chat.ask(question)
    path.write_text(bill("42.20"), "utf-8")
    try:
        script.asked.clear()
        assert Chat(library, script.model).ask(question).text.startswith("£1,180.00") and len(script.asked) == 1
    finally:
        path.write_text(bill(WATER["01"]), "utf-8")
        library.refresh(str(path))


def test_the_work_shows_progress_and_can_be_cancelled(chat, script):
    cancel = Event()
    answer = chat.ask("What did water cost in total?", cancel=cancel, progress=lambda at: at.done == 1 and cancel.set())
    assert (answer.stop_reason, answer.text, len(script.asked)) == ("cancelled", "", 1)


def test_a_model_that_cannot_compute_says_so(chat, monkeypatch):
    monkeypatch.setattr(judge, "is_able", lambda request: False)
    assert "nothing was computed" in chat.ask("How much did we pay for water in total?").notices[0]


def ask_of(tmp_path, script, texts, question):
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8")
    script.reply = lambda message: (re.findall(r"£[\d,.]+", message) or ["None."])[-1]
    with Library(tmp_path / "library.db") as library:
        library.ingest(*(tmp_path / name for name in texts))
        return Chat(library, script.model).ask(question)


TWO = {"water_2024-01.txt": bill("40.00"), "water_2024-03.txt": bill("50.00")}


@pytest.mark.parametrize(
    ("more", "result", "is_sure"),
    [
        ({"water_2024-02.txt": bill("40.00")}, "£130.00", True),
        ({"copy of water_2024-01.txt": bill("40.00")}, "£90.00", True),
        ({"water_2024-02.txt": bill("30.00 CR")}, "£60.00", True),
        ({"water_2024-02_final.txt": bill("5.00")}, "£95.00", True),
        ({"water_2024-03_corrected.txt": bill("5.00")}, "£95.00", False),
        ({"water_2024-02.txt": "Our new look! Your water came to £500."}, "£90.00", False),
        ({"scan.txt": bill("5.00")}, "£90.00", False),
    ],
)
def test_a_sum_counts_each_bill_once_or_says_what_it_doubts(tmp_path, script, more, result, is_sure):
    answer = ask_of(tmp_path, script, TWO | more, "How much did we pay for water in 2024?")
    assert (answer.text.split(",")[0], answer.citations[0].supported, not answer.notices) == (result, is_sure, is_sure)


@pytest.mark.parametrize(
    "question",
    ["How much did we pay for gas in total?", "How many bills were over £45?", "Which bill was the second highest?"],
)
def test_a_condition_that_cannot_be_met_is_not_ignored(tmp_path, script, question):
    script.odds = lambda message: -9.0
    assert ask_of(tmp_path, script, TWO, question).declined


def test_undated_versions_are_ordered_by_their_names_and_both_are_sources(tmp_path, script):
    texts = {f"rules_v{n}.txt": f"Mileage is repaid at {n}0 pence a mile." for n in (2, 1)}
    answer = ask_of(tmp_path, script, texts, "What changed in the rules?")
    assert "20 pence a mile. (Was:" in answer.text and set(files(answer)) == set(texts)
