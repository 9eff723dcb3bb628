"""Blocks in, sections of text out: one for each run of blocks that share a place and headings."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from edge_rag.index.records import Locator
from edge_rag.readers import inline, tables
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
from edge_rag.readers.outline import HeadingPath
from edge_rag.readers.source import Section

_SENTENCE_END = re.compile(r"""[.!?][)"'”’]?\s+(?![a-z0-9])|[。！？।؟][」』”）]?|\n""")


def sections(blocks: Iterable[Block], outer: Locator = NOWHERE, title: str = "") -> Iterator[Section]:
    """A heading with nothing under it opens the next section, so that it is never a passage alone."""
    path = HeadingPath()
    texts: list[str] = []
    place, has_body, was_tight = NOWHERE, False, False

    def finished() -> Iterator[Section]:
        nonlocal has_body
        if texts:
            yield Section("".join(texts), _within(outer, replace(place, headings=path.names)), title)
        texts.clear()
        has_body = False

    for block in blocks:
        if isinstance(block, Section):
            yield from finished()
            yield Section(block.text, _within(outer, block.locator), block.title or title)
        elif isinstance(block, About):
            title = block.title or title
        elif isinstance(block, Part):
            yield from finished()
            yield from sections(block.blocks, _within(outer, replace(block.place, headings=path.names)), title)
        else:
            if isinstance(block, Heading):
                if has_body:
                    yield from finished()
                path.enter(block.level, block.text)
            for text, at in _placed(block):
                if not text.strip():
                    continue
                if at != place and (has_body or at.page != place.page):
                    yield from finished()
                is_tight = isinstance(block, Item | Field)
                texts += ["" if not texts else "\n" if is_tight and was_tight else "\n\n", text.rstrip()]
                place, was_tight = at, is_tight
                has_body |= not isinstance(block, Heading)
    yield from finished()


def plain(blocks: Iterable[Block]) -> str:
    """Blocks as one text, for where only text can stand: in a cell or a note."""
    return "\n".join(section.text for section in sections(blocks)).replace("\n\n", "\n")


def _within(outer: Locator, inner: Locator) -> Locator:
    if outer == NOWHERE:
        return inner
    return replace(
        inner,
        page=inner.page or outer.page,
        slide=inner.slide or outer.slide,
        sheet=inner.sheet or outer.sheet,
        id=inner.id or outer.id,
        headings=outer.headings + inner.headings,
        part=", ".join(filter(None, [outer.part, inner.part])) or None,
    )


def _placed(block: Heading | Paragraph | Item | Field | Note | Verbatim | Table) -> Iterator[tuple[str, Locator]]:
    match block:
        case Heading():
            yield block.text if block.printed else "", block.place
        case Paragraph():
            yield from _by_page("", block)
        case Item():
            yield from _by_page(f"{'  ' * min(block.depth, 8)}{block.label.strip() or '-'} ", block)
        case Field(label, value):
            shown = inline.ticked(value) if isinstance(value, bool) else value.strip()
            label = inline.one_line(label).rstrip(":： ")
            yield f"{label}: {shown}".rstrip() if label else shown, block.place
        case Note():
            yield inline.aside(block.kind, block.text), block.place
        case Verbatim():
            yield block.text, block.place
        case Table():
            yield block.caption, block.place
            yield from tables.worded(block)


def _by_page(opening: str, block: Paragraph | Item) -> Iterator[tuple[str, Locator]]:
    """A sentence that crosses a page stays whole, on the page where it starts."""
    text, place, start = block.text, block.place, 0
    if not text.strip():
        return
    for offset, page in block.turns:
        ends = (match.end() for match in _SENTENCE_END.finditer(text, max(start, offset - 4)))
        end = max(start, next((end for end in ends if end >= offset - 1), len(text)))
        yield opening + text[start:end], place
        opening, place, start = "", replace(place, page=page), end
    yield opening + text[start:], place
