"""Typing, scrolling, sources and saved conversations. No answer is generated here."""

import os
import re
import sys

import pytest
from textual import events

import edge_rag
from edge_rag.tui import desktop
from edge_rag.tui.commands.arguments import paths_in
from edge_rag.tui.conversation import Turn
from edge_rag.tui.session import Session
from edge_rag.tui.widgets.blocks import TurnBlock
from tests.support.chat_app import chat_app, default_store, save_conversation


@pytest.fixture(autouse=True)
def _no_reading_ahead(monkeypatch):
    async def skip(*_):
        pass

    monkeypatch.setattr(Session, "read_ahead", skip)


@pytest.fixture
def house(notes_library, notes, cited_turn):
    return save_conversation(
        "House",
        cited_turn("Who?", ("Northgate did.", notes / "boiler.txt", "Northgate Heating"), ("It was cheap.",)),
        cited_turn("When?", ("On Tuesdays.", notes / "garden.txt", "every Tuesday")),
    )


async def resumed(user, title):
    await user.settle()
    await user.click(title)
    await user.settle()


async def test_the_prompt_has_lines_history_and_completion(tmp_path):
    save_conversation("Earlier", Turn("From last time?"))
    (tmp_path / "my notes").mkdir()
    async with chat_app(None) as user:
        await user.settle()
        prompt = user.app.prompt
        await user.press("a", "ctrl+j", "b", "up")
        assert prompt.text == "a\nb"
        await user.press("up")
        assert prompt.text == "From last time?"
        await user.press("down")
        user.app.post_message(events.Paste("\r\n\x1b[31mc"))
        await user.until(lambda: prompt.text == "a\nb\n␛[31mc")

        await user.press("ctrl+c", "/", "a")
        await user.until("/add PATH")
        await user.press("enter")
        assert prompt.text == "/add "
        prompt.put(f"/add {tmp_path / 'MY'}")
        await user.until(lambda: prompt.menu.option_count == 1 and "notes" in str(prompt.menu.options[0].prompt))
        await user.press("tab")
        assert prompt.text == f"/add {tmp_path / 'my notes'}{os.sep}"


async def test_keys_that_arrive_in_a_burst_act_in_order():
    async with chat_app(None) as user:
        for key in ("a", "x", "backspace", "c", "left", "b", "end", "d"):
            user.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await user.until(lambda: "d" in user.app.prompt.text)
        await user.settle()
        assert user.app.prompt.text == "abcd"


async def test_the_palette_runs_commands_and_the_theme_is_remembered():
    async with chat_app(None) as user:
        await user.press("ctrl+p")
        await user.until("/insist [QUESTION]")
        await user.press(*"dark")
        await user.until(lambda: user.sees("/theme") and not user.sees("/add PATH"))
        await user.press("enter")
        await user.until(lambda: default_store().preference("theme"))
    async with chat_app(None) as user:
        assert not user.app.current_theme.dark


async def test_the_arrows_walk_through_the_citations_of_every_turn(house, random_model):
    async with chat_app(random_model, size=(120, 30)) as user:
        await resumed(user, "House")
        await user.press("ctrl+s")
        await user.settle()
        assert set(re.findall("On Tuesdays|every Tuesday|Northgate", user.highlighted())) == {
            "On Tuesdays",
            "every Tuesday",
        }
        await user.press("left", "left")
        await user.settle()
        assert "Northgate did." in user.highlighted() and "Tuesday" not in user.highlighted()
        await user.press("o", "escape", "k")  # typing goes to the prompt, wherever the focus is
        assert (user.highlighted(), user.app.prompt.text) == ("", "ok")


async def test_a_span_deep_in_a_passage_is_scrolled_to_and_a_changed_file_is_not_misquoted(
    tmp_path, random_model, cited_turn
):
    file = tmp_path / "long.txt"
    file.write_text("漢字 filler\n" * 60 + "The needle is here.\n" + "more filler\n" * 60, "utf-8")
    with edge_rag.Library() as library:
        library.ingest(file)
    save_conversation("Hay", cited_turn("Where?", ("There.", file, "needle is here")))
    async with chat_app(random_model) as user:
        await resumed(user, "Hay")
        await user.do("/sources 1")
        assert user.highlighted() == "There. needle is here"
        file.write_text("Something else.\n" * 200)
        await user.do(f"/add {file}")
        await user.do("/sources 1")
        assert user.sees("has changed since the answer") and not user.sees("Something else")


async def test_copy_export_rename_and_delete(house, notes, random_model, tmp_path, clipboard):
    async with chat_app(random_model) as user:
        await resumed(user, "House")
        await user.do("/copy")
        assert clipboard == [f"On Tuesdays. [1]\n\n- [1] {notes / 'garden.txt'}, line 1"] == [user.app.clipboard]
        await user.pilot.mouse_down(offset=(4, 4))
        await user.pilot.hover(offset=(12, 4))
        await user.pilot.mouse_up(offset=(12, 4))
        assert user.app.screen.get_selected_text().startswith("Northgat")

        await user.do("/rename Our ../house")
        await user.do(f"/export {tmp_path}")
        exported = (tmp_path / "our-house.md").read_text("utf-8")
        assert exported.partition("-->\n\n")[2].startswith(
            "# Our ../house\n\n## Who?\n\nNorthgate did. [1] It was cheap. [unsupported]\n"
        )
        await user.do(f"/export {tmp_path / 'our-house.md'}")
        assert user.sees("exists already")

        for key, left in (("escape", ["Our ../house"]), ("y", [])):
            await user.submit("/delete")
            await user.until("Delete it for good")
            await user.press(key)
            await user.settle()
            assert [summary.title for summary in default_store().summaries()] == left
        assert user.sees("New conversation")


async def test_removing_a_document_can_erase_its_answers_then_or_later(house, notes, random_model):
    async with chat_app(random_model) as user:
        await resumed(user, "House")
        for key, is_kept in (("y", True), ("e", False)):
            await user.submit(f"/remove {notes / 'boiler.txt'}")
            await user.until("1 saved answer may quote")
            await user.press(key)
            await user.settle()
            assert user.sees("2 documents") and user.sees("On Tuesdays.")
            assert user.sees("Northgate") == is_kept == (b"Northgate" in default_store().path.read_bytes())


async def test_a_long_conversation_lays_out_only_what_is_seen_and_scrolls_by_exact_lines(monkeypatch):
    save_conversation(
        "Long", *(Turn(f"Question {n}?", "\n".join(f"line {n}.{k}" for k in range(n % 7))) for n in range(500))
    )
    laid_out, lines = set(), TurnBlock.lines
    monkeypatch.setattr(TurnBlock, "lines", lambda block, width: laid_out.add(block) or lines(block, width))

    def view():
        return [line[:60].rstrip() for line in user.screen().split("\n")[1:19]]

    async with chat_app(None) as user:
        await user.press("ctrl+o")
        await user.until("500 turns")
        await user.press("enter")
        await user.settle()
        assert view()[-1].strip() == "line 499.1" and len(laid_out) < 10
        for _ in range(3):
            before = view()
            await user.press("pageup")
            assert view()[16:] == before[:2]
        before = view()
        user.app.remark("News at the end does not move the view.")
        await user.pilot.pause()
        assert view() == before
        await user.press("ctrl+home")
        assert user.sees("Question 0?")
        await user.press("ctrl+end")
        await user.pilot.resize_terminal(50, 16)
        await user.until("does not move the view.")
        assert len(laid_out) < 50


@pytest.mark.skipif(sys.platform != "linux", reason="puts its own xdg-open on the path")
def test_a_document_goes_to_the_viewer_and_a_script_never_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    document, script = tmp_path / "-a $(b).PDF", tmp_path / "run.desktop"
    document.touch(), script.touch()
    with pytest.raises(edge_rag.InputError, match="xdg-utils"):
        desktop.open_in_viewer(str(document))
    (tmp_path / "xdg-open").write_text('#!/bin/sh\nprintf "%s\\n" "$@" >> "$0.log"\n')
    (tmp_path / "xdg-open").chmod(0o755)
    desktop.open_in_viewer(str(document)), desktop.open_in_viewer(str(script))
    assert (tmp_path / "xdg-open.log").read_text().splitlines() == [str(document), str(tmp_path)]
    with pytest.raises(edge_rag.InputError, match="no longer on the disk"):
        desktop.open_in_viewer(str(tmp_path / "gone.pdf"))


@pytest.mark.skipif(os.name != "posix", reason="the quoting is a POSIX shell's")
def test_paths_are_read_as_typed_or_dropped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Ann's notes").mkdir()
    assert paths_in("Ann's notes") == paths_in(r"Ann\'s\ notes") == ["Ann's notes"]
    assert paths_in("'a b' c") == ["a b", "c"]
