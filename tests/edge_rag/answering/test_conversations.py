"""What a chat finds, with the real search models. The language model's words play no part."""

from pathlib import Path
from threading import Event

import pytest

from edge_rag import Chat, Hit, InputError, Library, Model
from edge_rag.answering.finder import Finder, Found
from edge_rag.cli import main

NOTES = {
    "boiler.txt": "The boiler was last serviced by Northgate Heating in October 2021.",
    "firm.txt": "Northgate Heating was set up by Priya Raman in Leeds.",
    "bakery.txt": "The firm behind the bakery was founded by Tom Baker, who services its ovens himself.",
    "tesla.txt": "Nikola Tesla invented the induction motor.",
    "tesla-death.txt": "Tesla died in New York in 1943.",
    "luther.txt": "Martin Luther was a monk. He died in 1546.",
    "lease.md": "# Lease\n\nThe tenant shall pay 950 pounds on the first of each month. Animals may not be kept.",
    "glossary.txt": "French terms for the kitchen: roux, julienne, sauté.",
    "garden.txt": "The tomatoes are watered every Tuesday morning.",
}
TESLA = [("What did Nikola Tesla invent?", "The induction motor.")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    for name, text in NOTES.items():
        (folder / name).write_text(text)
    with Library(tmp_path_factory.mktemp("library") / "notes.db") as opened:
        opened.ingest(folder)
        yield opened


@pytest.fixture(scope="module")
def model(random_model):
    with Model(random_model, max_tokens=2) as opened:
        yield opened


def files(hits):
    return [Path(hit.path).name for hit in hits]


@pytest.mark.parametrize("history", [(), TESLA])
@pytest.mark.parametrize(
    "question",
    [
        "What is the capital of Peru?",
        "What is photosynthesis?",
        "And who wrote Hamlet?",
        "How long does it take to boil an egg?",
        "How do whales sleep while they swim?",
    ],
)
def test_a_question_on_an_absent_subject_is_declined_until_the_user_insists(library, model, question, history):
    chat = Chat(library, model, history=history)
    stream = chat.stream(question)
    assert stream.declined and len(stream.sources) == 3
    answer = stream.result()
    assert (answer.declined, answer.citations, answer.stats.prompt_tokens) == (True, (), 0)
    assert "no answer" in answer.text and chat.history == tuple(history)
    insisted = chat.ask(question, insist=True)
    assert not insisted.declined and insisted.stats.generated_tokens == 2


@pytest.mark.parametrize(
    ("question", "file"),
    [("How much is the rent?", "lease.md"), ("How often do the plants need water?", "garden.txt")],
)
def test_a_question_in_other_words_is_answered(library, model, question, file):
    answer = Chat(library, model).ask(question)
    assert not answer.declined and files(answer.sources)[0] == file


@pytest.mark.parametrize(
    "question",
    [
        "Wann werden die Pflanzen gegossen?",
        "¿Cuánto cuesta el alquiler?",
        "房租是多少？",
        "Was ist Miete?",
        "Was kostet die Miete?",
        "What are my files about?",
    ],
)
def test_what_the_reranker_cannot_judge_is_not_declined(library, model, question):
    answer = Chat(library, model).ask(question)
    assert not answer.declined and answer.sources


@pytest.mark.parametrize("message", ["Good morning!", "What did I just ask?", "In French, please."])
def test_talk_is_answered_from_the_conversation(library, model, message):
    answer = Chat(library, model, history=TESLA).ask(message)
    assert (answer.declined, answer.sources, answer.citations, answer.stats.generated_tokens) == (False, (), (), 2)


@pytest.mark.parametrize(
    ("history", "question", "file"),
    [
        (TESLA, "When did he die?", "tesla-death.txt"),
        ([("Who was Martin Luther?", "A monk.")], "When did he die?", "luther.txt"),
        ([*TESLA, ("Thanks!", "You are welcome."), ("Was it useful?", "Yes.")], "Where did he die?", "tesla-death.txt"),
        ([("Who serviced the boiler?", "Northgate Heating.")], "Who set them up?", "firm.txt"),
        (TESLA, "Could you please explain in more detail?", "tesla.txt"),
        (TESLA, "Und Martin Luther?", "luther.txt"),
        (TESLA, "When are the tomatoes watered?", "garden.txt"),
        (TESLA, "And what about Martin Luther?", "luther.txt"),
        (TESLA, "Is it true that the boiler was serviced in October?", "boiler.txt"),
    ],
)
def test_a_follow_up_keeps_its_subject_and_a_new_subject_is_followed(library, model, history, question, file):
    stream = Chat(library, model, history=history).stream(question)
    assert not stream.declined and files(stream.sources)[0] == file


def test_a_request_in_the_words_of_talk_is_searched_if_a_passage_is_about_it(library, model):
    answer = Chat(library, model, history=TESLA).ask("List the French terms")
    assert files(answer.sources)[0] == "glossary.txt"


def test_keywords_that_a_passage_holds_are_never_unrelated(library):
    hit = Hit("wifi.txt", None, None, "Wifi: Otter. Password: plum", 0.0, relevance=-11.0)
    assert not Finder(library).is_unrelated(Found([hit], "wifi password"))
    assert Finder(library).is_unrelated(Found([hit], "What is the capital of Peru?"))


def test_a_deep_search_follows_a_name_and_stops_when_a_step_adds_nothing(library, model):
    question, events = "Who started the company that last serviced the boiler?", []
    assert "firm.txt" not in files(Chat(library, model).stream(question).sources)
    answer = Chat(library, model).ask(question, deep=True, progress=events.append)
    assert files(answer.sources)[:2] == ["boiler.txt", "firm.txt"] and answer.trail[-1].found == ()
    assert [hit for step in answer.trail for hit in step.found] == list(answer.sources)
    assert "Northgate Heating" in answer.trail[1].query
    assert sum(event.stage == "search" for event in events) == len(answer.trail)


def test_a_deep_search_can_be_cancelled(library, model):
    chat, cancel = Chat(library, model), Event()
    answer = chat.ask("Who serviced the boiler?", deep=True, cancel=cancel, progress=lambda event: cancel.set())
    assert (answer.stop_reason, len(answer.trail), answer.text, chat.history) == ("cancelled", 1, "", ())


def test_paths_limit_questions_and_summaries(library, model):
    chat = Chat(library, model, paths="*.md")
    assert files(chat.ask("Who serviced the boiler?", insist=True).sources) == ["lease.md"]
    assert files(chat.ask("Summarize the document").sources) == ["lease.md"]
    chat.paths = ["nowhere"]
    with pytest.raises(InputError, match="nowhere"):
        chat.ask("Who serviced the boiler?")


def test_a_summary_reads_the_named_file_and_stores_no_kv_of_it(library, model, monkeypatch):
    saved = []
    monkeypatch.setattr(model.session.loaded.prefixes, "save", lambda label, length: saved.append(length))
    answer = Chat(library, model).ask("Summarize garden.txt")
    stored = model.session.loaded.tokenizer.decode(model.session.loaded.engine.tokens[: max(saved)])
    assert stored.endswith("accurately.\nuser\n")
    assert [source.text for source in answer.sources] == [NOTES["garden.txt"]] and not answer.declined


def test_prefilling_leaves_only_the_new_turn_to_read(library, model):
    history = [(f"What is fact {number}?", "It is not known.") for number in range(5)]
    chat, events = Chat(library, model, history=history), []
    Chat(library, model).ask("Who serviced the boiler?")
    model.generate("Something else")
    chat.prefill(progress=events.append)
    answer = chat.ask("Who serviced the boiler?")
    assert answer.stats.restored_tokens >= events[-1].total > 100
    assert answer.text == Chat(library, model, history=history).ask("Who serviced the boiler?").text


def test_prefilling_leaves_a_running_stream_alone(library, model):
    stream = model.stream("Hello", max_tokens=8)
    next(stream)
    Chat(library, model, history=TESLA).prefill()
    assert stream.result().stats.generated_tokens == 8


def test_ask_prints_the_trail_what_is_unsupported_and_the_nearest_passages(library, random_model, capsys):
    shared = ["--library", str(library.path), "--model", str(random_model), "--max-tokens", "8"]
    assert main(["ask", "Who started the company that last serviced the boiler?", "--deep", *shared]) == 0
    printed = capsys.readouterr().out
    assert "Search 2: Northgate Heating" in printed and "nothing new" in printed
    assert "Not supported by the sources:" in printed  # the model talks nonsense
    assert main(["ask", "What is the capital of Peru?", "--path", "garden.txt", *shared]) == 0
    printed = capsys.readouterr().out
    assert "Nearest passages:" in printed and NOTES["garden.txt"] in printed and "--insist" in printed


async def test_a_chat_answers_asynchronously(library, model):
    chat = Chat(library, model)
    stream = await chat.astream("Who serviced the boiler?")
    assert "".join([piece async for piece in stream]) == stream.result().text
    assert (await chat.aask("What is the capital of Peru?", cancel=Event())).declined and len(chat.history) == 1
