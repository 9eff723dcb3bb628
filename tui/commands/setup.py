"""Commands for the model and the app itself."""

from __future__ import annotations

import asyncio

from textual.content import Content

from edge_rag import EdgeRagError
from edge_rag.tui import themes
from edge_rag.tui.text import one_line
from edge_rag.tui.view import ChatView
from edge_rag.tui.widgets.dialogs import Picker


async def model(app: ChatView, name: str) -> None:
    if name := name.strip("'\"") or await _pick_model(app):
        had_one = app.session.model is not None
        try:
            await app.session.load_model(name)
        except EdgeRagError:
            if had_one:
                app.attempt(app.prepare_model())
            raise
        app.remark(f"Answers now come from {name}.")
        await app.read_ahead()


async def _pick_model(app: ChatView) -> str:
    in_use = [loaded.name] if (loaded := app.session.model) else []
    names = list(dict.fromkeys([*in_use, *await asyncio.to_thread(app.session.launch.models_on_disk)]))

    def label(index: int, width: int) -> Content:
        """A long path loses its start: its end names the model."""
        name, mark = names[index], "  in use" * (names[index] in in_use)
        room = max(width - len(mark), 8)
        return one_line(name if len(name) <= room else f"…{name[1 - room :]}") + Content.styled(mark, "$accent")

    hint = "Search, or write a GGUF file, a folder or a repository"
    picked = await app.push_screen_wait(Picker("Models on this machine", hint, "enter load · esc close", names, label))
    if not picked or picked.key != "enter":
        return ""
    return picked.typed if picked.index is None else names[picked.index]


async def theme(app: ChatView, _: str) -> None:
    app.theme = (themes.LIGHT if app.current_theme.dark else themes.DARK).name
    await asyncio.to_thread(app.session.store.prefer, "theme", app.theme)


async def stop(app: ChatView, _: str) -> None:
    was_busy = bool(app.session.jobs)
    app.stop_answers()
    app.session.stop()
    app.remark("Stopped. What was finished is kept." if was_busy else "Nothing is under way.")
