"""Word 97 to 2003, read as DOCX is.

Parsed here because the libraries for it keep deleted or hidden text, drop symbols and boxes, or miscount clauses.
"""

import re
import struct
from collections.abc import Iterator
from itertools import pairwise

from edge_rag.readers import compound, inline, numbering, word, word97, wording
from edge_rag.readers.document import About, Block, Merged, Note, Paragraph
from edge_rag.readers.runs import Look, Runs
from edge_rag.readers.source import Source
from edge_rag.readers.word97 import Properties, Sprm, Table, number, value

_PARAGRAPH_END = re.compile("[\r\x07\x0c]")
_PIECE = re.compile("[^\x00-\x08\x0c\r\x13-\x15]+|.", re.S)
_CHARACTERS = str.maketrans({"\v": "\n", "\x0e": "\n", "\x1e": "-", "\x1f": ""})
_OBJECT, _FIELD_BEGIN, _FIELD_SEPARATOR, _FIELD_END = "\x01\x13\x14\x15"
_FILLS = (Sprm.HIGHLIGHT, Sprm.SHADING, Sprm.OLD_SHADING, Sprm.PARAGRAPH_SHADING, Sprm.OLD_PARAGRAPH_SHADING)
# The first stories of the margins are the lines above footnotes.
_SEPARATORS = 6
_DEFAULT_CHOICE = 25


def read(source: Source) -> Iterator[Block]:
    storage = compound.Storage.of(source)
    document = _Document(source, storage)
    yield About(storage.title())
    yield from document.blocks()


class _Document:
    def __init__(self, source: Source, storage: compound.Storage) -> None:
        self._source, self._storage = source, storage
        self._file = file = word97.File(storage)
        self._numbering = numbering.Numbering()
        self._objects = storage.folder("ObjectPool") if "ObjectPool" in storage else None
        # The kind and the span of each note or text box, by the position that it is tied to.
        self._asides: dict[int, tuple[str, range]] = {}
        self._loose_boxes: list[range] = []
        authors = _names(file.table(Table.AUTHORS))
        for kind, marks, texts, size in (
            ("footnote", Table.FOOTNOTE_MARKS, Table.FOOTNOTES, 2),
            ("endnote", Table.ENDNOTE_MARKS, Table.ENDNOTES, 2),
            ("comment", Table.COMMENT_MARKS, Table.COMMENTS, 30),
        ):
            for mark, record, span in zip(*file.placed(marks, size), self._spans(kind, texts), strict=False):
                author = authors[number(record, 20, 2) :][:1] if kind == "comment" else []
                self._asides[mark] = inline.signed(kind, "".join(author)), span
        self._find_boxes("body", Table.SHAPES, "box", Table.TEXT_BOXES)
        self._find_boxes("margin", Table.MARGIN_SHAPES, "margin box", Table.MARGIN_TEXT_BOXES)
        # White text is unseen only if nothing can lie behind it.
        is_behind = (number(shape, 20, 2) & 0x4000 for shape in file.placed(Table.SHAPES, 26)[1])
        self._is_on_paper = not any(is_behind) and not file.table(Table.MARGIN_SHAPES)

    def blocks(self) -> Iterator[Block]:
        margins = self._spans("margin", Table.MARGINS)[_SEPARATORS:]
        yield from map(Paragraph, dict.fromkeys(wording.plain(self._story(span)) for span in margins))
        yield from self._story(self._file.stories["body"])
        for span in self._loose_boxes:
            yield from self._story(span)

    def _spans(self, story: str, table: Table, size: int = 0) -> list[range]:
        """A story's parts. Sorting keeps those of a damaged file from overlapping."""
        positions = sorted(self._file.placed(table, size)[0])
        return [self._file.stories[story][start:end] for start, end in pairwise(positions)]

    def _find_boxes(self, story: str, shapes: Table, box_story: str, boxes: Table) -> None:
        start = self._file.stories[story].start
        anchors = {shape[:4]: start + at for at, shape in zip(*self._file.placed(shapes, 26), strict=False)}
        # The last record is a spare, and others are marked as free to be used again.
        for span, record in zip(self._spans(box_story, boxes, 22), self._file.placed(boxes, 22)[1][:-1], strict=False):
            if number(record, 8, 2):
                continue
            if (anchor := anchors.pop(record[14:18], None)) is None:
                self._loose_boxes.append(span)  # It is within a group of shapes.
            else:
                self._asides[anchor] = "", span

    def _story(self, span: range) -> Iterator[Block]:
        file, story, fields, runs = self._file, word.Story(), word.Fields(), Runs()
        asides: list[Block] = []
        start = span.start
        for mark in _PARAGRAPH_END.finditer(file.text, span.start, span.stop):
            self._source.reading.sign_of_life()  # A table is yielded only when it is whole.
            paragraph = file.paragraph(mark.start())
            depth = value(paragraph, Sprm.TABLE_DEPTH, value(paragraph, Sprm.IN_TABLE))
            is_bare = self._is_on_paper and not depth and start in file.stories["body"]
            for run_start, run_end, own in file.runs(start, mark.end()):
                properties = self._resolved(paragraph, own)
                look = self._look(properties, is_bare and not any(code in paragraph for code in _FILLS))
                for piece in _PIECE.finditer(file.text, run_start, run_end):
                    self._add(piece, properties, look, fields, runs, asides)
            start, ends_cell = mark.end(), mark[0] == "\x07" or value(paragraph, Sprm.ENDS_INNER_CELL)
            if value(paragraph, Sprm.ENDS_INNER_ROW if depth > 1 else Sprm.ENDS_ROW) and depth:
                story.end_row(
                    depth, *_cells(paragraph.get(Sprm.CELLS, b"")), bool(value(paragraph, Sprm.IS_HEADER_ROW))
                )
            elif ends_cell or not value(properties, Sprm.DELETED):  # If its end is deleted, it runs on into the next.
                has_light_type, text = runs.has_light_type, word.joined(runs.take())
                # An empty paragraph still takes a number. A page break within a paragraph does not end it for that.
                is_counted = text.strip() or not (look.hidden or mark[0] == "\x0c")
                story.add([self._block(text, paragraph), *asides] if is_counted else asides, depth, has_light_type)
                asides.clear()
                if ends_cell:
                    story.end_cell(depth)
            yield from story.take()
        yield from [*story.finish(), Paragraph(word.joined(runs.take())), *asides]

    def _block(self, text: str, paragraph: Properties) -> Block:
        label, depth = None, value(paragraph, Sprm.LIST_DEPTH)
        index = value(paragraph, Sprm.LIST)
        if use := self._file.lists.get(min(index, 0x10000 - index)):
            label = self._numbering.label(use.key, use.levels, depth, use.restarts.pop(depth, None))
        of_style = self._file.style(value(paragraph, Sprm.STYLE)).heading_level
        level = (value(paragraph, Sprm.OUTLINE_LEVEL, (of_style or 10) - 1) + 1) % 10  # Level 9 is body text.
        return numbering.labelled(text, label, depth, level)

    def _resolved(self, paragraph: Properties, own: Properties) -> Properties:
        inherited = self._file.style(value(paragraph, Sprm.STYLE)).character
        if Sprm.CHARACTER_STYLE in own:
            inherited = inherited | self._file.style(value(own, Sprm.CHARACTER_STYLE)).character
        return word97.toggled(inherited, own)

    def _look(self, properties: Properties, is_bare: bool) -> Look:
        is_white = (
            properties.get(Sprm.COLOUR, b"\xff\xff\xff\0" * (value(properties, Sprm.OLD_COLOUR) == 8))
            == b"\xff\xff\xff\0"
        )
        is_unseen = value(properties, Sprm.SIZE, 20) <= 2 or (
            is_white and is_bare and not any(map(properties.get, _FILLS))
        )
        return Look(
            font=self._font(value(properties, Sprm.FONT, len(self._file.fonts))),
            hidden=is_unseen or bool(value(properties, Sprm.HIDDEN) or value(properties, Sprm.DELETED)),
            struck=bool(value(properties, Sprm.STRUCK) or value(properties, Sprm.TWICE_STRUCK)),
            bold=bool(value(properties, Sprm.BOLD)),
            shift={1: 1, 2: -1}.get(value(properties, Sprm.SCRIPT), 6 <= value(properties, Sprm.POSITION) < 0x8000),
        )

    def _font(self, index: int) -> str:
        return "".join(self._file.fonts[index : index + 1])

    def _add(
        self,
        piece: re.Match[str],
        properties: Properties,
        look: Look,
        fields: word.Fields,
        runs: Runs,
        asides: list[Block],
    ) -> None:
        text, look = piece[0], look._replace(link=fields.link)
        if (aside := self._asides.pop(piece.start(), None)) and not value(properties, Sprm.DELETED):
            kind, span = aside
            if not look.hidden or kind.startswith("comment"):
                asides += [Note(wording.plain(self._story(span)), kind)] if kind else self._story(span)
        if text == _FIELD_BEGIN:
            fields.begin()
        elif text == _FIELD_SEPARATOR:
            fields.separate()
            if value(properties, Sprm.IS_OBJECT) and not look.hidden:
                shown = self._object(value(properties, Sprm.LOCATION))
                runs.add_worded(shown, look) if isinstance(shown, str) else asides.append(shown)
        elif text == _FIELD_END:
            runs.add_worded(fields.end(), look)
        elif text == _OBJECT and value(properties, Sprm.HAS_DATA) and fields.code.lstrip().startswith("FORM"):
            at = value(properties, Sprm.LOCATION)
            fields.set_value(_form_value(self._file.data[at + 68 : at + min(1 << 16, number(self._file.data, at, 4))]))
        elif fields.hides:
            fields.add_code(text)
        elif symbol := properties.get(Sprm.SYMBOL) if text[0] == "(" else None:
            runs.add(chr(number(symbol, 2, 2)) * len(text), look._replace(font=self._font(number(symbol, 0, 2))))
        elif text[0] > "\x08" and text not in "\r\x0c":
            runs.add(text.translate(_CHARACTERS), look)

    def _object(self, key: int) -> str | Block:
        if self._objects and f"_{key}" in self._objects:
            return compound.embedded_storage(self._source, self._objects.folder(f"_{key}"))
        return ""


def _cells(definition: bytes) -> tuple[list[int], list[Merged | None]]:
    """The edges of a row's cells, and the neighbour that each is merged into."""
    count = number(definition, 0, 1)
    if len(definition) < 3 + 2 * count:
        return [], []
    flags = [number(definition, 3 + 2 * count + 20 * index, 2) for index in range(count)]
    merges = [Merged.ABOVE if flag >> 5 & 3 == 1 else Merged.LEFT if flag & 3 == 2 else None for flag in flags]
    return list(struct.unpack_from(f"<{count + 1}h", definition, 1)), merges


def _names(data: bytes, count: int = 1 << 16) -> list[str]:
    """Strings that each follow their length."""
    names: list[str] = []
    at = 0
    while at < len(data) and len(names) < count:
        end = at + 2 + 2 * number(data, at, 2)
        names.append(data[at + 2 : end].decode("utf-16-le", "replace"))
        at = end
    return names


def _form_value(data: bytes) -> str | None:
    kind, choice = number(data, 4, 1) & 3, number(data, 4, 1) >> 2 & 31
    at = 14 + 2 * number(data, 10, 2)  # After the field's name.
    choice = number(data, at, 2) if choice == _DEFAULT_CHOICE else choice
    if kind != 2:
        return inline.ticked(choice == 1) if kind == 1 else None
    at += 2
    for _ in range(5):  # Its format, two texts of help and two macros.
        at += 4 + 2 * number(data, at, 2)
    return dict(enumerate(_names(data[at + 6 :], number(data, at + 2, 2)))).get(choice)
