"""Commands for saved conversations."""

from __future__ import annotations

import asyncio
import os
import re
from itertools import count
from pathlib import Path

from edge_rag import InputError, StorageError
from edge_rag.tui.conversation import Conversation
from edge_rag.tui.export import conversation_markdown
from edge_rag.tui.text import inert, one_line, short_path
from edge_rag.tui.view import ChatView
from edge_rag.tui.widgets.blocks import summary_line
from edge_rag.tui.widgets.dialogs import Confirm, Picker

_MARKDOWN = ("", ".md", ".markdown", ".txt")


async def new(app: ChatView, _: str) -> None:
    await app.open(Conversation(filters=app.session.scope))


async def choose(app: ChatView, _: str) -> None:
    if not (saved := await asyncio.to_thread(app.session.store.summaries)):
        app.notify("No conversations are saved yet.")
        return
    keys, titles = "enter resume · ^d delete · esc close", [summary.title for summary in saved]
    picker = Picker("Conversations", "Type to search", keys, titles, lambda i, width: summary_line(saved[i], width))
    picked = await app.push_screen_wait(picker)
    if not picked or picked.index is None:
        return
    summary = saved[picked.index]
    if picked.key == "delete":
        await _delete(app, summary.id, summary.title)
        await choose(app, "")
    elif summary.id != app.conversation.id:
        await app.resume(summary.id)


async def rename(app: ChatView, title: str) -> None:
    app.conversation.title = ""
    app.conversation.name_after(title)
    await app.save()


async def delete(app: ChatView, _: str) -> None:
    _require_turns(app.conversation)
    await _delete(app, app.conversation.id, app.conversation.title)


async def export(app: ChatView, argument: str) -> None:
    _require_turns(app.conversation)
    file = await asyncio.to_thread(_write_markdown, app.conversation, argument.strip("'\""))
    app.remark(f"Exported to {short_path(file)}")


def _require_turns(conversation: Conversation) -> None:
    if not conversation.turns:
        raise InputError("This conversation has no answers yet. /chats lists the saved ones.")


async def _delete(app: ChatView, id: str, title: str) -> None:
    if await app.push_screen_wait(Confirm("Delete this conversation?", one_line(title), {"y": "Delete it for good"})):
        conversation = app.conversation
        if is_open := id == conversation.id:
            conversation.is_deleted = True
            app.stop_answers()
        app.attempt(app.session.forget_stored_prompts())
        try:
            await asyncio.to_thread(app.session.store.delete, id)
        except StorageError:
            conversation.is_deleted = False  # it stays open, so its next answers must be saved
            raise
        await (new(app, "") if is_open else app.list_recent())


def _write_markdown(conversation: Conversation, place: str) -> Path:
    """`place` is a new file, or a folder in which one is named after the title. Only its owner can read it."""
    file = Path(os.path.abspath(os.path.expanduser(place)))
    try:
        if file.is_dir():
            stem = "-".join(re.findall(r"\w+", conversation.title.lower()))[:50] or "conversation"
            names = (f"{stem}-{number}.md" if number > 1 else f"{stem}.md" for number in count(1))
            file = next(file / name for name in names if not os.path.lexists(file / name))
        elif file.suffix.lower() not in _MARKDOWN:  # a browser would run the code that an answer only quotes
            raise InputError(f"An export is Markdown. Name it {file.stem}.md, or name a folder.")
        with open(file, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            output.write(inert(conversation_markdown(conversation)))
    except FileExistsError:
        raise InputError(f"{file} exists already. Name another file.") from None
    except OSError as error:
        raise StorageError(f"Cannot write {file}: {error.strerror}. Name another place.") from error
    return file
