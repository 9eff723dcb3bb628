"""Where the user types: several lines, with history, and a menu that completes commands and files."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from textual import events, work
from textual.binding import Binding
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList, TextArea

from edge_rag.tui import mentions
from edge_rag.tui.text import inert

_NEW_LINE_KEYS = ("shift+enter", "alt+enter", "ctrl+j")  # many terminals send the first as a plain Enter
_EDITS = {binding.key: binding.action for binding in Binding.make_bindings(TextArea.BINDINGS)}


@dataclass(frozen=True)
class Completion:
    text: str  # what the prompt then holds
    label: Content
    is_whole: bool = False  # it needs nothing more, so Enter submits it


class Menu(OptionList, can_focus=False):
    pass


class Prompt(TextArea):
    @dataclass
    class Submitted(Message):
        text: str

    def __init__(self, complete: Callable[[str], Sequence[Completion]]) -> None:
        super().__init__(highlight_cursor_line=False, placeholder="Ask a question, or type / for commands")
        self.cursor_blink = False  # an idle app draws nothing
        self.menu = Menu()
        self.earlier: list[str] = []  # what was submitted, oldest first
        self._complete = complete
        self._completions: Sequence[Completion] = ()
        self._completed = ""  # the text that they are for
        self._steps_back = 0  # into `earlier`
        self._draft = ""  # what was being typed before the first step back

    def put(self, text: str) -> None:
        self.replace(inert(text), (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    def begin(self, text: str) -> None:
        """Start a command. What was being typed goes into the history."""
        if self.text.strip():
            self.earlier.append(self.text)
        self.put(text)
        self.focus()

    def give_back(self, text: str) -> None:
        """Return what could not be used. If more has been typed since, it is still one step back in the history."""
        if not self.text:
            self._completed = text  # no menu opens over the error
            self.put(text)

    def close_menu(self) -> None:
        self._completions, self.menu.display = (), False

    def accept(self, index: int, submit: bool = True) -> None:
        completion = self._completions[index]
        self.put(completion.text)
        if submit and completion.is_whole:
            self._submit()

    def on_paste(self, event: events.Paste) -> None:
        event.text = inert(event.text.replace("\r\n", "\n").replace("\r", "\n"))

    async def on_key(self, event: events.Key) -> None:
        """Textual acts on a binding only after the characters that are queued behind it, so each key is done here."""
        has_menu = bool(self._completions) and self._completed == self.text
        if event.key in _NEW_LINE_KEYS:
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif has_menu and event.key in ("up", "down"):
            (self.menu.action_cursor_up if event.key == "up" else self.menu.action_cursor_down)()
        elif has_menu and (event.key == "tab" or (event.key == "enter" and self.menu.highlighted is not None)):
            self.accept(self.menu.highlighted or 0, submit=event.key == "enter")
        elif event.key == "enter":
            self._submit()
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(-1)
        elif not (event.key in _EDITS and await self.app.run_action(_EDITS[event.key], self)):
            return
        event.stop()
        event.prevent_default()

    def on_text_area_changed(self) -> None:
        if not (self.text.startswith("/") or mentions.is_begun(self.text)):
            self._completed = ""
            self.close_menu()
        elif self.text != self._completed:
            self._offer_completions(self.text)

    @work(exclusive=True)
    async def _offer_completions(self, text: str) -> None:
        completions = await asyncio.to_thread(self._complete, text)  # it may list a folder on a slow disk
        if text == self.text:
            self._completions, self._completed = completions, text
            self.menu.set_options(completion.label for completion in completions)
            # Enter takes the best command, but leaves an argument or a question as it was typed.
            self.menu.highlighted = 0 if text.startswith("/") and " " not in text else None
            self.menu.display = bool(completions)

    def _submit(self) -> None:
        if (text := self.text).strip():
            if self.earlier[-1:] != [text]:
                self.earlier.append(text)
            self._steps_back = 0
            self.clear()
            self.post_message(self.Submitted(text))

    def _recall(self, steps: int) -> None:
        if 0 <= self._steps_back + steps <= len(self.earlier):
            if not self._steps_back:
                self._draft = self.text
            self._steps_back += steps
            self.close_menu()
            self._completed = self.earlier[-self._steps_back] if self._steps_back else self._draft
            self.put(self._completed)
