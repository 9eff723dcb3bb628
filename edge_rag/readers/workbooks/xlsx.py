"""Excel's workbooks since 2007, transitional or strict. Sheets are streamed."""

import datetime
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cache

from edge_rag.index.records import Locator
from edge_rag.readers import drawing, number_formats, symbols
from edge_rag.readers.document import About, Block, Cell, Note
from edge_rag.readers.package import Element, Package, attribute, name_of
from edge_rag.readers.runs import Look, Runs
from edge_rag.readers.source import Source, check_piece
from edge_rag.readers.workbooks import sheets
from edge_rag.readers.workbooks.sheets import Scattered, Sheet, Style

_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_AFTER_THE_CELLS = re.compile(rb"<(?:\w+:)?(mergeCell|hyperlink)\s([^<>]*)>")
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']([^"']*)""")
# A thread is also stored as a plain comment, after a notice for older versions of Excel.
_THREAD_NOTICE = re.compile(r"\A\[[^]]+]\n.*?linkid=870924\s*", re.S)
_SHIFTS = {"superscript": 1, "subscript": -1}
_column_of = cache(sheets.column_of)


class SharedStrings:
    """Kept as UTF-8 end to end, which takes a third of the memory that a list would."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._data, self._ends = bytearray(), array("I", [0])
        for text in texts:
            self._data += text.encode(errors="surrogatepass")
            check_piece(len(self._data), "the text of its cells")
            self._ends.append(len(self._data))

    def __getitem__(self, index: int) -> str:
        return self._data[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")


def read(source: Source, package: Package) -> Iterator[Block]:
    main = package.main_part()
    book, parts = package.xml(main), package.relations(main)
    cells = _Cells(package, main, book)
    yield About(package.title())
    for entry in book.iterfind("{*}sheets/{*}sheet"):
        sheet, relation = Sheet(entry.get("name", "")), parts.get(attribute(entry, "id"))
        if entry.get("state") == "veryHidden":  # Only a macro can show it.
            continue
        if relation is None:
            source.warn(f"its sheet {sheet.name} is missing")
            continue
        _add_merges_and_links(sheet, package, relation.part)
        for part in package.related(relation.part, "comments"):
            for comment in package.xml(part).iter("{*}comment"):
                if area := sheets.area_of(comment.get("ref", "")):
                    sheet.notes[area.row, area.column] = _THREAD_NOTICE.sub("", _rich(comment.find("{*}text")))
        yield sheet.table(cells.rows(relation.part))
        yield from text_boxes(package, relation.part, sheet.name)


def text_boxes(package: Package, part: str, sheet: str) -> Iterator[Block]:
    for drawn in package.related(part, "drawing"):
        texts = (drawing.paragraphs(shape) for shape in package.xml(drawn).iter("{*}sp"))
        yield from (Note(text, "text box", Locator(sheet=sheet)) for text in dict.fromkeys(texts))
        # A chart's numbers are those of the cells.
        titles = (title for chart in package.related(drawn, "chart") for title in package.xml(chart).iter("{*}title"))
        yield Note("; ".join(filter(None, map(drawing.paragraphs, titles))), "chart", Locator(sheet=sheet))


def _add_merges_and_links(sheet: Sheet, package: Package, part: str) -> None:
    """They come after the cells. Searching the bytes for them is far quicker than parsing the sheet twice."""
    addresses, rest = package.links(part), b""
    with package.stream(part) as stream:
        while block := stream.read(1 << 20):
            whole, bracket, rest = (rest + block).rpartition(b">")
            rest = rest[-(1 << 16) :]
            for name, written in _AFTER_THE_CELLS.findall(whole + bracket):
                attributes = dict(_ATTRIBUTE.findall(written.decode(errors="replace")))
                if not (area := sheets.area_of(attributes.get("ref", ""))):
                    continue
                if name == b"mergeCell":
                    sheet.merges.append(area)
                else:
                    sheet.links[area.row, area.column] = addresses.get(attributes.get("id", ""), "")


class _Cells:
    def __init__(self, package: Package, main: str, book: Element) -> None:
        self._package = package
        self._from_1904 = attribute(book.find("{*}workbookPr"), "date1904") in ("1", "true")
        # A program that cannot calculate asks Excel to, and may write 0 for every result meanwhile.
        self._doubts_zeros = attribute(book.find("{*}calcPr"), "fullCalcOnLoad") in ("1", "true")
        self._styles = dict(item for part in package.related(main, "styles") for item in _styles(package.xml(part)))
        # For each shared text of several runs, how much of its start is in its cell's font.
        self._unstyled_lengths: dict[int, int] = {}
        self._strings = SharedStrings(
            text for part in package.related(main, "sharedStrings") for text in self._of(part)
        )

    def _of(self, part: str) -> Iterator[str]:
        with self._package.stream(part) as stream:
            for index, holder in enumerate(sheets.streamed(stream, "si")):
                if len(holder) and len(holder[0]):
                    self._unstyled_lengths[index] = 0 if len(holder[0]) > 1 else len(holder[0][0].text or "")
                yield _rich(holder)

    def rows(self, part: str) -> Iterator[Scattered]:
        number = 0
        with self._package.stream(part) as stream:
            for row in sheets.streamed(stream, "row"):
                number, column, cells = int(float(row.get("r") or number + 1)), -1, {}
                for cell in row.iterchildren("{*}c"):
                    letters = cell.get("r", "").rstrip("0123456789")
                    column = _column_of(letters[:3]) if letters else column + 1
                    if len(cell):
                        cells[column] = self._cell(cell)
                yield number, cells

    def _cell(self, cell: Element) -> Cell | str:
        kind, style = cell.get("t", "n"), self._styles.get(cell.get("s", "0")) or Style()
        children = {name_of(child): child for child in cell}
        written = children["v"].text if "v" in children else None
        if "is" in children:
            return style.cell(_rich(children["is"], style.font))
        if "f" in children and ((not written and kind != "str") or (written == "0" and self._doubts_zeros)):
            return sheets.unsaved(children["f"].text or "")
        if not written:
            return ""
        try:
            match kind:
                case "s":
                    text = self._strings[int(written)]
                    end = self._unstyled_lengths.get(int(written), len(text))
                    return style.cell(symbols.shown(text[:end], style.font) + text[end:])
                case "b":
                    return style.cell(written in ("1", "true"))
                case "d":
                    moment = datetime.datetime.fromisoformat(written).replace(tzinfo=None)
                    return style.cell(Cell(number_formats.text_of(moment), moment))
                case "n":
                    return style.cell(float(written), self._from_1904)
        except ValueError:
            pass  # Exporters put words in cells that they call numbers.
        return style.cell(symbols.shown(_unescaped(written), style.font))


def _styles(root: Element) -> Iterator[tuple[str, Style]]:
    codes = {str(number): code for number, code in number_formats.BUILT_IN.items()}
    codes |= {item.get("numFmtId", ""): item.get("formatCode", "") for item in root.iterfind("{*}numFmts/*")}
    fonts = {str(number): font for number, font in enumerate(root.iterfind("{*}fonts/{*}font"))}
    for number, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
        font = fonts.get(style.get("fontId", ""))
        code = codes.get(style.get("numFmtId", ""), "")
        yield str(number), Style(code, _has(font, "b"), _has(font, "strike"), _setting(font, "name"))


def _setting(font: Element | None, name: str) -> str:
    return "" if font is None else attribute(font.find(f"{{*}}{name}"), "val")


def _has(font: Element | None, name: str) -> bool:
    setting = None if font is None else font.find(f"{{*}}{name}")
    return setting is not None and setting.get("val") not in ("0", "false")


def _rich(holder: Element | None, cell_font: str = "") -> str:
    """Without the phonetic guides of Japanese."""
    if holder is not None and len(holder) == 1 and not len(holder[0]):
        return symbols.shown(_unescaped(holder[0].text or ""), cell_font)
    runs = Runs()
    for child in () if holder is None else holder.iterchildren("{*}t", "{*}r"):
        text, font = child.findtext("{*}t") if len(child) else child.text, child.find("{*}rPr")
        shift = _SHIFTS.get(_setting(font, "vertAlign"), 0)
        runs.add(
            _unescaped(text or ""), Look(_setting(font, "rFont") or cell_font, struck=_has(font, "strike"), shift=shift)
        )
    return runs.take()


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text) if "_x" in text else text
