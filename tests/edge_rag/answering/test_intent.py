import json
from unicodedata import normalize

import pytest

from edge_rag import InputError
from edge_rag.answering import intent
from edge_rag.answering.summary import named_files

FILES = ["/a/report.pdf", "/a/annual_report.docx", "/a/My Notes.txt", "/a/2023/plan.md", "/a/2024/plan.md", "/a/README"]


def is_talk(message):
    return intent.is_pleasantry(message) or intent.may_be_talk(message)


@pytest.mark.parametrize(
    "message",
    [
        "Hello!",
        "hi there, how are you?",
        "Thanks, that helps",
        "Danke",
        "What can you do?",
        "What did I just ask?",
        "What was my first question?",
        "Summarize our conversation",
        "Can you say that again?",
        "Shorter, please",
        "Translate that into French.",
        "Put your answer in bullet points",
    ],
)
def test_what_may_be_talk(message):
    assert is_talk(message)


@pytest.mark.parametrize(
    "message",
    [
        "Hello, who serviced the boiler?",
        "Who translated it?",
        "You just said three months. Does that apply during probation?",
        "What are the French terms?",
        "What did we discuss in the March meeting?",
        "What was the first question asked at the trial?",
        "Summarize the lease",
        "Help with the boiler",
        "And when?",
    ],
)
def test_a_question_needs_documents(message):
    assert not is_talk(message)


def test_no_real_question_is_taken_for_talk_or_for_a_summary(shared_data):
    lines = (shared_data / "squad/queries.jsonl").read_text("utf-8").splitlines()
    questions = [json.loads(line)["text"] for line in lines]
    assert [one for one in questions if is_talk(one) or named_files(one, FILES.copy, None)] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Summarize report.pdf", [0]),
        ("Could you summarise 'REPORT.PDF' in three sentences?", [0]),
        ("Summarize report.pdf for a child.", [0]),
        ("Give me an overview of the annual report", [1]),
        ("What is My Notes.txt about?", [2]),
        ("tl;dr 2024/plan.md", [4]),
        ("Summarize the readme", [5]),
        ("Summarize report.pdf and annual_report.docx", [0, 1]),
        ("Summarize this document", [2]),
        ("Summarize the risks in report.pdf", []),
        ("Summarize the rules on leave", []),
        ("Who wrote report.pdf?", []),
        ("Give me an overview of how package.json is used", []),
        ("Summarize the scripts in package.json", []),
    ],
)
def test_a_summary_finds_its_file_by_name(message, expected):
    assert named_files(message, FILES.copy, FILES[2]) == [FILES[number] for number in expected]


@pytest.mark.parametrize(("name", "complaint"), [("plan.md", "2 files are called"), ("port.pdf", "no file port.pdf")])
def test_a_name_that_is_shared_or_unknown_is_refused(name, complaint):
    with pytest.raises(InputError, match=complaint):
        named_files(f"Summarize {name}.", FILES.copy, None)


@pytest.mark.parametrize(("held", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_name_is_found_however_its_accents_are_encoded(held, typed):
    files = [normalize(held, "/a/Résumé.pdf"), "/a/other.pdf"]
    assert named_files(normalize(typed, "Summarize résumé.pdf"), files.copy, None) == files[:1]
    assert named_files(normalize(typed, "Summarize the risks in résumé.pdf"), files.copy, None) == []


@pytest.mark.parametrize("start", ["./", "../b/", "b/", "~/b/", "{home}/b/"])
def test_a_path_that_is_spelt_out_is_not_taken_for_another_folders_file(tmp_path, monkeypatch, start):
    home = tmp_path.resolve()
    (home / "b").mkdir()
    monkeypatch.chdir(home / "b")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    files = [str(home / folder / "lease.txt") for folder in "ab"]
    message = f"Summarize {start.format(home=home)}lease.txt briefly."
    assert named_files(message, files.copy, None) == files[1:]
    with pytest.raises(InputError, match="no file"):
        named_files(message, files[:1].copy, None)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What was the change in sales?", True),
        ("How much more did we earn in 2024 than in 2023?", True),
        ("What is the average of the three fees?", True),
        ("What was the weighted-average rate?", False),
        ("Why did sales increase?", False),
        ("How can I increase sales?", False),
        ("Did sales increase?", False),
        ("What were the sales in 2024?", False),
    ],
)
def test_what_needs_arithmetic(question, expected):
    assert intent.needs_arithmetic(question, "Sales were 5 and 7. The weighted average rate was 2%.") == expected
