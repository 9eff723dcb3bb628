"""Ask, watch the answer stream, see its sources."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup, VerticalScroll
from textual.content import Content
from textual.widgets import Collapsible, Footer, Input, Static

from edge_rag.tui.session import Answered, Failed, Piece, Session, SourcesFound, Started, Working


def as_text(text: str) -> Content:
    """Textual reads a string as markup and lets escape sequences through. Documents and answers must do neither."""
    return Content(re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "\ufffd", text.replace("\r", "")))


class Turn(VerticalGroup):
    """A question, its answer so far, and then its sources."""

    def __init__(self, question: str) -> None:
        self._text = ""
        self._answer = Static(classes="answer")
        super().__init__(Static(as_text(question), classes="question"), self._answer)

    def extend(self, piece: str) -> None:
        self._text += piece
        self._answer.update(as_text(self._text))


class ChatApp(App[None]):
    TITLE = "edge-rag"
    AUTO_FOCUS = "Input"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop"),
        Binding("pageup", "scroll(-1)", "Earlier", priority=True),
        Binding("pagedown", "scroll(1)", "Later", priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
        Binding("ctrl+c", "quit", show=False),
    ]
    CSS = """
    #conversation { padding: 0 1; }
    #status { height: 1; padding: 0 1; color: $text-muted; text-wrap: nowrap; text-overflow: ellipsis; }
    Turn { margin-top: 1; }
    .question { text-style: bold; color: $text-accent; }
    .answer { margin-bottom: 1; }
    .notice { color: $text-warning; }
    .error { color: $text-error; }
    Turn Collapsible { border: none; padding: 0; background: transparent; }
    Turn CollapsibleTitle { padding: 0; color: $text-muted; }
    """

    def __init__(
        self, library: Path | None = None, paths: Sequence[Path] = (), model_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self._session = Session(library, paths, model_options or {})
        self._turn: Turn | None = None  # the one being answered
        self._summary = ""
        self._conversation = VerticalScroll(id="conversation", can_focus=False)
        self._status = Static("Starting…", id="status")
        self._input = Input(placeholder="Ask a question of your documents", select_on_focus=False)

    def compose(self) -> ComposeResult:
        yield from (self._conversation, self._status, self._input, Footer())

    def on_mount(self) -> None:
        self.run_worker(lambda: self._session.serve(self.post_message), thread=True)

    def on_unmount(self) -> None:
        self._session.close()

    def action_stop(self) -> None:
        self._session.stop_answer()

    def action_scroll(self, pages: int) -> None:
        self._conversation.scroll_relative(y=pages * self._conversation.size.height, animate=False)

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        if self._turn is not None:
            self.notify("Wait for this answer, or press Esc to stop it.")
        elif event.value.strip():
            self._turn = Turn(event.value)
            self._input.clear()
            await self._conversation.mount(self._turn)
            self._conversation.anchor()
            self._session.ask(event.value)

    def on_working(self, event: Working) -> None:
        progress = event.progress
        if progress.stage == "notice":
            self._remark(progress.message, "notice")
        else:
            share = f"{progress.done / progress.total:4.0%} " if progress.total else ""
            self._status.update(as_text(share + progress.message))

    def on_started(self, event: Started) -> None:
        self._summary = event.summary
        self._status.update(as_text(self._summary))

    async def on_sources_found(self, event: SourcesFound) -> None:
        assert self._turn is not None
        for number, source in enumerate(event.sources, 1):
            title = " · ".join(filter(None, (f"[{number}] {Path(source.path).name}", source.location)))
            passage = Static(as_text(f"{source.path}\n\n{source.text}"))
            await self._turn.mount(Collapsible(passage, title=as_text(title)))  # type: ignore[arg-type]

    def on_piece(self, event: Piece) -> None:
        assert self._turn is not None
        self._turn.extend(event.text)
        self._status.update("Answering…")

    def on_answered(self, event: Answered) -> None:
        answer, self._turn = event.answer, None
        for notice in answer.notices + ("Stopped.",) * (answer.stop_reason == "cancelled"):
            self._remark(notice, "notice")
        self._status.update(as_text(f"{answer.stats.decode_tokens_per_s:.0f} tokens/s · {self._summary}"))

    def on_failed(self, event: Failed) -> None:
        self._remark(event.reason, "error")
        self._status.update(as_text(self._summary))
        if event.question is not None:
            self._turn = None
            self._input.value = self._input.value or event.question

    def _remark(self, text: str, kind: str) -> None:
        self._conversation.mount(Static(as_text(text), classes=kind))
