"""EPUB books, in the order of their spine."""

from collections.abc import Iterator

from edge_rag.readers import outline
from edge_rag.readers.formats import html
from edge_rag.readers.package import Package, attribute
from edge_rag.readers.source import Section, Source, Unreadable


def read(source: Source) -> Iterator[Section]:
    book = Package(source)
    index = attribute(book.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    contents = book.xml(index)
    files = {item.get("id"): book.resolve(index, item.get("href", "")) for item in contents.iter("{*}item")}
    chapters = [files[item.get("idref")] for item in contents.iter("{*}itemref") if item.get("idref") in files]
    if "META-INF/encryption.xml" in book:
        references = book.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        if any(book.resolve("", reference.get("URI", "")) in chapters for reference in references):
            raise Unreadable("is encrypted with DRM")

    def blocks() -> Iterator[outline.Block]:
        for chapter in chapters:
            if chapter in book:
                yield from html.parse(book.data(chapter)).blocks
            else:
                source.warn(f"its chapter {chapter} is missing")

    yield from outline.sections(blocks(), contents.findtext(".//{*}title") or "")
