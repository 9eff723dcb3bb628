"""OpenDocument texts and presentations. A note or frame follows its paragraph."""

import re
from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers import outline, superscripts
from edge_rag.readers.outline import Block
from edge_rag.readers.package import Element, Package, attribute, name_of
from edge_rag.readers.source import Section, Source

_CHARACTERS = {"s": " ", "tab": "\t", "line-break": "\n"}
_DROPPED = {"tracked-changes", "note-citation", "ruby-text", "page-number", "forms"}
_NOTES = {"note": "footnote", "annotation": "comment"}
_DRAWING = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
_SPACES = re.compile(r"[ \t\r\n]+")
_RAISED = re.compile("super|[1-9]")


def read(source: Source) -> Iterator[Section]:
    package = Package(source)
    content = package.xml("content.xml")
    _mark_superscripts(content)
    if slides := content.findall(f"{{*}}body/*/{_DRAWING}page"):
        for number, slide in enumerate(slides, 1):
            yield Section(outline.joined(_blocks(slide)), Locator(slide=number))
        return
    pages = package.xml("styles.xml").iter("{*}master-page") if "styles.xml" in package else ()
    margins = dict.fromkeys(outline.joined(_blocks(page)) for page in pages)
    yield from outline.sections([*map(Block, margins), *_blocks(content)], package.title())


def _mark_superscripts(content: Element) -> None:
    raised = {
        attribute(properties.getparent(), "name")
        for properties in content.iter("{*}text-properties")
        if _RAISED.match(attribute(properties, "text-position"))
    }
    for span in content.iter("{*}span"):
        if span.text and attribute(span, "style-name") in raised:
            span.text = superscripts.marked(span.text)


def _blocks(parent: Element) -> Iterator[Block]:
    for child in parent:
        name = name_of(child)
        if name in ("p", "h"):
            asides: list[str] = []
            text = "".join(_runs(child, asides)).strip()
            yield Block(text, int(attribute(child, "outline-level") or 1) if name == "h" else 0)
            yield from map(Block, asides)
        elif name == "table":
            rows = (row for row in child.iter("{*}table-row") if next(row.iterancestors("{*}table")) is child)
            yield Block(outline.table((outline.joined(_blocks(cell)) for cell in row) for row in rows))
        elif name not in _DROPPED:
            yield from _blocks(child)


def _runs(parent: Element, asides: list[str]) -> Iterator[str]:
    yield _SPACES.sub(" ", parent.text or "")
    for child in parent:
        name = name_of(child)
        if name in _CHARACTERS:
            yield _CHARACTERS[name]
        elif name in _NOTES:
            asides.append(f"[{_NOTES[name]}: {outline.joined(_blocks(child))}]")
        elif str(child.tag).startswith(_DRAWING):
            asides.append(outline.joined(_blocks(child)))
        elif name not in _DROPPED:
            yield from _runs(child, asides)
        yield _SPACES.sub(" ", child.tail or "")
