"""Markdown, kept as written and divided at its headings."""

import re
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt

from edge_rag.index.records import Locator
from edge_rag.readers.decoding import text_of
from edge_rag.readers.formats import txt
from edge_rag.readers.limits import MB
from edge_rag.readers.outline import HeadingPath
from edge_rag.readers.source import Section, Source

# The parser needs about a second and 50 MB for each megabyte. Larger files are read as plain text.
_PARSED_BYTES = 10 * MB
_PARSER = MarkdownIt("commonmark").disable(["inline", "text_join"])
_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(?=[\w\"'-]+ *[:=]).*?\n\1[ \t]*$", re.DOTALL | re.MULTILINE)
_EMBEDDED_PICTURE = re.compile(r"data:image/[\w+.-]+;base64,[A-Za-z0-9+/=]+")
_TITLE = re.compile(r"^title *[:=] *[\"']?(.*?)[\"']? *$", re.MULTILINE)


def read(source: Source) -> Iterator[Section]:
    if source.size > _PARSED_BYTES:
        yield from txt.read(source)
        return
    text = without_pictures(text_of(source))
    front = match[0] if (match := _FRONT_MATTER.match(text)) else ""
    title = match[1] if (match := _TITLE.search(front)) else ""
    lines = text.split("\n")
    path = HeadingPath()
    start = body_start = 0
    for first, end, level, heading in headings("\n" * front.count("\n") + text[len(front) :]):
        if any(line.strip() for line in lines[body_start:first]):
            yield Section("\n".join(lines[start:first]), Locator(line=start + 1, headings=path.names), title)
            start = first
        path.enter(level, heading)
        body_start = end
    yield Section("\n".join(lines[start:]), Locator(line=start + 1, headings=path.names), title)


def without_pictures(text: str) -> str:
    return _EMBEDDED_PICTURE.sub("", text)


def headings(text: str) -> Iterator[tuple[int, int, int, str]]:
    """Each heading's range of lines, level and text."""
    for opening, content in pairwise(_PARSER.parse(text)):
        if opening.type == "heading_open" and opening.level == 0 and opening.map:
            yield opening.map[0], opening.map[1], int(opening.tag[1]), content.content
