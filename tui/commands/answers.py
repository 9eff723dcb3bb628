"""Commands that ask in another way, or do something with an answer."""

from __future__ import annotations

import asyncio
import re
from pathlib import Path

from edge_rag import InputError
from edge_rag.tui import desktop
from edge_rag.tui.conversation import Turn, source_of
from edge_rag.tui.export import conversation_markdown, turn_markdown
from edge_rag.tui.text import count, inert, short_path
from edge_rag.tui.view import ChatView
from edge_rag.tui.widgets.blocks import SearchBlock, TurnBlock

_PASSAGES_FOUND = 5


async def deep(app: ChatView, question: str) -> None:
    await app.ask(question or _last_question(app), deep=True)


async def insist(app: ChatView, question: str) -> None:
    await app.ask(question or _last_question(app), insist=True)


async def search(app: ChatView, query: str) -> None:
    if not (hits := await app.session.search(app.conversation, query, _PASSAGES_FOUND)):
        raise InputError("Nothing matches. Try other words, or /unfilter.")
    turn = Turn(query, outcome="searched", sources=[source_of(hit) for hit in hits])
    app.add_turn(SearchBlock(len(app.turns), turn, [hit.text for hit in hits]))


async def sources(app: ChatView, number: str) -> None:
    if app.sources.display and not number:
        app.sources.close()
    else:
        block, source = _source(app, number)
        app.sources.show(block, [each.source for each in block.evidence()].index(source))


async def open_source(app: ChatView, argument: str) -> None:
    block, number = _source(app, argument.removesuffix("all").strip())
    source = block.turn.sources[number]
    page = None if argument.endswith("all") else await _marked_page(app, block, number)
    opened = await asyncio.to_thread(desktop.open_in_viewer, page or source.path)
    said = f"{Path(page).stem}. /open {number + 1} all opens the whole file." if page else short_path(opened)
    app.notify(inert(f"Opened {said}"), markup=False)


async def _marked_page(app: ChatView, block: TurnBlock, number: int) -> str | None:
    """With the words that support the sentence which is shown, or else the first that cites it, or else all of them."""
    source = block.turn.sources[number]
    if not (source.path.lower().endswith(".pdf") and (pages := re.match(r"pages? (\d+)(?:-(\d+))?", source.location))):
        return None
    try:
        text = (await app.session.passage(source)).text
    except InputError:  # the document has changed or gone
        return None
    cited = next(each for each in (block.chosen, *block.evidence()) if each and each.source == number).sentence
    span = (cited.source_start, cited.source_end) if cited else (0, len(text))
    numbers = int(pages[1]), int(pages[2] or pages[1])
    return await asyncio.to_thread(desktop.marked_pages, source.path, numbers, text, span, app.session.scratch.name)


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
