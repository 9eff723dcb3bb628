"""Excel's binary workbooks, whose parts are those of XLSX written as records ([MS-XLSB] 2.3)."""

import io
import struct
from collections.abc import Iterator

from edge_rag.readers import number_formats
from edge_rag.readers.document import About, Block
from edge_rag.readers.package import Package
from edge_rag.readers.source import Source, check_piece
from edge_rag.readers.workbooks import xlsx
from edge_rag.readers.workbooks.sheets import Area, Scattered, Sheet, Style

_ROW, _SHARED_STRING, _FONT, _FORMAT, _STYLE, _SETTINGS, _SHEET = 0, 19, 43, 44, 47, 153, 156
_MERGE, _LINK, _CELL_STYLES, _COMMENT, _COMMENT_TEXT = 176, 494, 617, 635, 637
# These leave out the column, which is the one after the last.
_SHORT_CELLS = range(12, 19)
_VERY_HIDDEN = 2
_ERRORS = {0: "#NULL!", 7: "#DIV/0!", 15: "#VALUE!", 23: "#REF!", 29: "#NAME?", 36: "#NUM!", 42: "#N/A"}


def read(source: Source, package: Package) -> Iterator[Block]:
    main = package.main_part()
    book, parts = list(_records(package, main)), package.relations(main)
    from_1904 = any(kind == _SETTINGS and data[0] & 1 for kind, data in book)
    styles = dict(enumerate(_styles(package, main)))
    shared = (record for part in package.related(main, "sharedStrings") for record in _records(package, part))
    strings = xlsx.SharedStrings(_string(data, 1) for kind, data in shared if kind == _SHARED_STRING)

    def rows(part: str) -> Iterator[Scattered]:
        row: Scattered = (1, {})
        column = -1
        for kind, data in _records(package, part):
            if kind in _SHORT_CELLS:
                kind, data = kind - 11, struct.pack("<i", column + 1) + data
            if kind == _ROW:
                yield row
                row, column = (_integer(data, 0) + 1, {}), -1
            elif (value := _value(kind, data, strings)) is not None:
                column, style = _integer(data, 0), styles.get(_integer(data, 4) & 0xFFFFFF, Style())
                row[1][column] = style.cell(value, from_1904)
        yield row

    yield About(package.title())
    for entry in (data for kind, data in book if kind == _SHEET and _integer(data, 0) != _VERY_HIDDEN):
        relation = parts.get(_string(entry, 8))
        sheet = Sheet(_string(entry, 12 + 2 * max(_integer(entry, 8), 0)))
        if relation is None:
            source.warn(f"its sheet {sheet.name} is missing")
            continue
        _add_extras(sheet, package, relation.part)
        yield sheet.table(rows(relation.part))
        yield from xlsx.text_boxes(package, relation.part, sheet.name)


def _add_extras(sheet: Sheet, package: Package, part: str) -> None:
    addresses, noted = package.links(part), (0, 0)
    for holder in (part, *package.related(part, "comments")):
        for kind, data in _records(package, holder):
            if kind == _MERGE:
                sheet.merges.append(_area(data, 0))
            elif kind == _LINK:
                sheet.links[_area(data, 0)[:2]] = addresses.get(_string(data, 16), "")
            elif kind == _COMMENT:
                noted = _area(data, 4)[:2]
            elif kind == _COMMENT_TEXT:
                sheet.notes[noted] = _string(data, 1)


def _styles(package: Package, main: str) -> Iterator[Style]:
    codes, fonts, are_of_cells = dict(number_formats.BUILT_IN), list[tuple[bool, bool]](), False
    for part in package.related(main, "styles"):
        for kind, data in _records(package, part):
            are_of_cells |= kind == _CELL_STYLES
            if kind == _FORMAT:
                codes[int.from_bytes(data[:2], "little")] = _string(data, 2)
            elif kind == _FONT:
                flags, weight = struct.unpack_from("<2H", data, 2)
                fonts.append((weight >= 700, bool(flags & 8)))
            elif kind == _STYLE and are_of_cells:
                code, font = struct.unpack_from("<2H", data, 2)
                yield Style(codes.get(code, ""), *(fonts[font] if font < len(fonts) else (False, False)))


def _value(kind: int, data: bytes, strings: xlsx.SharedStrings) -> str | float | None:
    """Of a record that is a cell. Each kind of constant has another for a formula's result."""
    match kind:
        case 1:
            return ""
        case 2:  # Thirty bits of an integer or of a double, perhaps in hundredths.
            packed = _integer(data, 8)
            number: float = packed >> 2 if packed & 2 else struct.unpack("<d", struct.pack("<2i", 0, packed & ~3))[0]
            return number / (100 if packed & 1 else 1)
        case 3 | 11:
            return _ERRORS.get(data[8], "#N/A")
        case 4 | 10:
            return bool(data[8])
        case 5 | 9:
            return float(struct.unpack_from("<d", data, 8)[0])
        case 6 | 8 | 62:
            return _string(data, 9 if kind == 62 else 8)
        case 7:
            return strings[_integer(data, 8)]
    return None


def _records(package: Package, part: str) -> Iterator[tuple[int, bytes]]:
    with io.BufferedReader(package.stream(part)) as stream:  # type: ignore[type-var]

        def varying() -> int:
            number = 0
            for shift in range(0, 28, 7):
                (byte,) = stream.read(1)
                number |= (byte & 127) << shift
                if byte < 128:
                    break
            return number

        while stream.peek(1):
            kind, size = varying(), varying()
            check_piece(size, "one of its records")
            yield kind, stream.read(size)


def _integer(data: bytes, at: int) -> int:
    return int(struct.unpack_from("<i", data, at)[0])


def _string(data: bytes, at: int) -> str:
    return data[at + 4 : at + 4 + 2 * max(_integer(data, at), 0)].decode("utf-16-le", "replace")


def _area(data: bytes, at: int) -> Area:
    row, last_row, column, last_column = struct.unpack_from("<4i", data, at)
    return Area(row + 1, column, last_row + 1, last_column)
