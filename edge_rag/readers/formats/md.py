"""Markdown, kept as written and divided at its headings. Its tables are worded as any others, on their own lines."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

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
# A piece may end within a picture.
_EMBEDDED_PICTURE = re.compile(r"data:image/[\w+.-]+;base64,[A-Za-z0-9+/=]+")
_BASE64 = re.compile(r"[A-Za-z0-9+/=]*")
_SETTING = re.compile(r"^(title|date) *[:=] *[\"']?(.*?)[\"']? *$", re.MULTILINE)
_BAR = re.compile(r"(?<!\\)\|")
_BREAK = re.compile(r"<br ?/?>", re.I)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")


def read(source: Source) -> Iterator[Block]:
    with open_text(source.stream, source.charset) as text:
        check_text(source.size)
        line, held, header = 1, "", list[str]()
        for number, piece in enumerate(without_pictures(txt.pieces(text))):
            if not number and (front := _FRONT_MATTER.match(piece)):
                settings = dict(_SETTING.findall(front[0]))
                yield About(settings.get("title", ""), dates.parse(settings.get("date", "")[:10]))
                yield Verbatim(front[0], Locator(line=1))
                line, piece = line + front[0].count("\n"), piece[front.end() :]
            if len(held := held + piece) < _BLOCK_CHARACTERS // 8:
                continue
            # The last block may go on in the next piece, so it waits for that.
            lines = held.split("\n")
            tokens = _PARSER.parse("\n".join(header + lines))
            last = next((token for token in reversed(tokens) if token.level == 0 and token.map), None)
            end = max(last.map[0] - len(header), 0) if last and last.map else 0
            if end or len(held) > _BLOCK_CHARACTERS:
                done = "\n".join([*lines[:end], ""]) if end else held
                yield from blocks(done, _from_line(line), header)
                # So may a table that was too long to wait.
                header = [] if end or not last or last.type != "table_open" else header or lines[:2]
                line, held = line + done.count("\n"), held[len(done) :]
        yield from blocks(held, _from_line(line), header)


def _from_line(first: int) -> Callable[[int], Locator]:
    return lambda line: Locator(line=first + line)


def without_pictures(pieces: Iterable[str]) -> Iterator[str]:
    is_within = False
    for piece in pieces:
        if is_within and (rest := _BASE64.match(piece)):
            piece = piece[rest.end() :]
        if piece:
            is_within = any(match.end() == len(piece) for match in _EMBEDDED_PICTURE.finditer(piece))
            yield _EMBEDDED_PICTURE.sub("", piece)


def blocks(text: str, place_of: Callable[[int], Locator], header: Sequence[str] = ()) -> Iterator[Block]:
    """`place_of` places a line, counted from 0. `header` is that of a table which began before the text."""
    lines = [*header, *text.split("\n")]
    tokens: list[Token] = _PARSER.parse("\n".join(lines))
    done = len(header)

    def written(end: int) -> str:
        return "\n".join(lines[done:end]) + "\n" * (done < end < len(lines))

    for index, token in enumerate(tokens):
        if token.level or not token.map or token.type not in ("heading_open", "table_open"):
            continue
        first, end = token.map
        yield Verbatim(written(first), place_of(done - len(header)))
        done, place = first, place_of(first - len(header))
        if token.type == "heading_open":
            yield Heading(tokens[index + 1].content, int(token.tag[1]), place, markup=written(end))
        else:
            rows = [_row(lines[at], place_of(at - len(header)).line) for at in range(first, end) if at != first + 1]
            # A table must have a header, so one that has none, or several, is written with blanks in it.
            yield Table(rows, 1 if all(rows[0].cells) else None, place=place)
            yield Verbatim("\n" * (end < len(lines)), place_of(end - 1 - len(header)))
        done = end
    yield Verbatim(written(len(lines)), place_of(done - len(header)))


def _row(line: str, number: int | None) -> Row:
    texts = [text.strip() for text in _BAR.split(line.strip().removeprefix("|"))]
    texts = texts[:-1] if not texts[-1] else texts
    is_bold = all(_BOLD.fullmatch(text) for text in texts if text)
    cells = [_BREAK.sub("\n", _BOLD.sub(r"\1", text)).replace("\\|", "|") for text in texts]
    return Row(cells, number=number, emphasised=is_bold)
