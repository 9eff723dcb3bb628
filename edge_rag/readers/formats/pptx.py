"""PowerPoint presentations: each slide in reading order, with its notes and comments."""

import posixpath
from collections.abc import Iterator
from functools import cache

from edge_rag.readers import compound, drawing, inline, slides
from edge_rag.readers.document import Block, Note, Paragraph, Part
from edge_rag.readers.package import Element, Package, attribute, children, integer, is_on, name_of
from edge_rag.readers.source import Source

_FURNITURE = {"sldNum", "sldImg", "hdr"}
_BODIES = {"", "body", "obj"}


def read(source: Source) -> Iterator[Block]:
    return _Deck(source).parts()


class _Deck:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._package = Package(source)
        self._main = self._package.main_part()
        self._template = cache(self._package.xml)
        lists = self._package.related(self._main, "commentAuthors", "authors")
        self._authors = {one.get("id"): one.get("name", "") for part in lists for one in self._package.xml(part)}

    def parts(self) -> Iterator[Part]:
        relations = self._package.relations(self._main)
        for number, entry in enumerate(self._package.xml(self._main).iterfind("{*}sldIdLst/{*}sldId"), 1):
            if relation := relations.get(attribute(entry, "id")):
                yield self._slide(number, relation.part)
            else:
                self._source.warn(f"its slide {number} is missing")

    def _slide(self, number: int, part: str) -> Part:
        package, root = self._package, self._package.xml(part)
        layouts = list(package.related(part, "slideLayout"))
        masters = [master for layout in layouts for master in package.related(layout, "slideMaster")]
        templates = [self._template(template) for template in (*layouts[:1], *masters[:1])]
        shapes = list(self._shapes(root, part, package.links(part), templates))
        notes = (
            block
            for page in package.related(part, "notesSlide")
            for shape in self._shapes(package.xml(page), page, package.links(page), [])
            for block in shape.blocks
        )
        return slides.slide(number, shapes, notes, self._comments(part), not is_on(root.get("show", "1")))

    def _comments(self, part: str) -> Iterator[Note]:
        for listing in self._package.related(part, "comments"):
            for comment in self._package.xml(listing).iter("{*}cm", "{*}reply"):
                for body in comment.iterchildren("{*}text", "{*}txBody"):
                    author = self._authors.get(comment.get("authorId"), "")
                    yield Note(drawing.paragraphs(body) or body.text or "", inline.signed("comment", author))

    def _shapes(
        self, parent: Element, part: str, links: dict[str, str], templates: list[Element]
    ) -> Iterator[slides.Shape]:
        for child in children(parent):
            name = name_of(child)
            if is_on(attribute(child.find("*/{*}cNvPr"), "hidden")) and name in ("sp", "grpSp", "graphicFrame"):
                continue
            if name == "sp" and not _is_furniture(child):
                models = list(_models(child, templates))
                styles = [style for model in models for style in model.iterfind("{*}txBody/{*}lstStyle")]
                if _placeholder(child) is not None and _role(child) in _BODIES:
                    styles += [style for master in templates for style in master.iterfind("*/{*}bodyStyle")]
                blocks = list(drawing.text_blocks(child, links, styles))
                yield slides.Shape(blocks, _bounds(child, *models), _role(child) in ("title", "ctrTitle"))
            elif name == "graphicFrame":
                yield slides.Shape(list(self._frame(child, part, links)), _bounds(child))
            elif name == "grpSp":
                group = slides.grouped(self._shapes(child, part, links, templates))
                yield slides.Shape(group.blocks, _bounds(child))
            elif name in ("cSld", "spTree"):
                yield from self._shapes(child, part, links, templates)

    def _frame(self, frame: Element, part: str, links: dict[str, str]) -> Iterator[Block]:
        for content in (content for data in frame.iterfind("*/{*}graphicData") for content in children(data)):
            if name_of(content) == "tbl":
                yield from drawing.table(content, links)
            elif name_of(content) in ("chart", "relIds"):
                yield from drawing.graphic(content, self._package, part)
            elif name_of(content) == "oleObj" and (
                found := self._package.relations(part).get(attribute(content, "id"))
            ):
                shown = compound.embedded(self._source, posixpath.basename(found.part), self._package.data(found.part))
                yield Paragraph(shown) if isinstance(shown, str) else shown


def _placeholder(shape: Element) -> Element | None:
    return shape.find("{*}nvSpPr/{*}nvPr/{*}ph")


def _role(shape: Element) -> str:
    return attribute(_placeholder(shape), "type")


def _is_furniture(shape: Element) -> bool:
    """A date is kept if it was typed. One that is a field shows the day on which the file is opened."""
    return _role(shape) in _FURNITURE or (_role(shape) == "dt" and shape.find(".//{*}fld") is not None)


def _models(shape: Element, templates: list[Element]) -> Iterator[Element]:
    """The shapes of the layout and the master from which a placeholder takes its place and its bullets."""
    if (own := _placeholder(shape)) is None:
        return
    for template in templates:
        others = [other for other in template.iter("{*}sp") if _placeholder(other) is not None]
        if name_of(template) == "sldLayout":
            alike = (other for other in others if attribute(_placeholder(other), "idx") == own.get("idx", ""))
        else:
            alike = (other for other in others if _role(other) == (_role(shape) or "body"))
        if (model := next(alike, None)) is not None:
            yield model


def _bounds(*shapes: Element) -> tuple[int, int, int, int]:
    """The place of the first of the shapes that has one."""
    for shape in shapes:
        for place in (*shape.iterfind("{*}xfrm"), *shape.iterfind("*/{*}xfrm")):
            left, top = (integer(attribute(place.find("{*}off"), name), 0) for name in "xy")
            width, height = (integer(attribute(place.find("{*}ext"), name), 0) for name in ("cx", "cy"))
            return left, top, left + width, top + height
    return 0, 0, 0, 0
