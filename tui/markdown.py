"""An answer's Markdown as lines, with marks that are placed by offsets into its source.

Links, images, HTML and entities are left as they were written: an answer may repeat them from a document, and they
must neither act nor hide anything. So each run of text is a substring of the source, which is how it finds its marks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, zip_longest

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from textual.content import Content

from edge_rag.tui.text import inert, plain, wrapped

_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code_inline": "$code"}
_BLANK = Content()


@dataclass(frozen=True)
class Mark:
    """The span `start:end` of the source is drawn in `style`, and `label` follows it."""

    start: int
    end: int
    style: str
    label: Content


def markdown_lines(source: str, width: int, marks: Sequence[Mark] = ()) -> list[Content]:
    try:
        return _Layout(inert(source), marks).lines(width)
    except RecursionError:  # emphasis within emphasis, hundreds deep
        return wrapped(plain(source), width)


@cache
def _parser() -> MarkdownIt:
    blocks = ["blockquote", "code", "fence", "heading", "hr", "list", "table"]
    inlines = ["backticks", "emphasis", "escape", "newline", "strikethrough"]
    return MarkdownIt("zero").enable(blocks + inlines).disable("text_join")


class _Layout:
    def __init__(self, source: str, marks: Sequence[Mark]) -> None:
        self._source, self._marks = source, marks
        self._line_starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
        self._position = 0  # in the source, after the last run that was found
        # A label follows its span's last drawn character. They are kept last first, and popped as they are placed.
        ends = [len(source[: mark.end].rstrip(" \t\n*_`~|")) for mark in marks]
        self._labels = sorted(zip(ends, (mark.label for mark in marks), strict=True), key=lambda pair: pair[0])[::-1]

    def lines(self, width: int) -> list[Content]:
        lines = self._blocks(SyntaxTreeNode(_parser().parse(self._source)).children, width)
        if self._labels:
            lines += wrapped(_BLANK.join(label for _, label in reversed(self._labels)), width)
        return lines

    def _blocks(self, nodes: Sequence[SyntaxTreeNode], width: int) -> list[Content]:
        lines: list[Content] = []
        for node in nodes:
            if lines and not (node.previous_sibling and node.previous_sibling.hidden):  # hidden: in a tight list
                lines.append(_BLANK)
            lines += self._block(node, width)
        return lines

    def _block(self, node: SyntaxTreeNode, width: int) -> list[Content]:
        if node.map:
            self._position = max(self._position, self._line_starts[node.map[0] + (node.type == "fence")])
        match node.type:
            case "heading":
                return wrapped(self._inline(node).stylize_before("bold $primary"), width)
            case "bullet_list" | "ordered_list":
                return list(self._list(node, width))
            case "blockquote":
                return [Content.styled("▎ ", "$faint") + line for line in self._blocks(node.children, width - 2)]
            case "fence" | "code_block":
                code = Content("\n").join(map(self._run, node.content.rstrip("\n").split("\n")))
                return [
                    line.truncate(width, pad=True).stylize_before("on $surface") for line in wrapped(code, width, " ")
                ]
            case "hr":
                return [Content.styled("─" * width, "$faint")]
            case "table":
                return list(self._table(node, width))
        return wrapped(self._inline(node), width)

    def _list(self, node: SyntaxTreeNode, width: int) -> Iterator[Content]:
        for item in node.children:
            bullet = Content.styled(f"{item.info}. " if item.info else "• ", "$primary")
            for number, line in enumerate(self._blocks(item.children, width - len(bullet)) or [_BLANK]):
                yield (" " * len(bullet) if number else bullet) + line

    def _table(self, node: SyntaxTreeNode, width: int) -> Iterator[Content]:
        rows = [[self._inline(cell) for cell in row.children] for part in node.children for row in part.children]
        widths = [max(2, *(cell.cell_length for cell in column)) for column in zip(*rows, strict=True)]
        room = width - 2 * (len(widths) - 1)
        if room < 4 * len(widths):  # too many columns to stand side by side
            for row in rows:
                yield from wrapped(Content.styled(" │ ", "$faint").join(row), width)
            return
        widest = max(limit for limit in range(4, width + 1) if sum(min(each, limit) for each in widths) <= room)
        widths = [min(each, widest) for each in widths]
        for number, row in enumerate(rows):
            for parts in zip_longest(*map(wrapped, row, widths), fillvalue=_BLANK):
                line = Content("  ").join(
                    part.truncate(each, pad=True) for part, each in zip(parts, widths, strict=True)
                )
                yield line if number else line.stylize("bold")
            if not number:
                yield Content.styled("  ".join("─" * each for each in widths), "$faint")

    def _inline(self, node: SyntaxTreeNode) -> Content:
        if node.type in ("softbreak", "hardbreak"):
            return Content("\n")
        content = _BLANK.join(map(self._inline, node.children)) if node.children else self._run(node.content)
        return content.stylize_before(_INLINE_STYLES[node.type]) if node.type in _INLINE_STYLES else content

    def _run(self, text: str) -> Content:
        content, start = Content(text), self._source.find(text, self._position)
        if start < 0 or not text:  # the parser changed it, as it does with a line break inside `code`
            return content
        self._position = end = start + len(text)
        for mark in self._marks:
            if mark.style and mark.start < end and start < mark.end:
                content = content.stylize(mark.style, max(mark.start - start, 0), mark.end - start)
        parts, done = [], 0
        while self._labels and self._labels[-1][0] <= end:
            offset, label = self._labels.pop()
            cut = max(offset - start, 0)
            parts += [content[done:cut], label]
            done = cut
        return _BLANK.join([*parts, content[done:]]) if parts else content
