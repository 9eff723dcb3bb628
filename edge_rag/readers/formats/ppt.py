"""PowerPoint 97 to 2003 ([MS-PPT]), read as PPTX is.

Parsed here because the libraries for it lose the places of shapes, and with them the order of a slide and its tables.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import groupby, pairwise
from typing import NamedTuple

from edge_rag.readers import block_tables, compound, inline, limits, numbering, slides, word
from edge_rag.readers.document import Block, Note, Paragraph, Part
from edge_rag.readers.runs import Look, Runs
from edge_rag.readers.source import ENCRYPTED, Source, Unreadable, check_piece


class _Kind(IntEnum):
    SLIDE_SETTINGS = 0x03EF
    SLIDE_ENTRY = 0x03F3
    SHOW_SETTINGS = 0x03F9
    OBJECT_LINK = 0x0BC1
    PLACEHOLDER = 0x0BC3
    OUTLINE_LINK = 0x0F9E
    TEXT_HEADER = 0x0F9F
    WIDE_TEXT = 0x0FA0
    TEXT_STYLES = 0x0FA1
    NARROW_TEXT = 0x0FA8
    NUMBERING = 0x0FAC
    NUMBERING_HEADER = 0x0FAF
    FONT = 0x0FB7
    STRING = 0x0FBA
    OBJECT = 0x0FC3
    LINK_ID = 0x0FD3
    LINK = 0x0FD7
    LINK_SPAN = 0x0FDF
    SLIDE_LIST = 0x0FF0
    ACTION = 0x0FF3
    TAG_DATA = 0x138B
    COMMENT = 0x2EE0
    DRAWING = 0xF002
    GROUP = 0xF003
    SHAPE = 0xF004
    OPTIONS = 0xF00B
    TEXT_BOX = 0xF00D
    CHILD_ANCHOR = 0xF00F
    ANCHOR = 0xF010
    MORE_OPTIONS = 0xF122


# The sizes of the fields that a style may have, in their order, by the bits of its mask that call for them.
_BULLET_FLAGS, _BULLET, _BULLET_FONT, _TABS = 0xF, 0x80, 0x10, 0x100000
_PARAGRAPH_FIELDS = {_BULLET_FLAGS: 2, _BULLET: 2, _BULLET_FONT: 2, 0x40: 2, 0x20: 4}
_PARAGRAPH_FIELDS |= dict.fromkeys(
    (0x800, 0x1000, 0x2000, 0x4000, 0x100, 0x400, 0x8000, _TABS, 0x10000, 0xE0000, 0x200000), 2
)
_FLAGS, _FONT, _SYMBOL_FONT, _SIZE, _POSITION = 0xFFFF, 0x10000, 0x800000, 0x20000, 0x80000
_CHARACTER_FIELDS = {_FLAGS: 2, _FONT: 2, 0x200000: 2, 0x400000: 2, _SYMBOL_FONT: 2, _SIZE: 2, 0x40000: 4, _POSITION: 2}
_IS_NUMBERED, _SCHEME, _SMART_TAGS = 0x2000000, 0x1000000, 0x200
_NUMBERING_FIELDS = {0x800000: 2, _IS_NUMBERED: 2, _SCHEME: 4}
_LANGUAGE_FIELDS = {1: 2, 2: 2, 4: 2, 0x40: 2, 0x20: 4, _SMART_TAGS: 4}
_SCHEMES = ("alphaLc", "alphaUc", "ParenR", "", "romanLcParenBoth", "romanLcParenR", "romanLc", "romanUc")
_SCHEMES_2 = ("alphaLcParenBoth", "alphaLcParenR", "alphaUcParenBoth", "alphaUcParenR", "ParenBoth", "Plain")
_ALL_SCHEMES = dict(enumerate((*_SCHEMES, *_SCHEMES_2, "romanUcParenBoth", "romanUcParenR")))
_TITLES, _BODIES = (0, 6), (1, 7, 8)
# The placeholders of a date, a slide's number, a header, and a slide's picture on its page of notes.
_FURNITURE = {5, 7, 8, 10, 11}
_STAND_INS = (0x0FD8, 0x0FF7, 0x0FF8, 0x0FF9, 0x0FFA, 0x1015)
_IS_A_TABLE, _VISIBILITY, _HIDDEN = 0x39F, 0x3BF, 0x20002


class _Record(NamedTuple):
    kind: int
    instance: int
    is_container: bool
    data: memoryview

    def children(self) -> Iterator["_Record"]:
        at = 0
        while (self.is_container or self.kind == _Kind.TAG_DATA) and at + 8 <= len(self.data):
            child = _record(self.data, at)
            yield child
            at += 8 + len(child.data)

    def all(self, *kinds: int) -> Iterator["_Record"]:
        """The nearest records of those kinds within this one."""
        for child in self.children():
            yield from [child] if child.kind in kinds else child.all(*kinds)

    def first(self, *kinds: int) -> "_Record":
        return next(self.all(*kinds), _NOTHING)

    def number(self, at: int = 0, size: int = 4) -> int:
        return int.from_bytes(self.data[at : at + size], "little")

    def text(self) -> str:
        return bytes(self.data).decode("utf-16-le", "replace").partition("\0")[0]


_NOTHING = _Record(0, 0, False, memoryview(b""))


def _record(data: memoryview, at: int) -> _Record:
    head, kind, size = struct.unpack_from("<HHI", data, at)
    return _Record(kind, head >> 4, head & 15 == 15, data[at + 8 : at + 8 + size])


def read(source: Source) -> Iterator[Block]:
    return _Deck(source).parts()


class _Deck:
    def __init__(self, source: Source) -> None:
        storage = compound.Storage.of(source)
        if "EncryptedSummary" in storage or storage.data("Current User")[12:16] == b"\xdf\xc4\xd1\xf3":
            raise Unreadable(ENCRYPTED)
        if "PP97_DUALSTORAGE" in storage:
            storage = storage.folder("PP97_DUALSTORAGE")
        elif "Header" in storage and "PersistentStorage Directory" in storage:
            raise Unreadable("is from PowerPoint 95 or earlier; save it as PPTX")
        self._source = source
        self._data = memoryview(storage.data("PowerPoint Document"))
        edit = _record(self._data, struct.unpack_from("<I", storage.data("Current User"), 16)[0])
        self._offsets = self._directory(edit)
        self._document = document = self._stored(edit.number(16))
        self._fonts = {font.instance: font.text() for font in document.all(_Kind.FONT)}
        self._links = {
            link.first(_Kind.LINK_ID).number(): string.text()
            for link in document.all(_Kind.LINK)
            for string in link.all(_Kind.STRING)
            if string.instance == 1
        }
        self._objects = {record.number(8): record.number(16) for record in document.all(_Kind.OBJECT)}
        # The numbering of the texts that are kept in the outline, by their slide's id and their index.
        self._numberings = {
            (header.number(), header.instance): record
            for header, record in pairwise(document.all(_Kind.NUMBERING_HEADER, _Kind.NUMBERING))
            if header.kind == _Kind.NUMBERING_HEADER
        }

    def parts(self) -> Iterator[Part]:
        pages_of_notes = {entry.number(12): (entry, texts) for entry, texts in self._entries(2)}
        for number, (entry, texts) in enumerate(self._entries(0), 1):
            slide = self._stored(entry.number())
            page = pages_of_notes.get(slide.first(_Kind.SLIDE_SETTINGS).number(16))
            shapes = self._page(self._stored(page[0].number()), *page) if page else []
            notes = [block for shape in shapes for block in shape.blocks]
            is_hidden = bool(slide.first(_Kind.SHOW_SETTINGS).number(10, 2) & 4)
            yield slides.slide(number, self._page(slide, entry, texts), notes, _comments(slide), is_hidden)

    def _directory(self, edit: _Record) -> dict[int, int]:
        """Where the latest version of each record is. Earlier ones stay in the file, with text deleted since."""
        offsets: dict[int, int] = {}
        earlier = len(self._data)
        while True:
            listing, at = _record(self._data, edit.number(12)), 0
            self._source.count_unpacked(len(listing.data))
            while at < len(listing.data):
                first, count = listing.number(at) & 0xFFFFF, listing.number(at) >> 20
                for key, offset in enumerate(struct.unpack_from(f"<{count}I", listing.data, at + 4), first):
                    offsets.setdefault(key, offset)
                at += 4 + 4 * count
            if not 0 < edit.number(8) < earlier:
                return offsets
            edit = _record(self._data, earlier := edit.number(8))

    def _stored(self, key: int) -> _Record:
        record = _record(self._data, self._offsets[key])
        self._source.count_unpacked(len(record.data))
        return record

    def _entries(self, instance: int) -> list[tuple[_Record, list[list[_Record]]]]:
        """The slides (0) or the pages of notes (2), each with the records of its texts in the outline."""
        entries: list[tuple[_Record, list[list[_Record]]]] = []
        lists = (listing for listing in self._document.all(_Kind.SLIDE_LIST) if listing.instance == instance)
        for record in (record for listing in lists for record in listing.children()):
            if record.kind == _Kind.SLIDE_ENTRY:
                entries.append((record, []))
            elif record.kind == _Kind.TEXT_HEADER:
                entries[-1][1].append([record])
            elif entries and entries[-1][1]:
                entries[-1][1][-1].append(record)
        return entries

    def _page(self, page: _Record, entry: _Record, texts: list[list[_Record]]) -> list[slides.Shape]:
        outline = {
            index: [*records, self._numberings.get((entry.number(12), index), _NOTHING)]
            for index, records in enumerate(texts)
        }
        return list(self._shapes(list(page.first(_Kind.DRAWING).first(_Kind.GROUP).children())[1:], outline))

    def _shapes(self, records: Iterable[_Record], outline: dict[int, list[_Record]]) -> Iterator[slides.Shape]:
        for record in records:
            own, *members = record.children() if record.kind == _Kind.GROUP else [record]
            options = _options(own)
            if (
                options.get(_VISIBILITY, 0) & _HIDDEN == _HIDDEN
                or own.first(_Kind.PLACEHOLDER).number(4, 1) in _FURNITURE
            ):
                continue
            if record.kind == _Kind.GROUP:
                shapes = list(self._shapes(members, outline))
                is_a_table = options.get(_IS_A_TABLE, 0) & 1
                yield slides.Shape(list(_table(shapes)) if is_a_table else slides.grouped(shapes).blocks, _bounds(own))
            elif record.kind == _Kind.SHAPE:
                box = own.first(_Kind.TEXT_BOX)
                link = box.first(_Kind.OUTLINE_LINK)
                parts = outline.pop(link.number(), []) if link.kind else [*box.children(), own.first(_Kind.NUMBERING)]
                role = next((part.number() for part in parts if part.kind == _Kind.TEXT_HEADER), None)
                blocks = [*self._text(parts, role in _BODIES), *self._object(own.first(_Kind.OBJECT_LINK).number())]
                yield slides.Shape(blocks, _bounds(own), role in _TITLES)

    def _object(self, key: int) -> Iterator[Block]:
        if (stored := self._objects.pop(key, None)) not in self._offsets:
            return
        record = self._stored(stored)
        data = (
            zlib.decompressobj().decompress(record.data[4:], limits.PIECE_BYTES + 1) if record.instance else record.data
        )
        check_piece(len(data), "an object in it")
        self._source.count_unpacked(len(data))
        shown = compound.embedded(self._source, f"object {key}", bytes(data))
        yield Paragraph(shown) if isinstance(shown, str) else shown

    def _text(self, records: list[_Record], is_body: bool) -> Iterator[Block]:
        found = {record.kind: record.data for record in records}
        wide = found.get(_Kind.WIDE_TEXT)
        # One character for each position, so surrogates stay apart.
        text = "".join(map(chr, wide.cast("H") if wide else found.get(_Kind.NARROW_TEXT, b""))) + "\r"
        paragraphs, characters = _styles(found.get(_Kind.TEXT_STYLES, _NOTHING.data), len(text))
        numberings = list(_numberings(found.get(_Kind.NUMBERING, _NOTHING.data)))
        # An asterisk stands where a slide's number or the day's date is to be shown.
        stand_ins = {record.number() for record in records if record.kind in _STAND_INS}
        text = "".join(" " if character == "*" and at in stand_ins else character for at, character in enumerate(text))
        links = [""] * len(text)
        for action, span in pairwise(records):
            if span.kind == _Kind.LINK_SPAN:
                start, end = min(span.number(0), len(text)), min(span.number(4), len(text))
                links[start:end] = [self._links.get(action.first(_Kind.ACTION).number(4), "")] * (end - start)
        numbers, start = slides.Numbers(), 0
        for line in text.split("\r")[:-1]:
            runs, (depth, settings) = Runs(), paragraphs[start]
            looks = (self._look(characters[at], text[at], links[at]) for at in range(start, start + len(line)))
            for look, alike in groupby(zip(line, looks, strict=True), lambda pair: pair[1]):
                runs.add("".join(character for character, _ in alike).replace("\v", "\n"), look)
            if (shown := word.joined(runs.take())).strip():
                # Four spare bits of a run's flags choose among the text's numberings.
                scheme = numberings[characters[start].get(_FLAGS, 0) >> 10 & 15 :][:1]
                bullet = numbering.bullet(
                    chr(settings.get(_BULLET, 0)), self._fonts.get(settings.get(_BULLET_FONT, -1), "")
                )
                has_mark = settings[_BULLET_FLAGS] & 1 if settings.get(0, 0) & 1 else is_body
                level = (scheme[0] if scheme and scheme[0] else bullet) if has_mark else None
                yield numbering.labelled(shown, numbers.label(level, depth), depth)
            start += len(line) + 1

    def _look(self, settings: dict[int, int], character: str, link: str) -> Look:
        font = settings.get(
            _SYMBOL_FONT if "\uf000" <= character <= "\uf0ff" and _SYMBOL_FONT in settings else _FONT, -1
        )
        position = settings.get(_POSITION, 0)
        shift = -1 if position >= 0x8000 else int(position > 0)
        return Look(self._fonts.get(font, ""), settings.get(_SIZE, 10) <= 1, shift=shift, link=link)


def _fields(data: memoryview, at: int, sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    """A mask, which is given under 0, and the fields that it calls for; and where they end."""
    fields, at = {0: int.from_bytes(data[at : at + 4], "little")}, at + 4
    for bits, size in sizes.items():
        if fields[0] & bits:
            fields[bits], at = int.from_bytes(data[at : at + size], "little"), at + size
            is_a_count = bits == (
                _TABS if sizes is _PARAGRAPH_FIELDS else _SMART_TAGS if sizes is _LANGUAGE_FIELDS else 0
            )
            at += 4 * fields[bits] * is_a_count
    return fields, at


def _styles(data: memoryview, length: int) -> tuple[list[tuple[int, dict[int, int]]], list[dict[int, int]]]:
    """For each character of a text, its paragraph's depth and settings, and its own settings."""
    paragraphs: list[tuple[int, dict[int, int]]] = []
    characters: list[dict[int, int]] = []
    at = 0
    while len(paragraphs) < length and at + 10 <= len(data):
        count, depth = struct.unpack_from("<IH", data, at)
        settings, at = _fields(data, at + 6, _PARAGRAPH_FIELDS)
        paragraphs += [(min(depth, 8), settings)] * min(count, length)
    while len(characters) < length and at + 8 <= len(data):
        (count,) = struct.unpack_from("<I", data, at)
        settings, at = _fields(data, at + 4, _CHARACTER_FIELDS)
        characters += [settings] * min(count, length)
    return paragraphs + [(0, {})] * length, characters + [{}] * length


def _numberings(data: memoryview) -> Iterator[numbering.Level | None]:
    at = 0
    while at + 12 <= len(data):
        settings, at = _fields(data, at, _NUMBERING_FIELDS)
        at = _fields(data, _fields(data, at, {0x100000: 4})[1], _LANGUAGE_FIELDS)[1]
        start, scheme = divmod(settings.get(_SCHEME, 0x10003), 0x10000)
        yield slides.automatic(_ALL_SCHEMES.get(scheme, ""), start) if settings.get(_IS_NUMBERED) else None


def _options(shape: _Record) -> dict[int, int]:
    records = shape.all(_Kind.OPTIONS, _Kind.MORE_OPTIONS)
    entries = (record.data[: 6 * min(record.instance, len(record.data) // 6)] for record in records)
    return {key & 0x3FFF: setting for data in entries for key, setting in struct.iter_unpack("<HI", data)}


def _bounds(shape: _Record) -> tuple[int, ...]:
    anchor = shape.first(_Kind.CHILD_ANCHOR, _Kind.ANCHOR)
    if len(anchor.data) not in (8, 16):
        return 0, 0, 0, 0
    first, second, right, bottom = struct.unpack("<4h" if len(anchor.data) == 8 else "<4i", anchor.data)
    return (first, second, right, bottom) if anchor.kind == _Kind.CHILD_ANCHOR else (second, first, right, bottom)


def _table(shapes: list[slides.Shape]) -> Iterator[Block]:
    """A table is a group of boxes, one a cell, and of lines."""
    cells = [shape for shape in shapes if shape.bounds[2] > shape.bounds[0] and shape.bounds[3] > shape.bounds[1]]
    cells.sort(key=lambda cell: (cell.bounds[1], cell.bounds[0]))
    lefts, tops = (sorted({cell.bounds[axis] for cell in cells}) for axis in (0, 1))

    def box(cell: slides.Shape) -> block_tables.Box:
        # A cell may reach a hair into the next.
        spans = (
            sum(cell.bounds[axis] <= edge < cell.bounds[axis + 2] - 2 for edge in edges[: block_tables.WIDEST])
            for axis, edges in enumerate((lefts, tops))
        )
        return block_tables.Box(cell.blocks, *spans)

    return block_tables.table(
        [block_tables.Line([*map(box, row)]) for _, row in groupby(cells, lambda cell: cell.bounds[1])]
    )


def _comments(slide: _Record) -> Iterator[Note]:
    for comment in slide.all(_Kind.COMMENT):
        strings = {string.instance: string.text() for string in comment.all(_Kind.STRING)}
        yield Note(strings.get(1, "").replace("\r", "\n"), inline.signed("comment", strings.get(0, "")))
