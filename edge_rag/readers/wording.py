"""Blocks in, sections of text out: one for each run of blocks that share a place and headings."""

import datetime
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

from edge_rag.index.records import Locator, RowSpan
from edge_rag.readers import inline, tables
from edge_rag.readers.cleaning import clean
from edge_rag.readers.document import (
    NOWHERE,
    About,
    Block,
    Field,
    Heading,
    Item,
    Note,
    Paragraph,
    Part,
    Table,
    Verbatim,
)
from edge_rag.readers.source import Section

# A long section is yielded in pieces of about this size.
_PIECE_CHARACTERS = 1 << 17
_TITLE_CHARACTERS = 300
_HEADING_CHARACTERS = 200
# Blank rows are kept as blank lines, so that lines count rows. After more than these, another section begins.
_MOST_BLANK_ROWS = 50
_SENTENCE_END = re.compile(r"""[.!?][)"'”’]?\s+(?![a-z0-9])|[。！？।؟][」』”）]?|\n""")
_DEFAULT_SHEET_NAME = re.compile(r"(sheet|tabelle|feuille?|hoja|foglio|planilha|blad|лист) ?\d*", re.I)


def sections(blocks: Iterable[Block]) -> Iterator[Section]:
    return _Writer(NOWHERE, About(), count(1)).write(blocks)


def plain(blocks: Iterable[Block]) -> str:
    """Blocks as one text, for where only text can stand: in a cell or a note."""
    texts = (section.text if section.continues else f"\n{section.text}" for section in sections(blocks))
    return "".join(texts)[1:].replace("\n\n", "\n")


class _Writer:
    """Words one document or part. A heading with nothing under it opens the next section, and is no passage alone."""

    def __init__(self, outer: Locator, about: About, table_numbers: Iterator[int]) -> None:
        self._outer, self._about, self._table_numbers = outer, about, table_numbers
        self._headings: dict[int, str] = {}  # those above the current place, by level
        self._place = NOWHERE
        self._texts: list[str] = []
        self._rows: list[RowSpan] = []
        self._length = 0
        self._continues = self._has_body = self._was_tight = False
        self._number = 0  # of the line or row on which the text ends

    def write(self, blocks: Iterable[Block]) -> Iterator[Section]:
        for block in blocks:
            yield from self._block(block)
        yield from self._finish(is_last=True)

    def _block(self, block: Block) -> Iterator[Section]:
        match block:
            case About(title, date):
                day = date.date() if isinstance(date, datetime.datetime) else date
                self._about = About(_label(title) or self._about.title, day or self._about.date)
            case Part():
                yield from self._finish()
                outer = _within(self._outer, replace(block.place, headings=tuple(self._headings.values())))
                yield from _Writer(outer, self._about, self._table_numbers).write(block.blocks)
            case Heading():
                if self._has_body:
                    yield from self._finish()
                if block.printed:
                    yield from self._add(block.markup or block.text, block.place, is_body=False)
                self._headings = {level: text for level, text in self._headings.items() if level < block.level}
                self._headings |= {block.level: name} if (name := _label(block.text)[:_HEADING_CHARACTERS]) else {}
            case Paragraph():
                yield from self._by_page("", block)
            case Item():
                yield from self._by_page(f"{'  ' * min(block.depth, 8)}{block.label.strip() or '-'} ", block)
            case Field(label, value):
                shown = inline.ticked(value) if isinstance(value, bool) else value.strip()
                label = inline.one_line(label).rstrip(":： ")
                yield from self._add(f"{label}: {shown}" if label else shown, block.place, is_tight=True)
            case Note():
                yield from self._add(inline.aside(block.kind, block.text), block.place)
            case Verbatim():
                yield from self._add(block.text, block.place)
            case Table():
                yield from self._table(block)

    def _by_page(self, opening: str, block: Paragraph | Item) -> Iterator[Section]:
        """A sentence that crosses a page stays whole, in the section of the page where it starts."""
        text, place, start, is_item = block.text, block.place, 0, isinstance(block, Item)
        if not text.strip():
            return
        for offset, page in block.turns:
            ends = (match.end() for match in _SENTENCE_END.finditer(text, max(start, offset - 4)))
            end = start if start >= offset else next((end for end in ends if end >= offset - 1), len(text))
            yield from self._add(opening + text[start:end], place, is_item)
            if text[offset:end].strip():
                self._place = replace(self._place, last_page=page)
            opening, place, start = "", replace(place, page=page), end
        yield from self._add(opening + text[start:], place, is_item)

    def _table(self, table: Table) -> Iterator[Section]:
        place = table.place
        is_numbered = place.row is not None or place.line is not None
        if not is_numbered:
            yield from self._add(table.caption, place)
        sheet = _label(place.sheet or "")
        self._was_tight = False
        for text, number, page, span, title in tables.lines(table, self._table_numbers):
            if page is not None and page != place.page:
                place = replace(place, page=page)
            opening = f"[{sheet}] " if sheet and title is not None else ""
            if place.row is not None and title is not None:
                yield from self._finish()
                names = ("" if _DEFAULT_SHEET_NAME.fullmatch(sheet) else sheet, _label(table.caption), title)
                place = replace(place, headings=tuple(dict.fromkeys(filter(None, names))))
            if not is_numbered:
                yield from self._add(opening + text, place, is_tight=True, is_clean=True)
            elif title is None and number - self._number in range(_MOST_BLANK_ROWS):
                yield from self._append("\n" * (number - self._number) + text)
            else:
                at = replace(place, line=number) if place.row is None else replace(place, row=number)
                yield from self._add(opening + text, at, is_clean=True)
            if span:
                self._rows.append(RowSpan(span.table, self._length - len(text), self._length, *span[3:]))
        self._was_tight = False

    def _add(
        self, text: str, place: Locator, is_tight: bool = False, *, is_body: bool = True, is_clean: bool = False
    ) -> Iterator[Section]:
        """Tight blocks follow each other without a blank line. Those with a line or row are put on it."""
        text = text if is_clean else clean(text)
        number = place.line or place.row
        is_blank = not text or text.isspace()
        if is_blank and not (number and text):
            return
        own = self._place
        is_near = not number or number - self._number in range(_MOST_BLANK_ROWS)
        if self._texts and not (is_near and _unnumbered(place) == _unnumbered(own)):
            # Headings alone go on to the next place, but not to the next page, nor where lines are counted.
            if self._has_body or place.page != own.page or number or own.line or own.row:
                yield from self._finish()
            else:
                self._place = place
        if not self._texts:
            self._place, self._number, gap = place, number or 0, ""
        elif number:
            gap = "\n" * (number - self._number)
        else:
            gap = "\n" if is_tight and self._was_tight else "\n\n"
        yield from self._append(gap + (text if number or is_clean else text.rstrip()))
        self._has_body |= is_body and not is_blank
        self._was_tight = is_tight

    def _append(self, text: str) -> Iterator[Section]:
        if self._length > _PIECE_CHARACTERS:
            yield self._take()
            self._continues = True
        self._texts.append(text)
        self._length += len(text)
        self._number += text.count("\n")

    def _finish(self, is_last: bool = False) -> Iterator[Section]:
        """The line break before another section lies between the two."""
        if self._texts:
            self._texts[-1] = self._texts[-1] if is_last else self._texts[-1].removesuffix("\n")
            if (section := self._take()).continues or section.text.strip():
                yield section
        self._continues = self._has_body = False

    def _take(self) -> Section:
        place = _within(self._outer, replace(self._place, headings=(*self._headings.values(), *self._place.headings)))
        section = Section("".join(self._texts), place, self._about.title, self._about.date, self._rows, self._continues)
        self._texts, self._rows, self._length = [], [], 0
        return section


def _label(text: str) -> str:
    return inline.one_line(clean(text))[:_TITLE_CHARACTERS]


def _unnumbered(place: Locator) -> tuple[object, ...]:
    return place.page, place.slide, place.sheet, place.id, place.part, place.headings, not place.line, not place.row


def _within(outer: Locator, inner: Locator) -> Locator:
    sheet, id = inner.sheet or outer.sheet, inner.id or outer.id
    return replace(
        inner,
        page=inner.page or outer.page,
        slide=inner.slide or outer.slide,
        sheet=sheet and clean(sheet),
        id=id and clean(id),
        headings=outer.headings + inner.headings,
        part=clean(", ".join(filter(None, [outer.part, inner.part]))) or None,
    )
