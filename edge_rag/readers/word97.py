"""The structures of Word's binary format ([MS-DOC]): its pieces of text, their properties, and its styles and lists.

Text is counted in character positions, which run through the body and then through notes, headers and text boxes.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from edge_rag.readers import numbering
from edge_rag.readers.compound import Storage
from edge_rag.readers.source import ENCRYPTED, Unreadable

# Each property's operand, by the code of the modifier that sets it.
Properties = dict[int, bytes]


class Table(IntEnum):
    """The tables that are read, by their places in the file's header."""

    STYLES = 1
    FOOTNOTE_MARKS = 2
    FOOTNOTES = 3
    COMMENT_MARKS = 4
    COMMENTS = 5
    MARGINS = 11
    CHARACTER_PAGES = 12
    PARAGRAPH_PAGES = 13
    FONTS = 15
    PIECES = 33
    AUTHORS = 36
    SHAPES = 40
    MARGIN_SHAPES = 41
    ENDNOTE_MARKS = 46
    ENDNOTES = 47
    TEXT_BOXES = 56
    MARGIN_TEXT_BOXES = 58
    LISTS = 73
    LIST_USES = 74


class Sprm(IntEnum):
    """The modifiers that are read."""

    DELETED = 0x0800
    HAS_DATA = 0x0806
    IS_OBJECT = 0x080A
    BOLD = 0x0835
    STRUCK = 0x0837
    HIDDEN = 0x083C
    SPECIAL = 0x0855
    HIGHLIGHT = 0x2A0C
    OLD_COLOUR = 0x2A42
    SCRIPT = 0x2A48
    TWICE_STRUCK = 0x2A53
    POSITION = 0x4845
    OLD_SHADING = 0x4866
    CHARACTER_STYLE = 0x4A30
    SIZE = 0x4A43
    FONT = 0x4A4F
    COLOUR = 0x6870
    LOCATION = 0x6A03
    SYMBOL = 0x6A09
    SHADING = 0xCA71
    IN_TABLE = 0x2416
    ENDS_ROW = 0x2417
    ENDS_INNER_CELL = 0x244B
    ENDS_INNER_ROW = 0x244C
    LIST_DEPTH = 0x260A
    OUTLINE_LEVEL = 0x2640
    OLD_PARAGRAPH_SHADING = 0x442D
    STYLE = 0x4600
    LIST = 0x460B
    TABLE_PROPERTIES = 0x646B
    MORE_PROPERTIES = 0x6646
    TABLE_DEPTH = 0x6649
    PARAGRAPH_SHADING = 0xC64D
    IS_HEADER_ROW = 0x3404
    CELLS = 0xD608


# After a quick save, a piece may carry one modifier in a short form.
_SHORT_FORMS = {0x0C: Sprm.LIST_DEPTH, 0x18: Sprm.IN_TABLE, 0x19: Sprm.ENDS_ROW, 0x41: Sprm.DELETED, 0x55: Sprm.BOLD}
_SHORT_FORMS |= {0x57: Sprm.STRUCK, 0x5C: Sprm.HIDDEN, 0x68: Sprm.SCRIPT, 0x75: Sprm.SPECIAL}
_NUMBER_STYLES = {1: "upperRoman", 2: "lowerRoman", 3: "upperLetter", 4: "lowerLetter", 11: "chineseCounting"}
_NUMBER_STYLES |= {18: "circled", 22: "decimalZero", 37: "chineseCounting", 39: "chineseCounting", 255: "none"}
_NUMBER_STYLES |= {58: "russianLower", 59: "russianUpper"}
_BULLET = 23
_STORIES = ("body", "footnote", "margin", "macro", "comment", "endnote", "box", "margin box")
_PAGE = 512


def number(data: bytes, at: int = 0, size: int = 0) -> int:
    return int.from_bytes(data[at : at + size] if size else data, "little")


def value(properties: Properties, code: Sprm, default: int = 0) -> int:
    return number(properties[code]) if code in properties else default


class Style(NamedTuple):
    paragraph: Properties
    character: Properties
    heading_level: int = 0


class ListUse(NamedTuple):
    """A list as paragraphs refer to it. Those of one `key` count on from each other, apart from `restarts`."""

    key: int
    levels: dict[int, numbering.Level]
    restarts: dict[int, int]


class _Piece(NamedTuple):
    start: int
    end: int
    offset: int
    width: int
    properties: Properties


class File:
    def __init__(self, storage: Storage) -> None:
        self._main = main = storage.data("WordDocument")
        signature, version, flags = struct.unpack_from("<HH6xH", main)
        if signature in (0xA5DC, 0xA5DB) or version < 0xC0:
            raise Unreadable("is from Word 95 or earlier; save it as DOCX")
        if flags & 0x100:
            raise Unreadable(ENCRYPTED)
        self._tables = storage.data("1Table" if flags & 0x200 else "0Table")
        self.data = storage.data("Data")
        starts = list(accumulate(struct.unpack_from("<8I", main, 76), initial=0))
        self.stories = {name: range(*bounds) for name, bounds in zip(_STORIES, pairwise(starts), strict=True)}
        self._pieces = list(self._read_pieces())
        self._piece_starts = [piece.start for piece in self._pieces]
        if not self._pieces or starts[-1] > len(main):
            raise ValueError("its text is missing")
        self.text = "".join(map(self._piece_text, self._pieces))
        self._runs, self._paragraphs = (
            self._formatted(table) for table in (Table.CHARACTER_PAGES, Table.PARAGRAPH_PAGES)
        )
        self._parsed: dict[bytes, Properties] = {}
        self.fonts = list(self._read_fonts())
        self._style_records = list(self._read_styles())
        self._styles: dict[int, Style] = {}
        self.lists = dict(enumerate(self._read_lists(), 1))

    def table(self, table: Table) -> bytes:
        offset, size = struct.unpack_from("<II", self._main, 154 + 8 * table)
        return self._tables[offset : offset + size]

    def placed(self, table: Table, size: int = 0) -> tuple[list[int], list[bytes]]:
        """A table of positions, and of the records of `size` bytes that lie between them."""
        return _placed(self.table(table), size)

    def runs(self, start: int, end: int) -> Iterator[tuple[int, int, Properties]]:
        """The spans within which the characters have the same properties."""
        while start < min(end, len(self.text)):
            piece, offset = self._locate(start)
            index = bisect_right(self._runs, offset, key=lambda run: run[0]) - 1
            _, run_end, modifiers = self._runs[index] if index >= 0 else (0, 0, b"")
            if run_end <= offset:
                run_end, modifiers = self._runs[index + 1][0] if index + 1 < len(self._runs) else 1 << 40, b""
            stop = min(end, piece.end, start + max(1, (run_end - offset) // piece.width))
            yield start, stop, self._properties(modifiers) | piece.properties
            start = stop

    def paragraph(self, mark: int) -> Properties:
        """The properties of the paragraph that ends at a position."""
        piece, offset = self._locate(mark)
        index = bisect_right(self._paragraphs, offset, key=lambda run: run[0]) - 1
        record = self._paragraphs[index][2] if index >= 0 and offset < self._paragraphs[index][1] else b""
        own: Properties = {Sprm.STYLE: record[:2], **self._properties(record[2:])}
        for code in (Sprm.MORE_PROPERTIES, Sprm.TABLE_PROPERTIES):
            if code in own:
                at = value(own, code)
                own |= self._properties(self.data[at + 2 : at + 2 + number(self.data, at, 2)])
        own |= piece.properties
        return self.style(value(own, Sprm.STYLE)).paragraph | own

    def style(self, index: int) -> Style:
        if index not in self._styles:
            self._styles[index] = Style({}, {})  # Also ends a circle of bases.
            if index < len(self._style_records) and (record := self._style_records[index]):
                base, own = self.style(record[0]), record[1]
                level = own.heading_level or base.heading_level
                self._styles[index] = Style(
                    base.paragraph | own.paragraph, toggled(base.character, own.character), level
                )
        return self._styles[index]

    def _locate(self, position: int) -> tuple[_Piece, int]:
        piece = self._pieces[bisect_right(self._piece_starts, position) - 1]
        return piece, piece.offset + (position - piece.start) * piece.width

    def _properties(self, modifiers: bytes) -> Properties:
        if modifiers not in self._parsed:
            self._parsed[modifiers] = _properties(modifiers)
        return self._parsed[modifiers]

    def _read_pieces(self) -> Iterator[_Piece]:
        data, at, shared = self.table(Table.PIECES), 0, []
        while data[at : at + 1] == b"\1":
            size = number(data, at + 1, 2)
            shared.append(_properties(data[at + 3 : at + 3 + size]))
            at += 3 + size
        positions, records = _placed(data[at + 5 :][: number(data, at + 1, 4)], 8)
        if positions != sorted(positions) or positions[:1] != [0] or positions[-1] > len(self._main):
            raise ValueError("its pieces are out of order")
        for (start, end), record in zip(pairwise(positions), records, strict=True):
            offset, modifier = struct.unpack("<2xIH", record)
            short = _SHORT_FORMS.get(modifier >> 1 & 0x7F)
            own: Properties = shared[modifier >> 1] if modifier & 1 else {short: record[7:]} if short else {}
            is_narrow = offset & 1 << 30
            yield _Piece(start, end, (offset ^ is_narrow) // 2 if is_narrow else offset, 1 if is_narrow else 2, own)

    def _piece_text(self, piece: _Piece) -> str:
        """One character for each position, so surrogates stay apart."""
        length = piece.end - piece.start
        data = self._main[piece.offset : piece.offset + length * piece.width]
        if len(data) < length * piece.width:
            raise ValueError("its text is cut short")
        return (
            data.decode("cp1252", "replace")
            if piece.width == 1
            else "".join(map(chr, struct.unpack(f"<{length}H", data)))
        )

    def _formatted(self, table: Table) -> list[tuple[int, int, bytes]]:
        """The spans of bytes that have properties, in order, each with its modifiers."""
        spans = []
        for page_number in dict.fromkeys(number(record) & 0x3FFFFF for record in self.placed(table, 4)[1]):
            page = self._main[page_number * _PAGE : (page_number + 1) * _PAGE]
            count = page[-1]
            for index, (start, end) in enumerate(pairwise(struct.unpack_from(f"<{count + 1}I", page))):
                at = 2 * page[4 * (count + 1) + index * (1 if table is Table.CHARACTER_PAGES else 13)]
                size = page[at] if at else 0
                if at and table is Table.PARAGRAPH_PAGES:
                    at, size = (at, 2 * size - 1) if size else (at + 1, 2 * page[at + 1])
                spans.append((start, end, page[at + 1 : at + 1 + size]))
        return sorted(spans)

    def _read_fonts(self) -> Iterator[str]:
        data, at = self.table(Table.FONTS), 4
        while at < len(data):
            yield data[at + 40 : at + 1 + data[at]].decode("utf-16-le", "replace").partition("\0")[0]
            at += 1 + data[at]

    def _read_styles(self) -> Iterator[tuple[int, Style] | None]:
        """Each style's base, and what it sets itself."""
        data = self.table(Table.STYLES)
        at, fixed_size = 2 + number(data, 0, 2), number(data, 4, 2)
        for _ in range(number(data, 2, 2)):
            record = data[at + 2 : at + 2 + number(data, at, 2)]
            at += 2 + len(record)
            if not record:
                yield None
                continue
            built_in, kind, base = number(record, 0, 2) & 0xFFF, record[2] & 15, number(record, 2, 2) >> 4
            place, groups = fixed_size + 4 + 2 * number(record, fixed_size, 2), []
            for _ in range(2):
                size = number(record, place, 2)
                groups.append(record[place + 2 : place + 2 + size])
                place += 2 + size + size % 2
            paragraph, character = (groups[0][2:], groups[1]) if kind == 1 else (b"", groups[0] * (kind == 2))
            yield base, Style(_properties(paragraph), _properties(character), built_in if built_in <= 9 else 0)

    def _read_lists(self) -> Iterator[ListUse]:
        if not (data := self.table(Table.LISTS)):
            return
        count = number(data, 0, 2)
        # The levels follow the table, outside its stated size.
        at, lists = number(self._main, 154 + 8 * Table.LISTS, 4) + 2 + 28 * count, {}
        for record in (data[2 + 28 * index : 30 + 28 * index] for index in range(count)):
            levels = lists[number(record, 0, 4)] = dict[int, numbering.Level]()
            for depth in range(1 if record[26] & 1 else 9):
                levels[depth], at = self._read_level(self._tables, at)
        data = self.table(Table.LIST_USES)
        count = number(data, 0, 4)
        at = 4 + 16 * count
        for key, overrides in struct.iter_unpack("<I8xB3x", data[4:at]):
            use, at = ListUse(key, dict(lists.get(key, {})), {}), at + 4
            for _ in range(overrides):
                start, flags = struct.unpack_from("<iI", data, at)
                at += 8
                if flags & 0x20:
                    use.levels[flags & 15], at = self._read_level(data, at)
                    start = use.levels[flags & 15].start
                if flags & 0x10:
                    use.restarts[flags & 15] = start
            yield use

    def _read_level(self, data: bytes, at: int) -> tuple[numbering.Level, int]:
        start, style, flags, character_size, paragraph_size, limit = struct.unpack_from("<iBB18x3Bx", data, at)
        at += 28 + paragraph_size + character_size
        font = value(_properties(data[at - character_size : at]), Sprm.FONT, len(self.fonts))
        end = at + 2 + 2 * number(data, at, 2)
        text = data[at + 2 : end].decode("utf-16-le", "replace")
        if style == _BULLET:
            return numbering.bullet(text, "".join(self.fonts[font : font + 1])), end
        pattern = text.translate({depth: f"%{depth + 1}" for depth in range(9)})
        restarted_by = limit if flags & 8 else 10
        return numbering.Level(pattern, _NUMBER_STYLES.get(style, "decimal"), start, bool(flags & 4), restarted_by), end


def toggled(inherited: Properties, own: Properties) -> Properties:
    """A switch may be set to what the style has (0x80), or to its opposite (0x81)."""
    merged = inherited | own
    for code in (Sprm.BOLD, Sprm.STRUCK, Sprm.HIDDEN, Sprm.TWICE_STRUCK, Sprm.DELETED):
        if (setting := value(own, code)) >= 0x80:
            merged[code] = bytes([(setting ^ value(inherited, code)) & 1])
    return merged


def _placed(data: bytes, size: int) -> tuple[list[int], list[bytes]]:
    if len(data) < 4:
        return [], []
    count = (len(data) - 4) // (4 + size)
    first = 4 * (count + 1)
    records = [data[first + size * index : first + size * (index + 1)] for index in range(count)]
    return list(struct.unpack_from(f"<{count + 1}I", data)), records


def _properties(modifiers: bytes) -> Properties:
    """The top three bits of a modifier's code give the size of its operand."""
    properties, at = {}, 0
    while at + 2 < len(modifiers):
        code, at = number(modifiers, at, 2), at + 2
        size = (1, 1, 2, 4, 2, 2, 0, 3)[code >> 13]
        if code == Sprm.CELLS:
            size, at = max(0, number(modifiers, at, 2) - 1), at + 2
        elif not size:
            size, at = modifiers[at], at + 1
        properties[code] = modifiers[at : at + size]
        at += size
    return properties
