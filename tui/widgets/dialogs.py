"""Windows over the conversation: a list to choose from, a question to confirm, and a page to read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.events import Key
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from edge_rag.tui.widgets.prompt import Menu

_WIDTH = 76  # of a dialog, as in the stylesheet
_FRAME = 8  # its border, padding and scrollbar


@dataclass(frozen=True)
class Picked:
    index: int | None  # None where nothing matched what was typed
    typed: str
    key: str  # "enter", or "delete"


class Picker(ModalScreen[Picked | None]):
    """Typing narrows the list. `label` makes the line for an index into `names`, given a width."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss"),
        Binding("up", "move('cursor_up')"),
        Binding("down", "move('cursor_down')"),
        Binding("pageup", "move('page_up')"),
        Binding("pagedown", "move('page_down')"),
        Binding("enter", "pick('enter')", priority=True),
        Binding("ctrl+d", "pick('delete')", priority=True),
    ]

    def __init__(
        self, title: str, placeholder: str, keys: str, names: Sequence[str], label: Callable[[int, int], Content]
    ) -> None:
        super().__init__()
        self._names, self._label = names, label
        self._matches: list[int] = []
        self._input, self._menu = Input(placeholder=placeholder, compact=True), Menu()
        self._input.cursor_blink = False
        self._menu.styles.height = max(len(names), 3)  # it stays as it is while the list narrows
        self._frame = _framed(Vertical(self._input, self._menu), title, keys)

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_mount(self) -> None:
        self.on_input_changed()

    def on_input_changed(self) -> None:
        words, width = self._input.value.casefold().split(), min(self.app.size.width, _WIDTH) - _FRAME
        self._matches = [index for index, name in enumerate(self._names) if all(w in name.casefold() for w in words)]
        self._menu.set_options(self._label(index, width) for index in self._matches)
        self._menu.highlighted = 0

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()
        self.action_pick("enter")

    async def action_move(self, how: str) -> None:
        await self._menu.run_action(how)

    def action_pick(self, key: str) -> None:
        index = None if self._menu.highlighted is None else self._matches[self._menu.highlighted]
        self.dismiss(Picked(index, self._input.value.strip(), key))


class Confirm(ModalScreen[str | None]):
    """Ends with the key of the choice that was made, or None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, title: str, text: Content, choices: Mapping[str, str]) -> None:
        super().__init__()
        self._choices = choices
        lines = [Content.assemble((f"{key}  ", "bold $primary"), meaning) for key, meaning in choices.items()]
        self._frame = _framed(Vertical(Static(Content("\n").join([text, "", *lines]))), title, "esc cancel")

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_key(self, event: Key) -> None:
        if event.key in self._choices:
            self.dismiss(event.key)


class Page(ModalScreen[None]):
    AUTO_FOCUS = "VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter,f1", "dismiss")]

    def __init__(self, title: str, text: Content) -> None:
        super().__init__()
        self._frame = _framed(VerticalScroll(Static(text)), title, "↑↓ scroll · esc close")

    def compose(self) -> ComposeResult:
        yield self._frame


def _framed(frame: Vertical | VerticalScroll, title: str, keys: str) -> Vertical | VerticalScroll:
    frame.border_title, frame.border_subtitle = title, keys
    return frame.add_class("dialog")
