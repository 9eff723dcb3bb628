"""Pages in, a document's blocks out. A paragraph or a table that a column or a page cuts short goes on in the next."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, repeat

from edge_rag.index.records import Locator
from edge_rag.readers.document import About, Block, Heading, Item, Paragraph
from edge_rag.readers.pdf import layout, margins, marks
from edge_rag.readers.pdf.grid import Grid
from edge_rag.readers.pdf.headings import CAPTION, Bookmark, Headings, printed_at
from edge_rag.readers.pdf.page import UNSPACED, Page, word_count
from edge_rag.readers.pdf.paragraphs import Passage, is_full
from edge_rag.readers.pdf.tables import OpenTable
from edge_rag.readers.pdf.wrapping import Wrapping

# A paragraph that runs on for longer is cut, so that it is not held without end.
_PARAGRAPH_PARTS = 40
# How many pieces may stand between two parts of a paragraph.
_INTERRUPTIONS = 40


def blocks(
    pages: Iterable[Page],
    bookmarks: Mapping[int, list[Bookmark]] | None = None,
    program: str = "",
    needs_title: bool = False,
) -> Iterator[Block]:
    """`bookmarks` are by page number, and `program` is what made the file.

    A document that `needs_title` takes the largest heading of its first page. Each page yields a block, if only a
    blank one, to show that the reader has not hung.
    """
    flow = _Flow(Wrapping(program))
    for page in margins.cleared(map(flow.learn, pages)):
        if page:
            flow.add(page, (bookmarks or {}).get(page.number or 0, []))
            if needs_title and flow.headings.title:
                yield About(flow.headings.title)
            needs_title = False
        flow.done.append(Paragraph(""))
        while flow.done:
            yield flow.done.popleft()
    flow.close()
    yield from flow.done


@dataclass
class _OpenParagraph:
    parts: list[tuple[Passage, int | None]]
    depth: int

    @property
    def last(self) -> Passage:
        return self.parts[-1][0]

    @property
    def last_page(self) -> int | None:
        return self.parts[-1][1]


@dataclass
class _Flow:
    """One paragraph or table is open at a time. What interrupts it, such as a footnote, is held until it closes."""

    wrapping: Wrapping
    headings: Headings = field(default_factory=Headings)
    done: deque[Block] = field(default_factory=deque)
    open: _OpenParagraph | OpenTable | None = None
    held: list[Block] = field(default_factory=list)
    # The last table, and how many lines of text have followed it.
    table: OpenTable | None = None
    lines_since: int = 0
    # Where the open items of a list begin.
    indents: list[float] = field(default_factory=list)

    def learn(self, page: Page) -> Page:
        self.wrapping.learn(page.lines)
        self.headings.learn(page.lines)
        return page

    def add(self, page: Page, bookmarks: list[Bookmark]) -> None:
        pieces, sideways = layout.arranged(page)
        number, place = page.number, Locator(page=page.number)
        if self.open and (number or 0) - (self.open.last_page or 0) > 2:
            self.close()
        texts = [self._text(piece) if isinstance(piece, Passage) else "" for piece in pieces]
        marked = deque(printed_at(bookmarks, texts))
        for index, (piece, text) in enumerate(zip(pieces, texts, strict=True)):
            is_title = False
            while marked and marked[0][0] == index:
                _, bookmark, is_title = marked.popleft()
                self._heading(
                    Heading(text if is_title else bookmark.title, self.headings.of_bookmark(bookmark), place, is_title)
                )
            if isinstance(piece, Grid):
                self._add_grid(piece, number, is_first=not any(isinstance(other, Grid) for other in pieces[:index]))
            elif not is_title:
                self._add_passage(piece, text, number, pieces[index + 1 : index + 1 + _INTERRUPTIONS])
        for _, bookmark, _ in marked:
            self._heading(Heading(bookmark.title, self.headings.of_bookmark(bookmark), place, printed=False))
        for piece in sideways:
            self.held += self._aside(piece, number)
        self.held += page.asides

    def close(self) -> None:
        if isinstance(self.open, OpenTable):
            self.done += self.open.blocks()
        elif self.open:
            self.done.append(self._paragraph(self.open))
        self.done += self.held
        self.open, self.held = None, []

    def _heading(self, heading: Heading) -> None:
        self.close()
        self.done.append(heading)
        self.lines_since += 1
        self.indents = []

    def _add_grid(self, grid: Grid, page: int | None, is_first: bool) -> None:
        if isinstance(self.open, OpenTable) and self.open.extend(grid, page, self.wrapping):
            return
        paragraph = self._unfinished()
        if paragraph and paragraph.last.is_cut_short and self.lines_since > 2:
            self.held += self._aside(grid, page)
            return
        # A table may go on after a long title within it, or after "continued" at the top of a page.
        is_near = self.lines_since <= 2 + is_first
        table = self.table.resumed(grid, page, self.wrapping) if self.table and is_near else None
        self.close()
        self.open = self.table = table or OpenTable.of(grid, page, self.wrapping)
        self.lines_since = 0

    def _add_passage(self, passage: Passage, text: str, page: int | None, later: list[layout.Piece]) -> None:
        if (
            isinstance(self.open, OpenTable)
            and page == self.open.last_page
            and passage.size < 0.93 * self.headings.body_size
            and not passage.bold
            and not any(isinstance(piece, Grid) for piece in later)
        ):
            # A note at the foot of the page, after which the table may go on.
            self.held += self._aside(passage, page)
            return
        self.lines_since += len(passage.lines)
        if paragraph := self._unfinished():
            if self._goes_on(paragraph, passage, page):
                paragraph.parts.append((passage, page))
                return
            is_small = passage.size < 0.93 * paragraph.last.size and not passage.bold
            is_caption = CAPTION.match(text) and paragraph.last.is_cut_short
            if is_small or is_caption or self._is_resumed(paragraph.last, [passage, *later]):
                self.held += self._aside(passage, page)
                return
        if level := self.headings.level(passage, text, later[0] if later and isinstance(later[0], Passage) else None):
            self._heading(Heading(text.replace("\n", " "), level, Locator(page=page)))
            return
        self.close()
        self.open = _OpenParagraph([(passage, page)], self._depth(passage))

    def _unfinished(self) -> _OpenParagraph | None:
        """The open paragraph, if it stops within a sentence."""
        if not isinstance(self.open, _OpenParagraph) or len(self.open.parts) >= _PARAGRAPH_PARTS:
            return None
        lines = self.open.last.lines
        is_prose = (len(lines) > 1 or word_count(lines[0]) > 2) and not (self.open.last.bold and len(lines) < 4)
        return self.open if is_prose and not marks.ends_sentence(lines[-1].text) else None

    def _goes_on(self, paragraph: _OpenParagraph, passage: Passage, page: int | None) -> bool:
        before = paragraph.last
        last, first = before.lines[-1], passage.lines[0]
        has_moved = page != paragraph.last_page or first.top < last.top - last.height / 2
        if not passage.is_set_like(before) or marks.mark_of(first) or CAPTION.match(first.text):
            return False
        if first.text[0].islower():
            return (
                has_moved
                or bool(self.held)
                or (word_count(last) > 4 and first.overlap(last) > 0 and is_full(last, first, before.measure))
            )
        is_long = word_count(last) > (4 if len(before.lines) > 1 else 8) and is_full(last, first, before.measure)
        is_prose = len(passage.lines) > 1 or marks.ends_sentence(first.text) or bool(UNSPACED.match(first.text))
        return has_moved and is_long and is_prose and last.bold == first.bold

    def _is_resumed(self, before: Passage, pieces: list[layout.Piece]) -> bool:
        """Whether a paragraph goes on after some pieces, such as a figure's: in the next prose, or on the next page."""
        if not before.is_cut_short or not 0.85 < before.size / self.headings.body_size < 1.15:
            return False
        for piece in pieces:
            if not isinstance(piece, Passage) or CAPTION.match((first := piece.lines[0]).text) or word_count(first) < 4:
                continue
            if piece.is_set_like(before):
                return first.text[0].islower() and not marks.mark_of(first) and piece is not pieces[0]
            if len(piece.lines) > 2 and piece.size > 0.85 * before.size and not piece.bold:
                return False
        return len(pieces) <= _INTERRUPTIONS and before.lines[-1].words[-1].text.islower()

    def _depth(self, passage: Passage) -> int:
        line = passage.lines[0]
        if not marks.mark_of(line):
            self.indents = [indent for indent in self.indents if indent < line.left]
            return 0
        outer = [indent for indent in self.indents if 0.8 < (line.left - indent) / line.height < 10]
        self.indents = [*outer, line.left]
        return len(outer)

    def _aside(self, piece: layout.Piece, page: int | None) -> Iterable[Block]:
        if isinstance(piece, Grid):
            return OpenTable.of(piece, page, self.wrapping).blocks()
        return [self._paragraph(_OpenParagraph([(piece, page)], 0))]

    def _text(self, passage: Passage) -> str:
        return "".join(self.wrapping.pieces(passage.lines, repeat(passage.measure)))

    def _paragraph(self, paragraph: _OpenParagraph) -> Block:
        placed = [(line, passage.measure, page) for passage, page in paragraph.parts for line in passage.lines]
        lines, measures, pages = (list(column) for column in zip(*placed, strict=True))
        pieces = list(self.wrapping.pieces(lines, measures))
        mark = marks.mark_of(lines[0])
        pieces[0] = pieces[0].removeprefix(mark).lstrip()
        ends = accumulate(map(len, pieces))
        turns = [(end, page) for end, before, page in zip(ends, pages, pages[1:], strict=False) if page != before]
        text, place = "".join(pieces), Locator(page=pages[0])
        if mark:
            return Item(text, "" if marks.is_bullet(mark) and mark != "*" else mark, paragraph.depth, place, turns)
        return Paragraph(text, place, turns)
