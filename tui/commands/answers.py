"""Commands that ask in another way, or do something with an answer."""

from __future__ import annotations

import asyncio

from edge_rag import InputError
from edge_rag.tui import desktop
from edge_rag.tui.export import conversation_markdown, turn_markdown
from edge_rag.tui.text import count, inert, short_path
from edge_rag.tui.view import ChatView
from edge_rag.tui.widgets.blocks import TurnBlock


async def deep(app: ChatView, question: str) -> None:
    await app.ask(question or _last_question(app), deep=True)


async def insist(app: ChatView, question: str) -> None:
    await app.ask(question or _last_question(app), insist=True)


async def sources(app: ChatView, number: str) -> None:
    if app.sources.display and not number:
        app.sources.close()
    else:
        block, source = _source(app, number)
        app.sources.show(block, [each.source for each in block.evidence()].index(source))


async def open_source(app: ChatView, number: str) -> None:
    block, source = _source(app, number)
    opened = await asyncio.to_thread(desktop.open_in_viewer, block.turn.sources[source].path)
    app.notify(inert(f"Opened {short_path(opened)}"), markup=False)


async def copy(app: ChatView, which: str) -> None:
    if which not in ("", "all"):
        raise InputError("Write /copy for the answer, or /copy all for the conversation.")
    block = app.sources.block or next((each for each in reversed(app.turns) if each.turn.answer), None)
    if block is None:
        raise InputError("There is no answer to copy yet. Ask a question first.")
    app.copy_to_clipboard(inert(conversation_markdown(app.conversation) if which else turn_markdown(block.turn)))


def _last_question(app: ChatView) -> str:
    if not app.turns:
        raise InputError("There is no question to ask again. Write one after the command.")
    return app.turns[-1].turn.question


def _source(app: ChatView, number: str) -> tuple[TurnBlock, int]:
    """A source of the turn that the pane shows, or else of the last that has any."""
    block = app.sources.block or next((each for each in reversed(app.turns) if each.turn.sources), None)
    if block is None:
        raise InputError("No answer has sources yet. Ask a question first.")
    if not number:
        return block, (block.chosen or block.evidence()[0]).source
    numbers = [str(each + 1) for each in range(len(block.turn.sources))]
    if number not in numbers:
        raise InputError(f"The answer has {count(len(numbers), 'source')}. Give the number of one.")
    return block, numbers.index(number)
