"""What Word's formats share: fields, and paragraphs that say how deep they lie in tables."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from edge_rag.readers import block_tables, symbols
from edge_rag.readers.document import Block, Merged

_LINK = re.compile(r'\s*HYPERLINK\s+(?:"([^"]*)"|([^\s"\\]+))(?:.*?\\l\s+"([^"]*)")?', re.I)
_SYMBOL = re.compile(r'\s*SYMBOL\s+(\d{1,5})(?:.*?\\f\s+"?([^"\\]+))?', re.I)
_FRACTION = re.compile(r"\s*EQ\s+\\f\s*\(([^(),;]*)[,;]([^(),;]*)\)\s*", re.I)
_DEEPEST = 100


def joined(text: str) -> str:
    """Characters beyond U+FFFF are stored as two surrogates."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass
class _Field:
    """`link` and `is_in_code` hold what the fields around it say too."""

    link: str
    is_in_code: bool
    code: list[str] = field(default_factory=list)
    is_separated: bool = False
    value: str | None = None


class Fields:
    """The fields that are open. Each has a code, which is not shown, and then perhaps a result, which is."""

    def __init__(self) -> None:
        self._open: list[_Field] = []

    @property
    def hides(self) -> bool:
        """Whether the text at this point is a code, or a result that a value stands in for."""
        if not self._open:
            return False
        last = self._open[-1]
        return last.is_in_code or not last.is_separated or last.value is not None

    @property
    def link(self) -> str:
        return self._open[-1].link if self._open else ""

    @property
    def code(self) -> str:
        """How the innermost field's code begins."""
        return "".join(self._open[-1].code[:20]) if self._open else ""

    def begin(self) -> None:
        self._open.append(_Field(self.link, self.hides))

    def add_code(self, text: str) -> None:
        if self._open and not self._open[-1].is_separated:
            self._open[-1].code.append(text)

    def set_value(self, value: str | None) -> None:
        """The state of a box or a list in a form."""
        if self._open and value is not None:
            self._open[-1].value = value

    def separate(self) -> None:
        if not self._open or (last := self._open[-1]).is_separated:
            return
        last.is_separated, code = True, "".join(last.code)
        if link := _LINK.match(code):
            last.link = (link[1] or link[2] or "") + (f"#{link[3]}" if link[3] else "")
        elif symbol := _SYMBOL.match(code):
            last.value = symbols.shown(chr(int(symbol[1])), symbol[2] or "")
        elif fraction := _FRACTION.fullmatch(code):
            terms = (term if term.isalnum() else f"({term})" for term in map(str.strip, fraction.groups()))
            last.value = f" {'/'.join(terms)}"
        elif code.lstrip().upper().startswith("EQ "):
            last.value = code.strip()[3:]

    def end(self) -> str:
        """What the field shows, if that is not its result."""
        self.separate()
        last = self._open.pop() if self._open else None
        return last.value or "" if last and not last.is_in_code else ""


@dataclass
class _OpenTable:
    rows: list[tuple[Sequence[int], block_tables.Line]] = field(default_factory=list)
    cells: list[list[Block]] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    has_light_type: bool = False


class Story:
    """Gathers paragraphs into tables. DOC and RTF mark only the ends of cells and rows, each with its depth."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._tables: list[_OpenTable] = []

    def add(self, blocks: Iterable[Block], depth: int, has_light_type: bool = False) -> None:
        self._go_to(depth)
        (self._tables[-1].blocks if self._tables else self._blocks).extend(blocks)
        if self._tables:
            self._tables[-1].has_light_type |= has_light_type

    def end_cell(self, depth: int) -> None:
        self._go_to(max(1, depth))
        table = self._tables[-1]
        table.cells.append(table.blocks)
        table.blocks = []

    def end_row(self, depth: int, edges: Sequence[int], merges: Sequence[Merged | None], is_header: bool) -> None:
        """`edges` run from the row's left end to its right end. `merges` has an entry for each cell."""
        self._go_to(max(1, depth))
        table = self._tables[-1]
        boxes = [
            merges[at] or block_tables.Box(blocks) if at < len(merges) else block_tables.Box(blocks)
            for at, blocks in enumerate(table.cells)
        ]
        edges = [*edges, *islice(count(max(edges, default=0) + 1000, 1000), len(boxes) + 1)][: len(boxes) + 1]
        if boxes:
            table.rows.append((edges, block_tables.Line(boxes, is_header, not table.has_light_type)))
        table.cells, table.has_light_type = [], False

    def take(self) -> list[Block]:
        """The blocks that are complete, which are then forgotten."""
        blocks, self._blocks = self._blocks, []
        return blocks

    def finish(self) -> list[Block]:
        self._go_to(0)
        return self.take()

    def _go_to(self, depth: int) -> None:
        depth = max(0, min(depth, _DEEPEST))
        while len(self._tables) > depth:
            self.end_row(len(self._tables), (), (), False)
            table = self._tables.pop()
            outer = self._tables[-1].blocks if self._tables else self._blocks
            outer += [*block_tables.table(block_tables.aligned(table.rows)), *table.blocks]
        self._tables += [_OpenTable() for _ in range(depth - len(self._tables))]
