"""The conversation, drawn a line at a time.

A widget for each turn would make a long conversation slow to open, scroll and resize. Here a block is laid out only
when it comes into view, and has an estimated height until then.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from textual import events
from textual.content import Content
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip
from textual.visual import Visual


class Block(ABC):
    @abstractmethod
    def lines(self, width: int) -> list[Content]: ...

    def estimated_height(self, width: int) -> int:
        return 3


class Transcript(ScrollView, can_focus=False):
    ALLOW_SELECT = True

    def __init__(self) -> None:
        super().__init__()
        self.auto_links = False  # links have the styles that their blocks give them
        self.blocks: list[Block] = []
        self._laid_out: dict[Block, list[Content]] = {}
        self._heights: list[int] = []
        self._tops = [0]  # each block's first line, and then the height of them all
        self._strips: dict[int, Strip] = {}  # by line, for as long as no block changes
        self._text_width = 0
        self._is_following = True  # the view stays at the end as lines are added
        self._held: tuple[Block, str] | None = None
        self._is_placing = False

    def show(self, blocks: Sequence[Block]) -> None:
        """Replace everything, and go to the end."""
        self.blocks = list(blocks)
        self._is_following, self._held = True, None
        self._lay_out_afresh()

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        self._heights.append(block.estimated_height(self._width()))
        self._place()

    def discard(self, block: Block) -> None:
        if block in self.blocks:
            self.show([other for other in self.blocks if other is not block])

    def redraw(self, block: Block) -> None:
        self._laid_out.pop(block, None)
        self._place()

    def follow(self) -> None:
        self._is_following, self._held = True, None
        self._place()

    def hold(self, block: Block, style: str) -> None:
        """Keep the block's first line that has this style in view, through any resizing, until the user scrolls."""
        self._is_following, self._held = False, (block, style)
        self._place()

    def on_resize(self) -> None:
        if self._width() == self._text_width:
            self._place()
        else:
            self._lay_out_afresh()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        self.styles.pointer = "pointer" if "@click" in event.style.meta else "default"

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips.clear()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if not self._is_placing:
            self._is_following, self._held = new_value >= self.max_scroll_y, None
            if old_value - self.size.height <= new_value < old_value:
                # Lines that were in view move by just the step taken, whatever the blocks above them turn out to be.
                index, offset = self._at(round(old_value))
                self._place((index, offset - round(old_value) + round(new_value)))
            else:
                self._place()

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        if y >= self._tops[-1]:
            return Strip.blank(self.size.width, self.rich_style)
        if y not in self._strips:
            line = self._line(y)
            if span := self.text_selection and self.text_selection.get_span(y):
                line = line.stylize("on $chosen", span[0], None if span[1] < 0 else span[1])
            strips = Visual.to_strips(self, line, self.size.width, 1, self.visual_style, apply_selection=False)
            self._strips[y] = strips[0].adjust_cell_length(self.size.width, self.rich_style).apply_offsets(0, y)
        return self._strips[y]

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        first = selection.start.y if selection.start else 0
        last = min(selection.end.y + 1 if selection.end else self._tops[-1], self._tops[-1])
        return selection.extract("\n" * first + "\n".join(self._line(y).plain for y in range(first, last))), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self._strips.clear()
        self.refresh()

    def _width(self) -> int:
        return max(self.size.width - 2, 12)  # less the scrollbar and a gap

    def _at(self, y: int) -> tuple[int, int]:
        """The block that holds a line, and the line's number within it."""
        index = max(min(bisect_right(self._tops, y), len(self._tops) - 1) - 1, 0)
        return index, y - self._tops[index]

    def _line(self, y: int) -> Content:
        index, offset = self._at(y)
        lines = self._lines_of(index)
        return lines[offset] if offset < len(lines) else Content()

    def _lines_of(self, index: int) -> list[Content]:
        block = self.blocks[index]
        if block not in self._laid_out:
            self._laid_out[block] = block.lines(self._width())
            self._heights[index] = len(self._laid_out[block])
        return self._laid_out[block]

    def _lay_out_afresh(self) -> None:
        self._text_width = self._width()
        self._laid_out.clear()
        self._heights = [block.estimated_height(self._text_width) for block in self.blocks]
        self._place()

    def _place(self, anchor: tuple[int, int] | None = None) -> None:
        """Lay out what is in view, and scroll so that it starts `offset` lines into the block `index`."""
        height = self.size.height
        index, offset = anchor or self._at(self.scroll_offset.y)
        if self._is_following:
            index, offset = len(self.blocks), -height
        elif self._held:
            index = self.blocks.index(self._held[0])
            lines = self._lines_of(index)
            styled = [y for y, line in enumerate(lines) if any(span.style == self._held[1] for span in line.spans)] or [
                0
            ]
            # From the block's top if that shows all the styled lines; else they go in the middle.
            offset = 0 if styled[-1] < height else styled[0] - max(height - len(styled), 0) // 2
        while offset < 0 and index > 0:
            index -= 1
            offset += len(self._lines_of(index))
        filled = -max(offset, 0)
        for following in range(index, len(self.blocks)):
            if filled >= height:
                break
            filled += len(self._lines_of(following))
        while filled < height and index > 0:  # the end has been reached, so the view starts earlier
            index -= 1
            added = len(self._lines_of(index))
            filled, offset = filled + added, offset + added
        self._tops = [0, *accumulate(self._heights)]
        self._strips.clear()
        self._is_placing = True
        self.virtual_size = Size(0, self._tops[-1])
        self.scroll_target_y = self.scroll_y = self._tops[index] + offset
        self._is_placing = False
        self.refresh()
