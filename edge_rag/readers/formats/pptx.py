"""PowerPoint presentations: one section a slide, with its notes."""

from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers import drawing
from edge_rag.readers.outline import one_line
from edge_rag.readers.package import Element, Package, Relation, attribute, name_of
from edge_rag.readers.source import Section, Source

_FURNITURE = {"sldNum", "dt", "sldImg", "hdr"}


def read(source: Source) -> Iterator[Section]:
    package = Package(source)
    main = package.main_part()
    slides = package.relations(main)
    order = package.xml(main).findall("{*}sldIdLst/{*}sldId")
    for number, entry in enumerate(order, 1):
        if attribute(entry, "id") not in slides:
            source.warn(f"its slide {number} is missing")
            continue
        part = slides[attribute(entry, "id")].part
        slide = package.xml(part)
        titles = [drawing.paragraphs(shape) for shape in slide.iter("{*}sp") if _is_title(shape)]
        texts = [*titles, *_texts(slide, package, package.relations(part))]
        for notes in package.related(part, "notesSlide"):
            texts += _texts(package.xml(notes), package, {})
        headings = tuple(one_line(title) for title in titles[:1] if title)
        yield Section("\n\n".join(filter(None, texts)), Locator(slide=number, headings=headings))


def _role(shape: Element) -> str:
    return attribute(shape.find("{*}nvSpPr/{*}nvPr/{*}ph"), "type")


def _is_title(shape: Element) -> bool:
    return _role(shape) in ("title", "ctrTitle")


def _texts(parent: Element, package: Package, relations: dict[str, Relation]) -> Iterator[str]:
    for child in parent:
        match name_of(child):
            case "sp" if not _is_title(child) and _role(child) not in _FURNITURE:
                yield drawing.paragraphs(child)
            case "tbl":
                yield drawing.table(child)
            case "chart" | "relIds":
                yield drawing.linked_text(child, package, relations)
            case "sp" | "Fallback":
                pass
            case _:
                yield from _texts(child, package, relations)
