"""Driving the chat app with Textual's pilot, and reading what it has drawn."""

import asyncio
from contextlib import asynccontextmanager

from rich.cells import cell_len
from textual.strip import Strip

from edge_rag import paths, settings, stored_kv
from edge_rag.tui.app import ChatApp
from edge_rag.tui.conversation import Conversation
from edge_rag.tui.session import Launch
from edge_rag.tui.store import Store


def default_store():
    return Store(paths.conversations_file(), settings.library_path)


def save_conversation(title, *turns):
    conversation = Conversation(title=title)
    default_store().save(conversation, *turns)
    return conversation


class User:
    """Someone at the app, who has only the keys, the mouse and the screen."""

    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    def strips(self):
        with self.app._context():
            update = self.app.screen._compositor.render_update(full=True, screen_stack=self.app._background_screens)
        return [Strip.join(line) for line in update.strips]

    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips())

    def sees(self, words):
        """Whether the words are on the screen, however they are wrapped."""
        return "".join(words.split()) in "".join(self.screen().split())

    def highlighted(self):
        """The text on the marker's colour."""
        marker = self.app.current_theme.variables["marker"]
        lines = (
            "".join(each.text for each in strip if each.style.bgcolor.triplet.hex == marker) for strip in self.strips()
        )
        return " ".join(filter(None, lines))

    async def until(self, condition):
        try:
            async with asyncio.timeout(120):
                while not (self.sees(condition) if isinstance(condition, str) else condition()):
                    assert self.app.return_code is None, "the app has ended"
                    await asyncio.sleep(0.03)
        except TimeoutError:
            raise AssertionError(f"Waited in vain for {condition} at:\n{self.screen()}") from None

    async def settle(self):
        """Wait for all work to end and be drawn."""
        await self.pilot.pause(0)
        await self.until(lambda: self.app.is_idle and not self.app.workers)
        await self.pilot.pause(0.08)

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def submit(self, text):
        self.app.prompt.focus()
        await self.pilot.pause(0)
        self.app.prompt.put(text)
        self.app.prompt.close_menu()
        await self.press("enter")

    async def do(self, text):
        await self.submit(text)
        await self.settle()

    async def click(self, words):
        y, line = next((y, line) for y, line in enumerate(self.screen().split("\n")) if words in line)
        await self.pilot.click(offset=(cell_len(line[: line.index(words)]), y))


@asynccontextmanager
async def chat_app(model, *documents, size=(80, 24), models=list, **options):
    library, saved, options = settings.library_path, paths.conversations_file(), {"model": model, **options}
    app = ChatApp(Launch(library, documents, options, saved, models, stored_kv.forget_prompts))
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            yield User(pilot)
            assert [each.text for each in app.transcript.blocks if "Unexpected" in getattr(each, "text", "")] == []
    finally:
        app.session.close()
