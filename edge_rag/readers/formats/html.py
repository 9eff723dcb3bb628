"""Web pages, without their scripts and navigation."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from lxml import etree

from edge_rag.readers import outline, superscripts
from edge_rag.readers.decoding import decode
from edge_rag.readers.outline import Block, one_line
from edge_rag.readers.source import Section, Source

_CHARSET = re.compile(rb"""<(?:meta[^>]{0,200}?charset|\?xml[^>]{0,50}?encoding)\s*=\s*["']?([\w:.-]+)""", re.I)
# XHTML allows these, but to an HTML parser they open an element that swallows the rest of the page.
_SELF_CLOSED = re.compile(r"<(script|style|title|textarea|iframe)\b[^<>]*/>", re.I)
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.I)
_INVISIBLE = re.compile(r"display\s*:\s*none", re.I)
_LEVELS = {f"h{level}": level for level in range(1, 7)}
_DROPPED = {"script", "style", "nav", "template", "noscript", "iframe", "select", "annotation", "rt", "rp", "xml"}
_NAVIGATION_ROLES = {"navigation", "search", "menu", "menubar", "toolbar"}
_NAVIGATION_NAMES = {"nav", "navbar", "navigation", "navbox", "breadcrumb", "breadcrumbs", "skip-link"}
_NAVIGATION_NAMES |= {"headerlink", "interlanguage-link", "mw-editsection"}
_LINES = {"li", "tr", "dt", "dd"}
_BLOCKS = {
    *_LEVELS,
    *("address", "article", "aside", "blockquote", "button", "caption", "center", "details", "div", "dl", "fieldset"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "legend", "main", "ol", "p", "pre", "section"),
    *("summary", "table", "text", "textarea", "ul"),
}


def read(source: Source) -> Iterator[Section]:
    page = parse(source.whole(), source.charset)
    # A page that is drawn by its scripts has only a title.
    yield from outline.sections(page.blocks or [Block(page.title)], page.title)


def parse(data: bytes, declared: str | None = None) -> "Page":
    if not declared and (match := _CHARSET.search(data, 0, 1 << 14)):
        declared = match[1].decode()
    markup = _END_OF_PAGE.sub("", _SELF_CLOSED.sub("", decode(data, declared)))
    page = Page()
    # Events rather than a tree: libxml2 stops building one, silently, where unclosed tags nest too deep.
    parser = etree.HTMLParser(target=page, huge_tree=True)  # type: ignore[call-overload]
    parser.feed(markup.replace("\0", "") or " ")
    parser.close()
    return page


class Page:
    """Collects the title and blocks from a parser's events."""

    def __init__(self) -> None:
        self.title = ""
        self.blocks: list[Block] = []
        self._pieces: list[str] = []
        self._open: Counter[str] = Counter()
        self._dropped_depth = 0
        # Blocks of nothing but links, outside the main text: menus, if the page turns out to have a main text.
        self._menus: set[int] = set()
        self._has_own_words = False
        self._level = 0
        self._in_title = False

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        if self._dropped_depth or _is_dropped(tag, attributes) or (tag == "title" and self.title):
            self._dropped_depth += 1
            return
        self._boundary(tag)
        self._in_title = tag == "title"
        self._level = _LEVELS.get(tag, self._level)
        self._open[tag] += 1
        if tag == "br":
            self._pieces.append("\n")
        elif tag in ("td", "th"):
            self._pieces.append(" | ")

    def end(self, tag: str) -> None:
        if self._dropped_depth:
            self._dropped_depth -= 1
            return
        self._boundary(tag)
        self._in_title = False
        self._level = 0 if tag in _LEVELS else self._level
        self._open[tag] -= 1

    def data(self, text: str) -> None:
        if self._dropped_depth:
            return
        if self._in_title:
            self.title += text
            return
        self._has_own_words |= not self._open["a"] and any(map(str.isalnum, text))
        if self._open["sup"]:
            text = superscripts.marked(text)
        if self._open["pre"]:
            self._pieces.append(text)
        elif text.strip() or (self._pieces and self._pieces[-1] != "\n"):
            self._pieces.append(text.replace("\n", " "))

    def close(self) -> None:
        self._end_block()
        if "main" in self._open or "article" in self._open:
            self.blocks = [block for index, block in enumerate(self.blocks) if index not in self._menus]

    def _boundary(self, tag: str) -> None:
        if tag in _LINES:
            if self._pieces and self._pieces[-1] != "\n":
                self._pieces.append("\n")
        elif tag in ("p", "div") and (self._open["td"] or self._open["th"]):
            self.data(" ")
        elif tag in _BLOCKS:
            self._end_block()

    def _end_block(self) -> None:
        text = "".join(self._pieces)
        self._pieces.clear()
        if not self._open["pre"]:
            text = "\n".join(one_line(line).removeprefix("| ") for line in text.split("\n"))
        if text.strip():
            if not (self._has_own_words or self._level or self._open["main"] or self._open["article"]):
                self._menus.add(len(self.blocks))
            self.blocks.append(Block(text.strip("\n"), self._level))
        self._has_own_words = False


def _is_dropped(tag: str, attributes: Mapping[str, str]) -> bool:
    if tag in _DROPPED:
        return True
    if not attributes or tag in ("html", "body", "main") or tag in _LEVELS:
        return False
    names = f"{attributes.get('class', '')} {attributes.get('id', '')}".split()
    return (
        attributes.get("hidden", "until-found") != "until-found"
        or attributes.get("role") in _NAVIGATION_ROLES
        # A <section id="navigation"> is a chapter of that name.
        or (tag not in ("section", "article") and not _NAVIGATION_NAMES.isdisjoint(names))
        or _INVISIBLE.search(attributes.get("style", "")) is not None
    )
