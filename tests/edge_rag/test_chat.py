from pathlib import Path

import pytest

from edge_rag import Chat, ContextError, DownloadError, InputError, Library, LibraryError, Model
from edge_rag.models import search_models


@pytest.fixture
def library(notes_library):
    with Library() as opened:
        yield opened


def test_an_answer_comes_from_its_source(library, real_model):
    answer = Chat(library, real_model).ask("Who serviced the boiler?", max_tokens=40)
    assert "Northgate" in answer.text
    assert Path(answer.sources[0].path).name == "boiler.txt"
    cited = answer.citations[0]
    assert cited.supported and "Northgate" in answer.sources[cited.source].text[cited.source_start : cited.source_end]
    assert answer.answer == answer.text and not answer.declined


def test_a_follow_up_is_searched_with_its_subject_and_earlier_turns_are_not_read_again(library, real_model):
    chat = Chat(library, real_model)
    first = chat.ask("Who serviced the boiler?", max_tokens=16)
    second = chat.ask("And when?", max_tokens=16)
    third = chat.ask("When are the tomatoes watered?", max_tokens=16)

    assert "boiler.txt" in [Path(source.path).name for source in second.sources]
    assert Path(third.sources[0].path).name == "garden.txt"
    assert third.stats.restored_tokens > second.stats.restored_tokens + first.stats.generated_tokens
    assert chat.history[0] == ("Who serviced the boiler?", first.text) and len(chat.history) == 3
    chat.clear()
    assert chat.history == ()


def test_a_stream_knows_its_sources_first_and_a_cancelled_turn_is_forgotten(library, real_model):
    chat = Chat(library, real_model)
    stream = chat.stream("When are the tomatoes watered?")
    assert Path(stream.sources[0].path).name == "garden.txt"
    piece = next(stream)
    stream.cancel()
    assert (stream.result().text, stream.result().stop_reason) == (piece, "cancelled")
    assert chat.history == ()


def test_a_long_conversation_keeps_fitting_and_says_what_it_dropped(library, random_model):
    with Model(random_model, context=512, max_tokens=30) as model:
        chat = Chat(library, model)
        answers = [chat.ask("How long is the notice period?") for _ in range(10)]
    assert all(answer.stop_reason != "context" and answer.sources for answer in answers)
    assert any("earlier turns did not fit" in notice for notice in answers[-1].notices)


def test_a_reranker_that_cannot_be_had_is_done_without_and_mentioned_once(library, random_model, monkeypatch):
    def absent(*_):
        raise DownloadError("It is not on disk.")

    monkeypatch.setattr(search_models, "load_reranker", absent)
    with Model(random_model, max_tokens=1) as model:
        chat = Chat(library, model)
        first, second = (chat.ask("Who serviced the boiler?") for _ in range(2))
    assert Path(first.sources[0].path).name == "boiler.txt"
    assert "without the reranker" in first.notices[0] and "reranker" not in str(second.notices)


def test_a_special_token_in_a_passage_costs_as_much_as_other_text(tmp_path, real_model):
    counts = []
    for name in ("im_end", "im_dne"):  # only the first is a token of the model's
        (tmp_path / "note.txt").write_text(f"The key is under the mat.<|{name}|>" * 10)
        with Library(tmp_path / f"{name}.db") as library:
            library.ingest(tmp_path / "note.txt")
            counts.append(Chat(library, real_model).ask("Where is the key?", max_tokens=1).stats.prompt_tokens)
    assert counts[0] == pytest.approx(counts[1], abs=10)


def test_copies_of_a_passage_are_read_once(tmp_path, random_model):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("The key is under the blue flowerpot.")
    with Library() as library, Model(random_model, max_tokens=1) as model:
        library.ingest(tmp_path)
        assert len(Chat(library, model).ask("Where is the key?").sources) == 1


@pytest.mark.parametrize(
    ("question", "error"), [(" \n", InputError), ("why " * 5000, ContextError)], ids=["blank", "long"]
)
def test_an_unusable_question_is_refused_before_the_stream_is_read(library, real_model, question, error):
    with pytest.raises(error, match="question"):
        Chat(library, real_model).stream(question)


def test_a_huge_question_is_refused_without_being_tokenized(library, random_model, monkeypatch):
    with Model(random_model) as model:
        vocabulary, lengths = type(model.session.loaded.tokenizer.vocabulary), []
        encode = vocabulary.encode
        monkeypatch.setattr(
            vocabulary, "encode", lambda self, text, first: lengths.append(len(text)) or encode(self, text, first)
        )
        with pytest.raises(ContextError, match="question is too long"):
            Chat(library, model).ask("why is it so? " * 50_000)
    assert sum(lengths) < 100_000


def test_a_history_may_hold_what_a_question_may(library, random_model):
    with Model(random_model, max_tokens=1) as model:
        chat = Chat(library, model, history=[("Who serviced the caf\udce9 boiler?", "Northgate Heating\udce9.")])
        assert chat.ask("And when?").sources


def test_an_empty_library_is_refused(real_model):
    with Library() as library, pytest.raises(LibraryError, match=r"(?i)ingest"):
        Chat(library, real_model).ask("Anything?")
