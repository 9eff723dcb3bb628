"""Asking, with real models."""

import os
import sqlite3
import sys
import threading
import time
from contextlib import closing

import pytest

import edge_rag
from edge_rag import Stream, paths, stored_kv
from edge_rag.tui import session, store
from edge_rag.tui.conversation import Turn
from edge_rag.tui.jobs import Job, Lane
from tests.support.chat_app import chat_app, default_store, save_conversation


@pytest.fixture
def hold_at(monkeypatch):
    """`hold_at(stage)` makes the work wait at its reports of that stage, until the event that it returns is set."""
    gates, report = {}, Lane.report

    def held(lane, progress):
        report(lane, progress)
        if progress.stage in gates:
            gates[progress.stage].wait(60)

    monkeypatch.setattr(Lane, "report", held)
    return lambda stage: gates.setdefault(stage, threading.Event())


async def test_a_question_gets_a_cited_answer_and_an_unanswerable_one_is_declined(notes, real_model_folder):
    async with chat_app(real_model_folder, notes, max_tokens=40) as user:
        await user.do("Who serviced the boiler?")  # while the app is still starting
        assert all(map(user.sees, ("Northgate", "[1] boiler.txt", "3 documents", "· cpu", "tokens/s")))
        await user.click("[1]")
        await user.settle()
        assert "October 2021" in user.highlighted()
        await user.press("escape")

        await user.do("Who won the 1998 football World Cup?")
        assert user.sees("Nearest passages")
        await user.click("/insist")
        await user.settle()
    [saved] = default_store().summaries()
    assert saved.title == "Who serviced the boiler?"
    assert [turn.outcome for turn in default_store().load(saved.id).turns] == ["answered", "declined", "answered"]


async def test_escape_stops_an_answer_as_it_streams(notes_library, random_model, monkeypatch):
    next_piece = Stream.__next__
    monkeypatch.setattr(Stream, "__next__", lambda stream: time.sleep(0.05) or next_piece(stream))  # a real pace
    async with chat_app(random_model) as user:
        await user.submit("When are the tomatoes watered?")
        await user.until(lambda: user.app.turns[0].turn.answer and user.sees("Writing"))
        await user.submit("And the boiler?")  # waits its turn, and is stopped too
        await user.press("escape")
        await user.settle()
        assert user.screen().count("Stopped.") == 2
        [turn] = default_store().load(user.app.conversation.id).turns
        assert turn.outcome == "stopped" and turn.answer


async def test_escape_acts_while_the_prompt_is_still_being_read(notes_library, random_model, hold_at):
    async with chat_app(random_model, max_tokens=2) as user:
        await user.settle()
        prefill = hold_at("prefill")
        await user.submit("Who serviced the boiler?")
        await user.until("Reading the prompt")
        await user.press("escape", "h", "i")
        assert user.sees("Stopped.") and user.sees("│hi")
        prefill.set()
        await user.do("When are the tomatoes watered?")
        assert [turn.question for turn in user.app.conversation.turns] == ["When are the tomatoes watered?"]


async def test_a_question_is_answered_during_an_ingest(notes_library, random_model, tmp_path, hold_at, monkeypatch):
    monkeypatch.setattr(session, "INGEST_PATIENCE_S", 0)
    (tmp_path / "new.txt").write_text("The spare key is under the mat.")
    ingest = hold_at("ingest")
    async with chat_app(random_model, max_tokens=2) as user:
        await user.submit(f"/add {tmp_path}")
        await user.submit("Who serviced the boiler?")
        await user.until("Documents were still being added")
        assert user.sees("Ingesting file 1 of 1")
        await user.submit("/stop")
        ingest.set()
        await user.settle()
        assert user.sees("3 documents")


async def test_a_resumed_conversation_is_read_ahead_without_what_came_from_removed_files(
    notes_library, notes, random_model, cited_turn
):
    kept = cited_turn("When?", ("On Tuesdays.", notes / "garden.txt", "Tuesday"))
    gone = cited_turn("Who?", ("Northgate did.", notes / "boiler.txt", "Northgate"))
    save_conversation("House", kept, gone, Turn("Why?", "No idea.", "declined"))
    with edge_rag.Library() as library:
        library.remove(notes / "boiler.txt")
    async with chat_app(random_model, max_tokens=1) as user:
        await user.settle()
        await user.do("When are the tomatoes watered?")
        without_history = user.app.session.stats.restored_tokens
        await user.press("ctrl+o")
        await user.until("enter resume")
        await user.press("h", "o", "enter")
        await user.settle()
        assert user.app.session._chat.history == (("When?", kept.answer),)
        await user.do("/sources")
        assert user.sees("no longer in the library") and not user.sees("October")
        await user.do("When are the tomatoes watered?")
        assert user.app.session.stats.restored_tokens > without_history


async def test_a_conversation_resumes_from_stored_kv_which_goes_when_it_is_deleted(
    notes_library, random_model, monkeypatch
):
    save_conversation("Long", Turn("What was said? " * 10, "Nothing much. " * 10))
    reports, advance = [], Job.advance
    monkeypatch.setattr(Job, "advance", lambda job, progress: reports.append(progress) or advance(job, progress))

    async def tokens_read_on_resuming(user):
        await user.settle()
        reports.clear()
        await user.click("Long")
        await user.settle()
        counts = [each for each in reports if each.stage == "prefill"]
        return counts[-1].total - counts[0].done if counts else 0

    async with chat_app(random_model, max_tokens=1) as user:
        at_first = await tokens_read_on_resuming(user)
        await user.do("/insist Boiler?")  # an answer stores its prompt
    async with chat_app(random_model) as user:
        assert await tokens_read_on_resuming(user) < at_first / 4
        largest = max(stored_kv.folder().iterdir(), key=lambda file: file.stat().st_size)
        await user.submit("/delete")
        await user.until("for good")
        await user.press("y")
        await user.settle()
    assert not largest.exists()


async def test_a_conversation_that_could_not_be_deleted_is_still_saved(notes_library, random_model, monkeypatch):
    monkeypatch.setattr(store, "_PATIENCE_S", 0)
    async with chat_app(random_model, max_tokens=1) as user:
        await user.do("Who serviced the boiler?")
        with closing(sqlite3.connect(paths.conversations_file())) as other_process:
            other_process.execute("BEGIN IMMEDIATE")
            await user.submit("/delete")
            await user.until("for good")
            await user.press("y")
            await user.settle()
        assert user.sees("locked")
        await user.do("When are the tomatoes watered?")
    assert [each.turns for each in default_store().summaries()] == [2]


async def test_a_resumed_pin_that_cannot_be_read_does_not_stop_another(notes_library, notes, random_model, tmp_path):
    (file := tmp_path / "old.txt").write_text("The key is under the mat.")
    with edge_rag.Library() as library:
        library.ingest(file)
    file.write_bytes(bytes(range(32)) * 20)
    async with chat_app(random_model) as user:
        await user.settle()
        user.app.conversation.pin = str(file)
        await user.do(f"/pin {notes / 'garden.txt'}")
        assert user.sees("pinned garden.txt")


async def test_filter_pin_and_deep_reach_the_model(notes_library, notes, random_model):
    async with chat_app(random_model, max_tokens=2) as user:
        await user.settle()
        await user.do("/filter *.pdf")
        assert user.sees("No document matches") and user.app.prompt.text == "/filter *.pdf"
        await user.do("/filter *.md")
        await user.do("/insist Who serviced the boiler?")
        assert user.sees("only *.md") and user.app.turns[-1].turn.paths == {str(notes / "contract.md")}
        await user.do("/unfilter")
        await user.do("/deep")
        assert user.sees("Deep search") and user.sees("→ boiler.txt")
        await user.do(f"/pin {notes / 'garden.txt'}")
        await user.do("What does it say?")
        assert user.sees("pinned garden.txt")
        assert {source.path for source in user.app.turns[-1].turn.sources} == {str(notes / "garden.txt")}
        assert default_store().load(user.app.conversation.id).pin == str(notes / "garden.txt")
        await user.do("/unpin")
        assert not user.sees("pinned garden.txt") and user.app.session._chat.pinned is None


async def test_what_another_process_removes_is_not_pinned_again_nor_kept_in_a_rewording(
    notes_library, notes, random_model, cited_turn
):
    boiler = str(notes / "boiler.txt")
    saved = save_conversation("House", cited_turn("Who?", ("Northgate did.", boiler, "Northgate")))
    async with chat_app(random_model, max_tokens=1) as user:
        await user.settle()
        await user.click("House")
        await user.settle()
        await user.do("Shorter, please")
        reworded = default_store().load(saved.id).turns[-1]
        assert not reworded.sources and reworded.paths == {boiler}

        user.app.conversation.pin = boiler
        with edge_rag.Library() as library:
            library.remove(boiler)
            await user.app.read_ahead()
            assert boiler not in library.files()
        assert user.app.session._chat.history == ()


async def test_errors_are_shown_and_keep_what_was_typed(notes_library, random_model, tmp_path):
    (folder := tmp_path / ("long " * 20).strip()).mkdir()
    other = folder / "other.gguf"
    other.write_bytes(random_model.read_bytes())
    async with chat_app(random_model, context=256, models=lambda: [str(other)]) as user:
        for typed, complaint in (
            ("why " * 200, "too long"),
            ("/modle", "Did you mean /model?"),
            ("/add /no/such/folder", "/no/such/folder"),
            ("/model missing.gguf", "missing.gguf"),
        ):
            await user.do(typed)
            assert user.app.prompt.text == typed
            assert complaint in user.app.transcript.blocks[-1].text and user.app.transcript.blocks[-1].is_error
        assert user.sees("small-Q4_K_M · cpu")  # the model from before is back
        await user.submit("/model")
        await user.until("in use")
        assert user.sees("other.gguf")
        await user.press("down", "enter")
        await user.settle()
        assert user.sees("other · cpu")


async def test_conversations_from_a_newer_version_are_left_alone(notes_library, random_model):
    save_conversation("Old", Turn("Why?"))
    with closing(sqlite3.connect(paths.conversations_file())) as db:
        db.execute("PRAGMA user_version = 99")
    async with chat_app(random_model, max_tokens=2) as user:
        await user.settle()
        assert user.sees("is from a newer edge-rag")
        await user.do("Who serviced the boiler?")
        assert user.sees("[1] boiler.txt") and user.sees("This answer was not saved.")


async def test_a_first_run_guides_and_downloads_nothing(mock_hub):
    async with chat_app(None) as user:
        await user.settle()
        await user.click("/add")
        assert user.app.prompt.text == "/add "
        await user.do("Hello?")
        assert user.sees("The library is empty. Add a folder first") and user.app.prompt.text == "Hello?"
    assert mock_hub.requests == []


@pytest.mark.skipif(os.name != "posix", reason="needs a file name that Windows forbids")
async def test_markup_and_escapes_are_shown_as_text(tmp_path, random_model, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # so that the path is short enough to be seen whole
    file = tmp_path / "[bold]\x1b[2J.txt"
    file.write_text("The key [/b] is [@click=app.quit]under the mat.")
    async with chat_app(random_model, tmp_path, max_tokens=2, size=(120, 30)) as user:
        await user.do("/insist Where is [/the] key?")
        await user.do(f"/filter {tmp_path}/*.txt")
        await user.do("/sources")
        assert all(map(user.sees, ("❯ Where is [/the] key?", "─ [1] [bold]␛[2J.txt", "[/b] is [@click=app.quit]")))
        user.app.prompt.put("/remove bold")
        await user.until(lambda: user.app.prompt.menu.display)
        await user.settle()
        assert "\x1b" not in user.screen() and "~/[bold]␛[2J.txt" in user.screen().split("esc close")[-1]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_the_first_frame_waits_for_nothing_heavy(home):
    import pexpect

    (home / "settings.toml").write_text("threads = 1")
    environment = {**os.environ, "TERM": "xterm", "PYTHONPROFILEIMPORTTIME": "1"}
    with pexpect.spawn(sys.executable, ["-m", "edge_rag", "chat"], timeout=120, env=environment) as terminal:
        terminal.expect("question, or type")
        assert b"textual" in terminal.before and b"numpy" not in terminal.before


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("ending", ["kill", pytest.param("quit", marks=pytest.mark.slow)])
def test_the_command_runs_in_a_real_terminal_and_keeps_its_turn(notes_library, random_model, ending):
    import pexpect

    arguments = ["-m", "edge_rag", "chat", "--model", str(random_model), "--max-tokens", "3"]
    with pexpect.spawn(sys.executable, arguments, timeout=120, env={**os.environ, "TERM": "xterm"}) as terminal:
        terminal.expect("3 documents")
        terminal.send("Who serviced the boiler?\r")
        terminal.expect("boiler.txt")
        terminal.sendcontrol("q") if ending == "quit" else terminal.kill(9)
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == (0 if ending == "quit" else None)
    assert default_store().questions(5) == ["Who serviced the boiler?"]
