"""Word documents, as they read with all changes accepted. A note or text box follows its paragraph."""

import re
from collections.abc import Iterator

from edge_rag.readers import drawing, outline, read_attachment, superscripts
from edge_rag.readers.numbering import Numbering
from edge_rag.readers.outline import Block
from edge_rag.readers.package import Element, Package, attribute, name_of
from edge_rag.readers.source import Section, Source

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_DROPPED = {"del", "moveFrom", "pPr", "rPr", "sdtPr", "rt"}
_HEADING_STYLE = re.compile(r"heading ?([1-9])", re.I)


def read(source: Source) -> Iterator[Section]:
    package = Package(source)
    yield from outline.sections(_Document(source, package).blocks(), package.title())


class _Document:
    def __init__(self, source: Source, package: Package) -> None:
        self._source = source
        self._package = package
        self._main = package.main_part()
        self._relations = package.relations(self._main)
        self._styles = {attribute(style, "styleId"): style for style in self._children_of("styles")}
        self._numbering = Numbering(list(self._children_of("numbering")))
        self._notes = {
            (f"{name_of(note)}Reference", attribute(note, "id")): note
            for note in self._children_of("footnotes", "endnotes", "comments")
        }

    def blocks(self) -> Iterator[Block]:
        margins = (self._package.xml(part) for part in self._package.related(self._main, "header", "footer"))
        yield from map(Block, dict.fromkeys(outline.joined(self._blocks(margin)) for margin in margins))
        yield from self._blocks(self._package.xml(self._main))

    def _children_of(self, *kinds: str) -> Iterator[Element]:
        for part in self._package.related(self._main, *kinds):
            yield from self._package.xml(part)

    def _blocks(self, parent: Element) -> Iterator[Block]:
        for child in _children(parent):
            match name_of(child):
                case "p":
                    yield from self._paragraph(child)
                case "tbl":
                    rows = (row for row in _within(child, "tr") if row.find("{*}trPr/{*}del") is None)
                    cells = ([outline.joined(self._blocks(cell)) for cell in _within(row, "tc")] for row in rows)
                    yield Block(outline.table(cells))
                case "altChunk" if relation := self._relations.get(attribute(child, "id")):
                    embedded = read_attachment(self._source, relation.part, self._package.data(relation.part))
                    yield from (Block(section.text) for section in embedded)
                case _:
                    yield from self._blocks(child)

    def _paragraph(self, paragraph: Element) -> Iterator[Block]:
        asides: list[str] = []
        text = "".join(self._runs(paragraph, asides))
        if text.strip():
            formats = list(self._formats(paragraph))
            yield Block(self._numbering.next_label(formats) + text, _level(formats))
        yield from map(Block, asides)

    def _runs(self, parent: Element, asides: list[str]) -> Iterator[str]:
        for child in _children(parent):
            name = name_of(child)
            if name == "t":
                is_raised = attribute(parent.find("{*}rPr/{*}vertAlign"), "val") == "superscript"
                yield superscripts.marked(child.text or "") if is_raised else child.text or ""
            elif name in _CHARACTERS:
                yield _CHARACTERS[name]
            elif name == "txbxContent":
                asides.append(outline.joined(self._blocks(child)))
            elif name in ("chart", "relIds"):
                asides.append(drawing.linked_text(child, self._package, self._relations))
            elif name.endswith("Reference"):
                if (note := self._notes.pop((name, attribute(child, "id")), None)) is not None:
                    asides.append(f"[{name_of(note)}: {outline.joined(self._blocks(note)).strip()}]")
            else:
                yield from self._runs(child, asides)

    def _formats(self, paragraph: Element) -> Iterator[Element]:
        """The paragraph, its style, and the styles on which that is based."""
        yield paragraph
        name = attribute(paragraph.find("{*}pPr/{*}pStyle"), "val")
        seen = set()
        while name in self._styles and name not in seen:
            seen.add(name)
            yield self._styles[name]
            name = attribute(self._styles[name].find("{*}basedOn"), "val")


def _level(formats: list[Element]) -> int:
    for holder in formats:
        if (depth := attribute(holder.find("{*}pPr/{*}outlineLvl"), "val")).isdecimal():
            return (int(depth) + 1) % 10  # Outline level 9 is body text.
        if match := _HEADING_STYLE.fullmatch(attribute(holder.find("{*}name"), "val")):
            return int(match[1])
    return 0


def _children(parent: Element) -> Iterator[Element]:
    """Without deletions, and with one of the forms that a drawing is stored in."""
    for child in parent:
        if name_of(child) == "AlternateContent":
            with_text = [form for form in child if form.find(".//{*}t") is not None]
            yield from (with_text or list(child))[:1]
        elif name_of(child) not in _DROPPED:
            yield child


def _within(parent: Element, name: str) -> Iterator[Element]:
    """The nearest descendants of that name: content controls may wrap rows and cells."""
    for child in _children(parent):
        yield from [child] if name_of(child) == name else _within(child, name)
