"""Rich Text Format.

Parsed here because the libraries for it drop footnotes and text boxes, or keep deleted and hidden text.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

from lxml import etree

from edge_rag.readers import equations, inline, numbering, symbols, word, wording
from edge_rag.readers.document import About, Block, Merged, Note, Paragraph, useful_title
from edge_rag.readers.formats import html, txt
from edge_rag.readers.package import Element
from edge_rag.readers.runs import PLAIN, Look, Runs
from edge_rag.readers.source import Source

_TOKEN = re.compile(
    rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|\\'([0-9a-fA-F]{2})|\\(.)|([{}])|([^\\{}\r\n]+)|[\r\n]+|\\", re.DOTALL
)
_CHARACTERS = {"line": "\n", "tab": "\t", "~": " ", "_": "-", "emdash": "—", "endash": "–", "bullet": "•"}
_CHARACTERS |= {"emspace": " ", "enspace": " ", "qmspace": " "}
_CHARACTERS |= {"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”"}
_BEYOND_ASCII = re.compile("[^\x00-\x7f]+")
_HEADING_STYLE = re.compile(r"heading ?([1-9])\b", re.I)
_BEHIND_TEXT = re.compile(rb"\\(shpfblwtxt1|do|background)\b|fBehindDocument}\s*{\\sv 1")
_PARAGRAPH_ENDS = {"par", "sect", "page", "\n", "\r"}
_DROPPED = {"pict", "xe", "tc", "sn", "sv", "shprslt", "nonshppict", "nonesttables", "listtable", "revtbl", "filetbl"}
_DROPPED |= {"mmathPict", "ftnsep", "ftnsepc", "aftnsep", "aftnsepc", "mhtmltag", "pntxta", "pntxtb"}
_MARGINS = {f"{margin}{pages}" for margin in ("header", "footer") for pages in ("", "l", "r", "f")}
_STORIES = {"footnote", "annotation", "shptxt", "dptxbxtext", *_MARGINS}
# Groups whose text is gathered for a purpose, and is not shown as it stands.
_GATHERED = {"fonttbl", "colortbl", "stylesheet", "info", "title", "listtext", "pntext", "atnauthor", "fldinst", "ffl"}
_GATHERED |= {"formfield", "objclass"}
# A group that starts with \* is for readers that know it.
_KNOWN = {*_STORIES, *_GATHERED, "shpinst", "do", "nesttableprops", "moMath", "moMathPara", "htmltag"}
_CODE_PAGES = {0: 1252, 77: 10000, 128: 932, 129: 949, 130: 1361, 134: 936, 136: 950, 161: 1253, 162: 1254}
_CODE_PAGES |= {163: 1258, 177: 1255, 178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250, 255: 437}
_MATH_SETTINGS = {"chr", "begChr", "endChr", "sepChr", "type", "pos"}
_DEFAULT_CHOICE = 25
_DEEPEST = 50


def read(source: Source) -> Iterator[Block]:
    data = source.whole()
    with suppress(UnicodeDecodeError):
        # Scripts write RTF in plain UTF-8, whatever code page they declare.
        data = _BEYOND_ASCII.sub(_escaped, data.decode("utf-8-sig")).encode()
    start = data.find(b"{\\rtf", 0, 64)
    yield from _Parser(data).blocks(start) if start >= 0 else txt.read(source)


def read_mail(data: bytes) -> list[Block]:
    """A message's body as Outlook keeps it, which may be HTML wrapped in RTF."""
    parser = _Parser(data, is_html=b"\\fromhtml" in data[:256])
    blocks = list(parser.blocks(0))
    return blocks if parser.markup is None else html.mail_body(word.joined("".join(parser.markup)).encode(), "utf-8")


def _escaped(run: re.Match[str]) -> str:
    return "{\\uc0" + "".join(f"\\u{unit}" for unit in memoryview(run[0].encode("utf-16")[2:]).cast("H")) + "}"


@dataclass
class _Row:
    """What `trowd` begins."""

    edges: list[int] = field(default_factory=lambda: [0])
    merges: list[Merged | None] = field(default_factory=list)
    next_merge: Merged | None = None
    is_header: bool = False


@dataclass
class _Text:
    """The body, or a note, header or text box, with its unfinished paragraph."""

    depth: int = 0
    story: word.Story = field(default_factory=word.Story)
    fields: word.Fields = field(default_factory=word.Fields)
    runs: Runs = field(default_factory=Runs)
    asides: list[Block] = field(default_factory=list)
    label: str | None = None
    row: _Row = field(default_factory=_Row)
    inner_row: _Row = field(default_factory=_Row)


@dataclass(slots=True)
class _Group:
    """What a closing brace restores. `opens` is the destination that this group itself began."""

    text: _Text
    opens: str = ""
    destination: str = ""
    gathered: list[str] | None = None
    math: Element | None = None
    dropped: bool = False
    look: Look = PLAIN
    deleted: bool = False
    is_tiny: bool = False
    colour: int = 0
    is_marked: bool = False
    font: int | None = None
    is_double_byte: bool = False
    fallback_length: int = 1
    style: int = 0
    level: int = 0
    list_depth: int = 0
    table_depth: int = 0
    is_shaded: bool = False
    is_inner_row: bool = False
    is_not_html: bool = False


class _Parser:
    def __init__(self, data: bytes, is_html: bool = False) -> None:
        self.markup: list[str] | None = [] if is_html else None
        self._data = data
        self._body = _Text()
        self._groups = [_Group(self._body)]
        self._ready: list[Block] = []
        self._margins: set[str] = set()
        self._code_page = 1252
        self._default_font = 0
        self._font_code_pages: dict[int | None, int] = {}
        self._font_names: dict[int | None, str] = {}
        self._heading_styles: dict[int, int] = {}
        self._colours = [0]
        # White text is unseen only if nothing can lie behind it.
        self._is_on_paper = not _BEHIND_TEXT.search(data) and not (b"\\header" in data and b"\\shpbypage" in data)
        self._form: dict[str, int] = {}
        self._choices: list[str] = []
        self._author = self._object_class = ""
        self._bytes = bytearray()
        self._to_skip = 0
        self._starred = False

    def blocks(self, at: int) -> Iterator[Block]:
        while token := _TOKEN.match(self._data, at):
            at = token.end()
            control, number, escape, symbol, brace, literal = token.groups()
            if escape or literal or symbol in (b"\\", b"{", b"}"):
                # Bytes wait for the next control word, since one character may be half escaped and half literal.
                plain = bytes([int(escape, 16)]) if escape else literal or symbol
                if not self._groups[-1].dropped:
                    self._bytes += plain[self._to_skip :]
                self._to_skip = max(0, self._to_skip - len(plain))
            elif control == b"bin":
                at += max(0, int(number or 0))
            elif brace or control or symbol:
                self._decode_bytes()
                self._to_skip = 0
                if brace == b"{":
                    self._groups.append(copy(self._groups[-1]))
                    self._groups[-1].opens = ""
                elif brace:
                    self._close()
                elif not self._groups[-1].dropped:
                    self._control((control or symbol).decode("latin-1"), int(number) if number else None)
                if self._ready:
                    yield from self._ready
                    self._ready.clear()
        self._decode_bytes()
        while len(self._groups) > 1:
            self._close()
        yield from [*self._ready, *self._finish(self._groups[0])]

    def _close(self) -> None:
        if len(self._groups) == 1:
            return
        closed = self._groups.pop()
        outer, name = self._groups[-1], closed.opens
        if len(self._groups) == 1:
            self._end_paragraph(closed, is_last=True)
        if closed.dropped or not name:
            return
        gathered = word.joined("".join(closed.gathered or ())).strip()
        if name in _STORIES:
            self._close_story(closed, outer)
        elif name == "field":
            self._write_worded(outer, outer.text.fields.end())
        elif name == "equation" and closed.math is not None:
            self._write_worded(outer, equations.office_math(closed.math))
        elif name == "object" and self._object_class.startswith("Equation"):
            self._write_worded(outer, equations.UNREAD)
        elif name in ("listtext", "pntext"):
            is_number = any(map(str.isalnum, gathered)) and gathered != "o"
            outer.text.label = gathered if is_number else numbering.bullet(gathered).pattern
        elif name == "fldinst":
            outer.text.fields.add_code(gathered)
            outer.text.fields.separate()
        elif name == "formfield":
            outer.text.fields.set_value(self._form_value())
        elif name == "ffl":
            self._choices.append(gathered)
        elif name == "title":
            self._ready.append(About(useful_title(gathered)))
        elif name == "atnauthor":
            self._author = gathered
        elif name == "objclass":
            self._object_class = gathered

    def _close_story(self, closed: _Group, outer: _Group) -> None:
        blocks = self._finish(closed)
        if closed.opens in _MARGINS:
            if (text := wording.plain(blocks)) not in self._margins:
                self._margins.add(text)
                self._ready.append(Paragraph(text))
        elif outer.deleted or (outer.look.hidden and closed.opens != "annotation"):
            return
        elif closed.opens in ("footnote", "annotation"):
            kind = "footnote" if closed.opens == "footnote" else inline.signed("comment", self._author)
            outer.text.asides.append(Note(wording.plain(blocks), kind))
        else:
            outer.text.asides += blocks

    def _form_value(self) -> str | None:
        choice = self._form.get("ffres", _DEFAULT_CHOICE)
        choice = self._form.get("ffdefres", 0) if choice == _DEFAULT_CHOICE else choice
        if self._form.get("fftype") == 1:
            return inline.ticked(choice == 1)
        return dict(enumerate(self._choices)).get(choice)

    def _control(self, name: str, number: int | None) -> None:
        group = self._groups[-1]
        starred, self._starred = self._starred, name == "*"
        if name in _DROPPED or (starred and name not in _KNOWN) or (name == "htmltag" and self.markup is None):
            group.dropped = True
        elif name.startswith("moMath") or (group.math is not None and name[0] == "m" and number is None):
            self._open_math(group, name[1:])
        elif name in _STORIES and group.text.depth < _DEEPEST:
            group.opens, group.text, group.table_depth, group.level = name, _Text(group.text.depth + 1), 0, 0
            group.gathered, group.destination, group.look = None, name, PLAIN
        elif name in _GATHERED:
            group.opens, group.destination, group.gathered = name, name, []
            if name == "formfield":
                self._form, self._choices = {}, []
        elif name in _CHARACTERS:
            self._write(_CHARACTERS[name], is_typed=False)
        elif name in _PARAGRAPH_ENDS and (self.markup is not None or group.gathered is not None):
            self._write("\n", is_typed=False)
        elif name in _PARAGRAPH_ENDS:
            self._end_paragraph(group)
        elif not (self._set_character(group, name, number) or self._set_table(group, name, number)):
            self._set(group, name, number)

    def _open_math(self, group: _Group, name: str) -> None:
        """The groups of an equation are Office Math's elements, with an "m" before each name."""
        if group.math is None:
            group.opens, group.math = "equation", etree.Element(name)
        elif name not in ("nor", "lit", "aln"):
            group.math = etree.SubElement(group.math, name)

    def _set_character(self, group: _Group, name: str, number: int | None) -> bool:
        is_on = number != 0
        match name:
            case "f":
                group.font = number
            case "plain":
                group.font, group.look, group.colour = None, PLAIN, 0
                group.deleted = group.is_tiny = group.is_marked = group.is_double_byte = False
            case "super" | "sub" | "nosupersub" | "up" | "dn":
                is_moved = is_on and (name in ("super", "sub") or (name != "nosupersub" and (number or 6) >= 4))
                group.look = group.look._replace(shift=is_moved * (1 if name in ("super", "up") else -1))
            case "strike" | "striked":
                group.look = group.look._replace(struck=is_on)
            case "v":
                group.look = group.look._replace(hidden=is_on)
            case "b":
                group.look = group.look._replace(bold=is_on)
            case "deleted" | "mvf":
                group.deleted = is_on
            case "fs":
                group.is_tiny = number is not None and 0 < number <= 2
            case "cf":
                group.colour = number or 0
            case "highlight" | "cb" | "chcbpat":
                group.is_marked = is_on
            case "dbch" | "loch" | "hich":
                group.is_double_byte = name == "dbch"
            case _:
                return False
        return True

    def _set_table(self, group: _Group, name: str, number: int | None) -> bool:
        text = group.text
        row = text.inner_row if group.is_inner_row else text.row
        match name:
            case "cell" | "nestcell":
                depth = 1 if name == "cell" else max(2, group.table_depth)
                self._end_paragraph(group, depth, is_last=True)
                text.story.end_cell(depth)
            case "row" | "nestrow":
                depth = 1 if name == "row" else max(2, group.table_depth)
                text.story.end_row(depth, row.edges, row.merges, row.is_header)
            case "nesttableprops":
                group.is_inner_row = True
            case "trowd" if group.is_inner_row:
                text.inner_row = _Row()
            case "trowd":
                text.row = _Row()
            case "trleft":
                row.edges[0] = number or 0
            case "trhdr":
                row.is_header = True
            case "clmrg" | "clvmrg":
                row.next_merge = Merged.LEFT if name == "clmrg" else Merged.ABOVE
            case "cellx":
                row.edges.append(max(row.edges[-1] + 1, number or 0))
                row.merges.append(row.next_merge)
                row.next_merge = None
            case "intbl":
                group.table_depth = max(1, group.table_depth)
            case "itap":
                group.table_depth = number or 0
            case _:
                return False
        return True

    def _set(self, group: _Group, name: str, number: int | None) -> None:
        match name, number:
            case "u", int():
                self._write(chr(number % 0x10000))
                self._to_skip = group.fallback_length
            case "uc", int():
                group.fallback_length = max(0, number)
            case "field", _:
                group.opens = name
                group.text.fields.begin()
            case "fldrslt", _:
                group.text.fields.separate()
            case "object", _:
                group.opens, self._object_class = name, ""
            case "pard", _:
                group.level = group.table_depth = group.list_depth = group.style = 0
                group.is_shaded = False
            case "s", int():
                group.style = number
            case "outlinelevel", int():
                group.level = (number + 1) % 10
            case "ilvl", int():
                group.list_depth = max(0, number)
            case "cbpat" | "shading", int():
                group.is_shaded |= number > 0
            case "fftype" | "ffres" | "ffdefres", int():
                self._form[name] = number
            case "red" | "green" | "blue", int():
                self._colours[-1] += number
            case "htmlrtf", _:
                group.is_not_html = number != 0
            case "htmltag", _:
                group.is_not_html = False
            case "deff", int():
                self._default_font = number
            case "ansicpg", int():
                self._code_page = number
            case "mac" | "pc" | "pca", _:
                self._code_page = {"mac": 10000, "pc": 437, "pca": 850}[name]
            case "fcharset", int() if number in _CODE_PAGES:
                self._font_code_pages[group.font] = _CODE_PAGES[number]
            case "cpg", int():
                self._font_code_pages[group.font] = number

    def _font(self, group: _Group) -> int:
        return self._default_font if group.font is None else group.font

    def _decode_bytes(self) -> None:
        if not self._bytes:
            return
        group = self._groups[-1]
        page = self._font_code_pages.get(self._font(group), self._code_page)
        is_symbolic = group.destination != "fonttbl" and symbols.is_symbolic(
            self._font_names.get(self._font(group), "")
        )
        text = self._bytes.decode("latin-1" if is_symbolic else _codec(page), "replace")
        # Some programs call every font Western, yet write in the document's code page. A word of accents shows it.
        if page == 1252 and not is_symbolic and (group.is_double_byte or _is_mostly_accents(self._bytes)):
            text = self._bytes.decode(_codec(self._code_page), "replace")
        self._bytes.clear()
        self._write(text)

    def _write(self, text: str, is_typed: bool = True) -> None:
        group = self._groups[-1]
        font = self._font_names.get(self._font(group), "") if is_typed else ""
        if group.destination == "fonttbl":
            self._font_names.setdefault(group.font, text.partition(";")[0].strip())
        elif group.destination == "colortbl":
            self._colours += [0] * text.count(";")
        elif group.destination == "stylesheet":
            if heading := _HEADING_STYLE.match(text.strip()):
                self._heading_styles[group.style] = int(heading[1]) if group.style else 0
        elif group.gathered is not None:
            group.gathered.append(symbols.shown(text, font))
        elif self.markup is not None:
            self.markup += [] if group.is_not_html else [text]
        elif group.math is not None and str(group.math.tag) in _MATH_SETTINGS:
            group.math.set("val", _fit_for_xml(text))
        elif group.math is not None:
            etree.SubElement(group.math, "t").text = _fit_for_xml(text)
        elif not group.text.fields.hides:
            group.text.runs.add(text, self._look(group, font))

    def _write_worded(self, group: _Group, text: str) -> None:
        if group.gathered is None:
            group.text.runs.add_worded(text, self._look(group, ""))

    def _look(self, group: _Group, font: str) -> Look:
        is_white = self._colours[group.colour : group.colour + 1] == [3 * 255]
        is_bare = (
            self._is_on_paper
            and group.text is self._body
            and not (group.is_marked or group.is_shaded or group.table_depth)
        )
        hidden = group.look.hidden or group.deleted or group.is_tiny or (is_white and is_bare)
        return group.look._replace(font=font, hidden=hidden, link=group.text.fields.link)

    def _end_paragraph(self, group: _Group, depth: int | None = None, is_last: bool = False) -> None:
        text = group.text
        if (group.deleted or group.look.hidden) and not is_last:
            text.label = None
            return  # It runs on into the next.
        has_light_type, line = text.runs.has_light_type, word.joined(text.runs.take())
        level = group.level or self._heading_styles.get(group.style, 0)
        if line.strip() or text.asides or not is_last:
            blocks = [numbering.labelled(line, text.label, group.list_depth, level), *text.asides]
            text.story.add(blocks, group.table_depth if depth is None else depth, has_light_type)
        text.label, text.asides = None, []
        if text is self._body:
            # A table is yielded only when it is whole. Until then, blank paragraphs are signs of life.
            self._ready += text.story.take() or [Paragraph("")]

    def _finish(self, group: _Group) -> list[Block]:
        self._end_paragraph(group, is_last=True)
        return group.text.story.finish()


def _is_mostly_accents(data: bytearray) -> bool:
    letters = re.sub(rb"[^A-Za-z\xa1-\xff]", b"", data)
    return sum(byte > 0x7F for byte in letters) * 2 > len(letters) and bool(
        re.search(rb"[\xc0-\xff][\xa1-\xff]", letters)
    )


def _fit_for_xml(text: str) -> str:
    return re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "", text)


def _codec(code_page: int) -> str:
    try:
        return codecs.lookup({10000: "mac_roman", 65001: "utf-8"}.get(code_page, f"cp{code_page}")).name
    except LookupError:
        return "cp1252"
