"""EPUB books, in the order of their spine."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from edge_rag.readers.document import About, Block
from edge_rag.readers.formats import html
from edge_rag.readers.package import Package, attribute
from edge_rag.readers.source import Source, Unreadable


def read(source: Source) -> Iterator[Block]:
    book = Package(source)
    index = attribute(book.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    contents = book.xml(index)
    files = {item.get("id"): book.resolve(index, item.get("href", "")) for item in contents.iter("{*}item")}
    chapters = [files[item.get("idref")] for item in contents.iter("{*}itemref") if item.get("idref") in files]
    if "META-INF/encryption.xml" in book:
        references = book.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        if not {book.resolve("", reference.get("URI", "")) for reference in references}.isdisjoint(chapters):
            raise Unreadable("is encrypted with DRM")

    published = None
    with suppress(ValueError):
        published = datetime.date.fromisoformat((contents.findtext(".//{*}date") or "").strip()[:10])
    yield About(contents.findtext(".//{*}title") or "", published)
    for chapter in chapters:
        if chapter in book:
            yield from html.fragment(book.data(chapter), sheet_at=partial(_sheet, book, chapter))
        else:
            source.warn(f"its chapter {chapter} is missing")


def _sheet(book: Package, chapter: str, link: str) -> str:
    part = book.resolve(chapter, link)
    return book.data(part).decode(errors="replace") if part in book else ""
