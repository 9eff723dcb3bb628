"""Paragraphs and headings in, one section a heading out."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edge_rag.index.records import Locator
from edge_rag.readers.source import Section

_HEADING_CHARACTERS = 200
_PROGRAM_TITLE = re.compile(r"\.[a-z]{2,4}$|^Microsoft \w+ - |^(untitled|document|word document)\W*\d*$", re.I)


class Block(NamedTuple):
    """A paragraph or a table; or, with a level from 1 up, a heading."""

    text: str
    level: int = 0


class HeadingPath:
    """The headings above the current place in a document."""

    def __init__(self) -> None:
        self._open: dict[int, str] = {}

    def enter(self, level: int, heading: str) -> None:
        self._open = {above: text for above, text in self._open.items() if above < level}
        if heading.strip():
            self._open[level] = one_line(heading)[:_HEADING_CHARACTERS]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._open.values())


def one_line(text: str) -> str:
    return " ".join(text.split())


def useful_title(title: str) -> str:
    """A title from metadata, unless it is what a program put there."""
    return "" if _PROGRAM_TITLE.search(title) else one_line(title)


def table(rows: Iterable[Iterable[str]]) -> str:
    """A table within a document: one line a row."""
    lines = (" | ".join(map(one_line, row)) for row in rows)
    return "\n".join(line for line in lines if line.strip(" |"))


def joined(blocks: Iterable[Block]) -> str:
    return "\n".join(block.text for block in blocks if block.text.strip())


def sections(blocks: Iterable[Block], title: str = "") -> Iterator[Section]:
    """A heading with nothing under it opens the next section, so that it is never a passage alone."""
    path = HeadingPath()
    texts: list[str] = []
    has_body = False
    for text, level in blocks:
        if not text.strip():
            continue
        if has_body and level:
            yield Section("\n\n".join(texts), Locator(headings=path.names), title)
            texts, has_body = [], False
        if level:
            path.enter(level, text)
        else:
            has_body = True
        texts.append(text.rstrip())
    if texts:
        yield Section("\n\n".join(texts), Locator(headings=path.names), title)
