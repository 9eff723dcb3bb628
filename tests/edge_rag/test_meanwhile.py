"""What is left right when a chat's work is stopped, or its documents change under it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from edge_rag import Chat, Library, Model, stored_kv
from edge_rag.runtime import prompting
from edge_rag.runtime.kv.store import KvStore
from tests.support.small_gguf import CHAT_TEMPLATE, TRAINING_TEXT, write_small_qwen3


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "lease.txt"
    path.write_text(TRAINING_TEXT, "utf-8")
    return path


@pytest.fixture
def library(notes_library):
    with Library() as opened:
        yield opened


@pytest.fixture
def model(random_model):
    with Model(random_model, threads=1, max_tokens=6) as opened:
        yield opened


def stored_sources():
    return {source for entry in KvStore(stored_kv.folder()).entries() for source in entry.header.sources}


def test_a_pin_that_is_stopped_at_its_last_report_is_not_taken_for_the_one_before(library, model, file, notes):
    def stop_at_the_end(event):
        if event.stage == "pin" and event.done == event.total and model.session.loaded.prefixes.backend.cache.base:
            raise KeyboardInterrupt

    chat = Chat(library, model)
    pin = chat.pin(file, keep=0.3)
    with pytest.raises(KeyboardInterrupt):
        chat.pin(notes / "contract.md", progress=stop_at_the_end)
    assert chat.ask("Rent?").stats.restored_tokens == pin.tokens


def test_reading_ahead_does_not_store_a_pinned_files_old_version_again(library, model, file):
    chat = Chat(library, model)
    chat.pin(file)
    file.write_text("The lease has ended.", "utf-8")
    library.ingest(file)
    chat.prefill()
    assert stored_sources() == set()
    assert "has changed" in chat.ask("Rent?").notices[0]


def test_a_document_that_is_removed_while_it_is_pinned_leaves_no_entry(library, model, file):
    def remove(event):
        if event.stage == "pin" and library.files([file]):
            library.remove(file)

    Chat(library, model).pin(file, progress=remove)
    assert stored_sources() == set()


def test_a_chat_that_goes_on_after_a_removal_stores_nothing_of_the_document(library, model, notes):
    chat = Chat(library, model)
    stream = chat.stream("Who serviced the boiler?")
    library.remove(notes / "boiler.txt")
    stream.result()
    assert stored_sources() == set()
    question = "When are the tomatoes watered?"
    assert chat.ask(question).stats.prompt_tokens == Chat(library, model).ask(question).stats.prompt_tokens
    chat.ask(question)
    assert stored_sources() == {str(notes / "garden.txt")}


def test_a_resumed_chats_entries_go_however_the_library_is_reached(library, model, notes, tmp_path):
    try:
        (link := tmp_path / "link").symlink_to(library.path.parent, target_is_directory=True)
    except OSError:
        pytest.skip("needs symbolic links")
    with Library(link / library.path.name) as linked:
        for asking, removing, name in ((linked, library, "boiler.txt"), (library, linked, "contract.md")):
            Chat(asking, model, history=[("Who?", "Northgate.")]).ask("When are the tomatoes watered?")
            assert stored_sources()
            removing.remove(notes / name)
            assert stored_sources() == set()


def test_a_turn_does_not_join_a_conversation_that_was_cleared_after_it_began(library, model):
    chat = Chat(library, model)
    stream = chat.stream("Who serviced the boiler?")
    chat.clear()
    assert stream.result().text and chat.history == ()


def test_a_stream_that_another_thread_finished_can_still_be_cancelled(library, model):
    chat, options = Chat(library, model), {"max_tokens": 20, "temperature": 5.0, "seed": 0}
    assert len(list(Chat(library, model).stream("Who serviced the boiler?", **options))) > 3
    stream = chat.stream("Who serviced the boiler?", **options)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.generate, "Something else").result()
    stream.cancel()
    assert (stream.result().text.strip(), stream.result().stop_reason, chat.history) == (first.strip(), "cancelled", ())


def test_reading_ahead_gives_way_to_a_pin(library, model, file):
    library.ingest(file)
    reports, turns, pinning = [], model.session._turns, threading.Thread(target=Chat(library, model).pin, args=[file])

    def begin_to_pin(event):
        reports.append(event)
        if len(reports) == 1:
            pinning.start()
            for _ in range(500):
                pinning.join(0 if turns._waiting else 0.01)

    Chat(library, model, history=[("What was said?", TRAINING_TEXT)] * 4).prefill(progress=begin_to_pin)
    pinning.join()
    assert reports[-1].done < reports[-1].total


# Text that templates put before the first message: the date (Llama 3.2), whether to think (SmolLM3), or the system
# prompt, only while that message is the last (Mistral Nemo).
@pytest.mark.parametrize("lead", ["strftime_now('%d %b %Y')", "enable_thinking", "'Be brief.' * (messages|length < 3)"])
def test_every_prompt_opens_with_the_pinned_document_whatever_the_template(library, file, tmp_path, monkeypatch, lead):
    class Tomorrow(date):
        today = staticmethod(lambda: date.today() + timedelta(days=1))

    template = {"tokenizer.chat_template": f"{{{{ {lead} }}}}{CHAT_TEMPLATE}"}
    file.write_text(TRAINING_TEXT * 3, "utf-8")
    with Model(write_small_qwen3(tmp_path / "m.gguf", metadata=template), context=400, think=True) as model:
        chat = Chat(library, model)
        pin = chat.pin(file, scorer="keys")
        first = chat.ask("Rent?", max_tokens=2)
        monkeypatch.setattr(prompting, "date", Tomorrow)
        chat.prefill()
        second = chat.ask("When?", max_tokens=2)
        read = model.session.loaded.tokenizer.decode(model.session.loaded.engine.tokens)
    assert min(first.stats.restored_tokens, second.stats.restored_tokens) >= pin.tokens > 400
    assert f"{(TRAINING_TEXT * 3).strip()}\n\nQuestion: Rent?" in read and "Question: When?" in read
    assert not read.startswith("False")
