"""The app: its keys, and what a typed line or a chosen command starts."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import OptionList

from edge_rag.tui import commands
from edge_rag.tui.session import Launch
from edge_rag.tui.view import ChatView
from edge_rag.tui.widgets.prompt import Prompt


class ChatApp(ChatView):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "escape"),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("ctrl+home", "page(-1e9)"),
        Binding("ctrl+end", "page(1e9)"),
        Binding("ctrl+c", "interrupt"),  # the prompt and the screen take it first if there is a selection to copy
        *(Binding(each.key, f"command('/{each.name}')", priority=True) for each in commands.ALL.values() if each.key),
    ]

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, commands.completions)

    def on_mount(self) -> None:
        self.call_after_refresh(self._start)  # slow imports would compete with the first frame

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        for each in commands.ALL.values():
            start = partial(self.action_command, f"/{each.name}")
            yield SystemCommand(each.purpose, each.usage.replace("[", r"\["), start)  # it is read as markup

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """While a dialog is open, its keys are its own."""
        is_covered = len(self.screen_stack) > 1
        return not (is_covered and action in ("page", "command", "command_palette") and parameters != ("/quit",))

    def on_prompt_submitted(self, event: Prompt.Submitted) -> None:
        self._start()  # a question may have been typed ahead of the first frame
        self.transcript.follow()
        if commands.is_command(event.text):
            self.attempt(commands.run(self, event.text), event.text)
        else:
            self.attempt(self.ask(event.text.strip()), event.text)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.prompt.accept(event.option_index)

    def action_command(self, text: str) -> None:
        """From a key, a click or the palette. One that needs an argument is begun in the prompt."""
        if commands.ALL[text[1:]].needs_argument:
            self.prompt.begin(f"{text} ")
        else:
            self.attempt(commands.run(self, text))

    def _start(self) -> None:
        if not self.has_started:
            self.has_started = True
            self.attempt(self.recall())
            self.attempt(self._open_library())

    async def _open_library(self) -> None:
        if paths := self.session.launch.paths:
            await commands.add_documents(self, paths)
        else:
            await self.session.open_library()
            await self.prepare_model()
