"""The pane that shows a cited passage in its surroundings, with the supporting span highlighted."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual import events, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Static

from edge_rag import EdgeRagError
from edge_rag.tui.conversation import Sentence, Source
from edge_rag.tui.session import Passage
from edge_rag.tui.text import inert, one_line, short_path, wrapped
from edge_rag.tui.widgets.blocks import HIGHLIGHT, Evidence, Remark, TurnBlock
from edge_rag.tui.widgets.prompt import Prompt
from edge_rag.tui.widgets.transcript import Block, Transcript

# A line break in the middle of a sentence, made for a page that is wider than the pane.
_HARD_WRAP = re.compile(r"(?<=[^\n]{50})\n(?=[a-z])")
_PASSAGE = "$foreground"


@dataclass(eq=False)
class _PassageBlock(Block):
    passage: Passage
    sentence: Sentence | None

    def lines(self, width: int) -> list[Content]:
        before, text, after = self.passage.before, self.passage.text, self.passage.after
        content = Content.styled(_HARD_WRAP.sub(" ", inert(before + text + after)), "$muted")
        content = content.stylize(_PASSAGE, len(before), len(before) + len(text))
        if cited := self.sentence:
            content = content.stylize(HIGHLIGHT, len(before) + cited.source_start, len(before) + cited.source_end)
        return wrapped(content.rstrip(), width)


class SourcePane(Vertical, can_focus=True):
    """It steps through the evidence of all the `turns`, and has the transcript mark the sentence concerned."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)"),
        Binding("right", "step(1)"),
        Binding("up", "scroll_passage(-1)"),
        Binding("down", "scroll_passage(1)"),
        Binding("enter", "app.command('/open')"),
    ]

    def __init__(
        self, transcript: Transcript, turns: Sequence[TurnBlock], read: Callable[[Source], Awaitable[Passage]]
    ) -> None:
        super().__init__()
        self.block: TurnBlock | None = None  # whose evidence is shown
        self.body = Transcript()
        self._place = Static(id="place")
        self._transcript, self._turns, self._read = transcript, turns, read

    def compose(self) -> ComposeResult:
        self.border_subtitle = "←→ citations · enter open · esc close"
        yield from (self._place, self.body)

    def show(self, block: TurnBlock, evidence: int) -> None:
        self._unmark()
        self.block, block.chosen = block, block.evidence()[evidence]
        self._transcript.redraw(block)
        self._transcript.hold(block, HIGHLIGHT)
        self.display = True
        self.focus()
        self._load(block.turn.sources[block.chosen.source], block.chosen)

    def close(self) -> None:
        if self.block:
            if self.block is self._turns[-1]:
                self._transcript.follow()
            self._unmark()
            self.screen.query_one(Prompt).focus()
            self.display = False

    def on_key(self, event: events.Key) -> None:
        if event.is_printable and event.character:
            self.screen.set_focus(prompt := self.screen.query_one(Prompt))
            prompt.insert(event.character)

    def action_step(self, steps: int) -> None:
        if not (self.block and self.block.chosen):
            return
        evidence = self.block.evidence()
        if 0 <= (following := evidence.index(self.block.chosen) + steps) < len(evidence):
            self.show(self.block, following)
            return
        for block in self._turns[self.block.number :: steps][1:]:
            if block.turn.sources:
                self.show(block, 0 if steps > 0 else -1)
                return

    def action_scroll_passage(self, lines: int) -> None:
        self.body.scroll_relative(y=lines, animate=False)

    def _unmark(self) -> None:
        if block := self.block:
            self.block = block.chosen = None
            self._transcript.redraw(block)

    @work(exclusive=True)
    async def _load(self, source: Source, evidence: Evidence) -> None:
        try:
            block: Block = _PassageBlock(await self._read(source), evidence.sentence)
        except EdgeRagError as error:
            block = Remark(str(error))
        self.border_title = Content(f"[{evidence.source + 1}] ") + one_line(source.name)
        self._place.update(one_line(" · ".join(filter(None, (source.location, short_path(source.path))))))
        self.body.show([block])
        self.body.hold(block, HIGHLIGHT if evidence.sentence else _PASSAGE)
