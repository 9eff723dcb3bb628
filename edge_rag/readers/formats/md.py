"""Markdown, kept as written and divided at its headings. Its tables are worded as any others, on their own lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise, takewhile

from markdown_it import MarkdownIt

from edge_rag.index import dates
from edge_rag.index.records import Locator
from edge_rag.readers.decoding import open_text
from edge_rag.readers.document import About, Block, Heading, Row, Table, Verbatim
from edge_rag.readers.formats import txt
from edge_rag.readers.source import Source, check_text

# The parser needs about 50 MB for each megabyte, so it is given a few blocks at a time. A larger one is plain text.
_BLOCK_CHARACTERS = 1 << 19
_PARSER = MarkdownIt("commonmark").enable("table").disable(["inline", "text_join"])
_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(?=[\w\"'-]+ *[:=]).*?\n\1[ \t]*$", re.DOTALL | re.MULTILINE)
_EMBEDDED_PICTURE = re.compile(r"data:image/[\w+.-]+;base64,[A-Za-z0-9+/=]+")
_BASE64 = re.compile(r"[A-Za-z0-9+/=]*")
_SETTING = re.compile(r"^(title|date) *[:=] *[\"']?(.*?)[\"']? *$", re.MULTILINE)
_BAR = re.compile(r"(?<!\\)\|")
_BREAK = re.compile(r"<br ?/?>", re.I)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")


def read(source: Source) -> Iterator[Block]:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        yield from _Reader(without_pictures(txt.pieces(text))).blocks()


class _Reader:
    """`_held` is the text that has been taken and not yet given as blocks. It starts on `_line`."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._held, self._line = pieces, next(pieces, ""), 1

    def blocks(self) -> Iterator[Block]:
        if front := _FRONT_MATTER.match(self._held):
            settings = dict(_SETTING.findall(front[0]))
            yield About(settings.get("title", ""), dates.parse(settings.get("date", "")[:10]))
            yield Verbatim(self._take(front.end()), Locator(line=1))
        for piece in self._pieces:
            self._held += piece
            # The last block may go on in the next piece, so it waits for that.
            last = next((token for token in reversed(_PARSER.parse(self._held)) if not token.level and token.map), None)
            if last and last.map and last.map[0]:
                yield from self._parsed(sum(len(line) + 1 for line in self._held.split("\n")[: last.map[0]]))
            elif last and last.type == "table_open":
                yield _table(self._table_lines(), Locator(line=self._line))
                yield Verbatim("\n" * bool(self._held), Locator(line=self._line - 1))
            elif len(self._held) > _BLOCK_CHARACTERS:
                yield from self._parsed(len(self._held))
        yield from self._parsed(len(self._held))

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._line += text.count("\n")
        return text

    def _parsed(self, length: int) -> Iterator[Block]:
        first = self._line
        return blocks(self._take(length), lambda line: Locator(line=first + line))

    def _table_lines(self) -> Iterator[str]:
        while True:
            more = next(self._pieces, "")
            self._held += more
            lines = self._held.split("\n")[: -1 if more else None]
            rows = list(takewhile(lambda line: "|" in line, lines))
            self._take(sum(len(row) + 1 for row in rows))
            yield from rows
            if len(rows) < len(lines) or not more or len(self._held) > _BLOCK_CHARACTERS:
                return


def without_pictures(pieces: Iterable[str]) -> Iterator[str]:
    is_within = False  # A piece may end within a picture.
    for piece in pieces:
        if is_within and (rest := _BASE64.match(piece)):
            piece = piece[rest.end() :]
        if piece:
            is_within = any(match.end() == len(piece) for match in _EMBEDDED_PICTURE.finditer(piece))
            yield _EMBEDDED_PICTURE.sub("", piece)


def blocks(text: str, place_of: Callable[[int], Locator]) -> Iterator[Block]:
    """`place_of` places a line, counted from 0."""
    lines, tokens, done = text.split("\n"), _PARSER.parse(text), 0

    def written(end: int) -> str:
        return "\n".join(lines[done:end]) + "\n" * (done < end < len(lines))

    for token, following in pairwise(tokens):
        if token.level or not token.map or token.type not in ("heading_open", "table_open"):
            continue
        first, end = token.map
        yield Verbatim(written(first), place_of(done))
        done = first
        if token.type == "heading_open":
            yield Heading(following.content, int(token.tag[1]), place_of(first), markup=written(end))
        else:
            # Prose that follows with no blank line is not meant as a row.
            end = next((line for line in range(first + 2, end) if "|" not in lines[line]), end)
            yield _table(iter(lines[first:end]), place_of(first))
            yield Verbatim("\n" * (end < len(lines)), place_of(end - 1))
        done = end
    yield Verbatim(written(len(lines)), place_of(done))


def _table(lines: Iterator[str], place: Locator) -> Table:
    """A table must be written with one row of header. One that has none, or several, leaves blanks in it."""
    header = _row(next(lines), place.line)
    rows = (_row(line, place.line and place.line + count) for count, line in enumerate(lines, 1) if count > 1)
    return Table(chain([header], rows), 1 if all(header.cells) else None, place=place)


def _row(line: str, number: int | None) -> Row:
    texts = [text.strip() for text in _BAR.split(line.strip().removeprefix("|"))]
    texts = texts[:-1] if not texts[-1] else texts
    is_bold = all(_BOLD.fullmatch(text) for text in texts if text)
    cells = [_BREAK.sub("\n", _BOLD.sub(r"\1", text)).replace("\\|", "|") for text in texts]
    return Row(cells, number=number, emphasised=is_bold)
