import asyncio
import os
import sys
import time

import pytest
from textual.widgets import Collapsible, Input, Static

from edge_rag import Stream
from edge_rag.tui.app import ChatApp


def shown(app, selector):
    return [str(widget.content) for widget in app.query(selector).results(Static)]


async def until(pilot, condition):
    async with asyncio.timeout(120):
        while not condition():
            assert pilot.app.return_code is None, "the app has ended"
            await pilot.pause(0.02)


async def ask(pilot, question):
    pilot.app.query_one(Input).value = question
    await pilot.press("enter")


def finished(app):
    return "tokens/s" in shown(app, "#status")[0]


async def test_a_question_gets_an_answer_and_its_source_opens(notes, real_model_folder):
    app = ChatApp(paths=[notes], model_options={"model": real_model_folder, "max_tokens": 40})
    async with app.run_test(size=(80, 24)) as pilot:
        await ask(pilot, "Who serviced the boiler?")  # while the app is still starting
        await until(pilot, lambda: finished(app))
        assert "Northgate" in shown(app, ".answer")[0]
        assert "3 documents" in shown(app, "#status")[0]

        source = app.query(Collapsible).first()
        assert "boiler.txt" in str(source.title)
        await pilot.pause()
        await pilot.click(source.query_one("CollapsibleTitle"))
        assert "October" in app.export_screenshot() and not source.collapsed


async def test_an_answer_streams_and_escape_stops_it(notes_library, random_model, monkeypatch):
    next_piece = Stream.__next__
    monkeypatch.setattr(Stream, "__next__", lambda stream: time.sleep(0.05) or next_piece(stream))  # a real pace
    app = ChatApp(model_options={"model": random_model})
    async with app.run_test() as pilot:
        await ask(pilot, "When are the tomatoes watered?")
        await until(pilot, lambda: any(shown(app, ".answer")))
        await pilot.press("escape")
        await until(pilot, lambda: "Stopped." in shown(app, ".notice"))
        await ask(pilot, "And the boiler?")
        await until(pilot, lambda: len(shown(app, ".answer")) == 2 and shown(app, ".answer")[1])


@pytest.mark.skipif(os.name != "posix", reason="needs a file name that Windows forbids")
async def test_markup_and_escapes_are_shown_as_text(tmp_path, random_model):
    (tmp_path / "[bold]\x1b[2J.txt").write_text("The key [/b] is [@click=app.quit]under the mat.")
    app = ChatApp(paths=[tmp_path], model_options={"model": random_model, "max_tokens": 2})
    async with app.run_test() as pilot:
        await ask(pilot, "Where is [/the] key?")
        await until(pilot, lambda: finished(app))
        everything = "\n".join(shown(app, "Static"))
    assert "\x1b" not in everything
    assert all(text in everything for text in ("[/the]", "[1] [bold]\ufffd[2J.txt", "[/b] is [@click=app.quit]"))


async def test_an_error_is_shown_and_keeps_the_question(notes_library, random_model):
    app = ChatApp(model_options={"model": random_model, "context": 128})
    async with app.run_test() as pilot:
        await ask(pilot, "why " * 200)
        await until(pilot, lambda: shown(app, ".error"))
        assert "too long" in shown(app, ".error")[0]
        assert app.query_one(Input).value == "why " * 200


async def test_an_empty_library_gets_advice_and_no_download(mock_hub):
    app = ChatApp()
    async with app.run_test() as pilot:
        await until(pilot, lambda: shown(app, ".error"))
        assert "edge-rag chat FOLDER" in shown(app, ".error")[0]
    assert mock_hub.requests == []


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_the_command_runs_in_a_real_terminal(notes_library, random_model):
    import pexpect

    arguments = ["-m", "edge_rag", "chat", "--model", str(random_model), "--max-tokens", "3"]
    with pexpect.spawn(sys.executable, arguments, timeout=120, env={**os.environ, "TERM": "xterm"}) as terminal:
        terminal.expect("3 documents")
        terminal.send("Who serviced the boiler?\r")
        terminal.expect("boiler.txt")
        terminal.sendcontrol("q")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
