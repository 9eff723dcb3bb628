"""Rich Text Format.

Parsed here because striprtf, the usual library, drops footnotes and text boxes and keeps deleted text.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from edge_rag.readers import outline, superscripts
from edge_rag.readers.formats import txt
from edge_rag.readers.outline import Block
from edge_rag.readers.source import Section, Source

_TOKEN = re.compile(
    rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|\\'([0-9a-fA-F]{2})|\\(.)|([{}])|([^\\{}\r\n]+)|[\r\n]+|\\", re.DOTALL
)
_CHARACTERS = {
    "line": "\n",
    "tab": "\t",
    "cell": " | ",
    "nestcell": " | ",
    "nestrow": "\n",
    "~": " ",
    "_": "-",
    "emdash": "—",
    "endash": "–",
    "bullet": "•",
    "emspace": " ",
    "enspace": " ",
    "qmspace": " ",
    "lquote": "‘",
    "rquote": "’",
    "ldblquote": "“",
    "rdblquote": "”",
}
_BEYOND_ASCII = re.compile("[^\x00-\x7f]+")
_PARAGRAPH_ENDS = {"par", "sect", "page", "row", "\n", "\r"}
_DROPPED = {"fonttbl", "colortbl", "stylesheet", "info", "pict", "fldinst", "xe", "tc", "sn", "sv", "shprslt"}
_DROPPED |= {"nonshppict", "nonesttables", "listtable", "revtbl", "filetbl"}
_ASIDES = {"footnote": "[footnote: {}]", "annotation": "[comment: {}]", "shptxt": "{}", "dptxbxtext": "{}"}
# A group that starts with \* is for readers that know it. These hold text.
_KNOWN = {*_ASIDES, "shpinst", "do", "nesttableprops"}
_CODE_PAGES = {77: 10000, 128: 932, 129: 949, 130: 1361, 134: 936, 136: 950, 161: 1253, 162: 1254, 163: 1258}
_CODE_PAGES |= {177: 1255, 178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250, 255: 437}


def read(source: Source) -> Iterator[Section]:
    data = source.whole()
    with suppress(UnicodeDecodeError):
        # Scripts write RTF in plain UTF-8, whatever code page they declare.
        data = _BEYOND_ASCII.sub(_escaped, data.decode("utf-8-sig")).encode()
    start = data.find(b"{\\rtf", 0, 64)
    yield from outline.sections(_Parser().blocks(data, start)) if start >= 0 else txt.read(source)


def _escaped(run: re.Match[str]) -> str:
    return "{\\uc0" + "".join(f"\\u{unit}" for unit in memoryview(run[0].encode("utf-16")[2:]).cast("H")) + "}"


@dataclass
class _Group:
    """What a closing brace restores."""

    text: list[str] = field(default_factory=list)
    aside: str | None = None
    dropped: bool = False
    deleted: bool = False
    raised: bool = False
    font: int | None = None
    fallback_length: int = 1
    level: int = 0
    in_table: bool = False


class _Parser:
    def __init__(self) -> None:
        self._groups = [_Group()]
        self._body = self._groups[0].text
        self._blocks: list[Block] = []
        self._asides: list[Block] = []
        self._code_page = 1252
        self._default_font = 0
        self._font_code_pages: dict[int | None, int] = {}
        self._bytes = bytearray()
        self._to_skip = 0
        self._starred = False

    def blocks(self, data: bytes, at: int) -> Iterator[Block]:
        while token := _TOKEN.match(data, at):
            at = token.end()
            word, number, escape, symbol, brace, literal = token.groups()
            if escape or literal or symbol in (b"\\", b"{", b"}"):
                # Bytes wait for the next control word, since one character may be half escaped and half literal.
                plain = bytes([int(escape, 16)]) if escape else literal or symbol
                if not self._groups[-1].dropped:
                    self._bytes += plain[self._to_skip :]
                self._to_skip = max(0, self._to_skip - len(plain))
            elif word == b"bin":
                at += max(0, int(number or 0))
            elif brace or word or symbol:
                self._decode_bytes()
                self._to_skip = 0
                if brace:
                    self._brace(brace)
                else:
                    self._control((word or symbol).decode("latin-1"), int(number) if number else None)
                yield from self._blocks
                self._blocks.clear()
        self._decode_bytes()
        self._end_paragraph()
        yield from self._blocks

    def _brace(self, brace: bytes) -> None:
        if brace == b"{":
            self._groups.append(replace(self._groups[-1], aside=None))
        elif len(self._groups) > 1 and (closed := self._groups.pop()).aside and (text := _take(closed.text)):
            self._asides.append(Block(closed.aside.format(text)))

    def _control(self, word: str, number: int | None) -> None:
        group = self._groups[-1]
        starred, self._starred = self._starred, word == "*"
        if word in _DROPPED or (starred and word not in _KNOWN):
            group.dropped = True
        elif word in _ASIDES:
            group.text, group.aside = [], _ASIDES[word]
        elif word in _CHARACTERS:
            self._write(_CHARACTERS[word])
        elif word in _PARAGRAPH_ENDS:
            if group.text is not self._body or (group.in_table and word == "par"):
                self._write(" ")
            elif not group.dropped:
                self._end_paragraph()
        else:
            self._set(group, word, number)

    def _set(self, group: _Group, word: str, number: int | None) -> None:
        match word, number:
            case "u", int():
                self._write(chr(number % 0x10000))
                self._to_skip = group.fallback_length
            case "uc", int():
                group.fallback_length = max(0, number)
            case "f", _:
                group.font = number
            case "plain", _:
                group.font, group.deleted, group.raised = None, False, False
            case "super" | "sub" | "nosupersub", _:
                group.raised = word == "super" and number != 0
            case "deleted", _:
                group.deleted = number != 0
            case "pard", _:
                group.level, group.in_table = 0, False
            case "intbl", _:
                group.in_table = True
            case "outlinelevel", int():
                group.level = (number + 1) % 10
            case "deff", int():
                self._default_font = number
            case "ansicpg", int():
                self._code_page = number
            case "mac", _:
                self._code_page = 10000
            case "fcharset", int() if number in _CODE_PAGES:
                self._font_code_pages[group.font] = _CODE_PAGES[number]

    def _decode_bytes(self) -> None:
        if self._bytes:
            font = self._groups[-1].font
            page = self._font_code_pages.get(self._default_font if font is None else font, self._code_page)
            self._write(self._bytes.decode(_codec(page), "replace"))
            self._bytes.clear()

    def _write(self, text: str) -> None:
        group = self._groups[-1]
        if not group.dropped and not group.deleted:
            group.text.append(superscripts.marked(text) if group.raised else text)

    def _end_paragraph(self) -> None:
        self._blocks += [Block(_take(self._body), self._groups[-1].level), *self._asides]
        self._asides.clear()


def _take(pieces: list[str]) -> str:
    """Empties the list. Characters beyond U+FFFF arrive as two surrogates, which are joined here."""
    text = "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    pieces.clear()
    return text.strip().removesuffix(" |")


def _codec(code_page: int) -> str:
    try:
        return codecs.lookup({10000: "mac_roman", 65001: "utf-8"}.get(code_page, f"cp{code_page}")).name
    except LookupError:
        return "cp1252"
