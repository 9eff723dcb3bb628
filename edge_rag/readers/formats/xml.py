"""XML: its values under the names of their elements, like records as a table, and its prose without the tags."""

import base64
import binascii
import io
import mimetypes
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from lxml import etree

from edge_rag import readers
from edge_rag.readers import block_tables, equations, inline, limits
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import About, Block, Field, Heading, Note, Paragraph, Part, Table
from edge_rag.readers.formats import docx, html, odt, txt, xls
from edge_rag.readers.package import Element, attribute, integer, name_of
from edge_rag.readers.runs import PLAIN, Look, Runs
from edge_rag.readers.source import Source

# Entities that the file itself defines are expanded, within libxml2's limits. No other file is ever opened.
_PARSER = etree.XMLParser(resolve_entities="internal", no_network=True, huge_tree=True, remove_pis=True)
_DECLARATION = re.compile(r"\A\s*<\?xml[^>]*\?>")
_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,50}?encoding\s*=\s*["']([\w:.-]+)""")
_MARKUP = re.compile(r"</(p|div|span|a|b|i|em|strong|li|td|h[1-6]|en-note)>|<br\s*/?>", re.I)
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{60,}\s*){2,}+[A-Za-z0-9+/]*={0,2}|[A-Za-z0-9+/]{200,}={0,2}")
_SHIFTS = {"sup": 1, "superscript": 1, "sub": -1, "subscript": -1}
_INLINE = {"a", "b", "i", "u", "em", "strong", "span", "emphasis", "bold", "italic", "link", "code", *_SHIFTS}
_STRUCK = {"del", "strike", "strikethrough"}
_PARAGRAPHS = {"p", "para", "paragraph", "simpara"}
# Elements that are documents of their own: the notes of an export, and the entries of a feed.
_DOCUMENTS = {"note", "item", "entry"}
_TABLES = {"table", "informaltable"}
_LABEL_NAMES = 4
_WIDEST = 100


def read(source: Source) -> Iterator[Block]:
    root = _parsed(source)
    source.stream.seek(0)
    kind = ("", "") if root is None else (str(root.tag).rpartition("}")[0], name_of(root))
    if root is None:
        yield from txt.read(source)
    elif kind == ("{urn:schemas-microsoft-com:office:spreadsheet", "Workbook"):
        yield from xls.read(source)
    elif kind[1] == "wordDocument":
        yield from docx.read_flat(source, root)
    elif kind[0].endswith("/xmlPackage"):
        data = _zipped(root)
        name = "document.pptx" if b"ppt/presentation.xml" in data else "document.docx"
        yield from readers.blocks(source.inner(name, io.BytesIO(data), len(data)))
    elif kind[1] == "document" and "opendocument" in kind[0]:
        yield from odt.read(source)
    elif kind[1] == "html":
        yield from html.read(source)
    else:
        yield from map(_comment, reversed(list(root.itersiblings(preceding=True))))
        yield from _blocks(source, root, () if len(root) else (name_of(root),), 1)


def _parsed(source: Source) -> Element | None:
    """None for a file that is too large or is not well formed."""
    if source.size > limits.PIECE_BYTES:
        return None
    data = source.whole()
    declared = _ENCODING.match(data)
    # Editors save in another encoding and leave the declaration, so it is only a claim.
    text = decode(data, declared[1].decode() if declared else source.charset)
    with suppress(etree.XMLSyntaxError):
        return etree.fromstring(_DECLARATION.sub("", text).encode(errors="replace"), _PARSER)
    return None


def _zipped(package: Element) -> bytes:
    """Office's "XML document" holds the parts of a DOCX or PPTX file, one after another."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for part in package.iterfind("{*}part"):
            content = part.find("{*}xmlData/*")
            data = (
                base64.b64decode(part.findtext("{*}binaryData") or "") if content is None else etree.tostring(content)
            )
            archive.writestr(attribute(part, "name").lstrip("/"), data)
    return file.getvalue()


def _blocks(source: Source, element: Element, path: tuple[str, ...], level: int) -> Iterator[Block]:
    label = ".".join(path[-_LABEL_NAMES:])
    if _is_text(element):
        yield from _text(source, element, label)
    for name, value in _attributes(element):
        yield Field(f"{label}.{name}".lstrip("."), value)
    if _is_text(element):
        return
    title = element.find("{*}title")
    if title is not None and _is_text(title):
        yield Heading(_joined(title), level)
        level += 1
    if (
        name_of(element) in _TABLES
        and (lines := [_line(row) for row in element.iter("{*}row", "{*}tr")])
        and all(line.boxes for line in lines)
    ):
        yield from block_tables.table(block_tables.squared(lines))
        for child in element:
            if child is not title and not any(True for _ in child.iter("{*}row", "{*}tr")):
                text = _joined(child) if name_of(child) else ""
                yield from [Paragraph(text)] if text else []
        return
    for name, alike in groupby((child for child in element if child is not title or not _is_text(child)), name_of):
        group = list(alike)
        if not name:
            yield from map(_comment, group)
        elif table := _table(source, group, ".".join((*path, name)[-_LABEL_NAMES:])):
            yield table
        else:
            for child in group:
                if name in _DOCUMENTS and (own_title := child.findtext("{*}title")):
                    yield Part([About(own_title), *_blocks(source, child, (), 1)])
                else:
                    yield from _blocks(source, child, (*path, name), level)


def _text(source: Source, element: Element, label: str) -> Iterator[Block]:
    raw = "".join(element.itertext()).strip()
    if _is_encoded(raw):
        parent = next(element.iterancestors(), element)
        extension = mimetypes.guess_extension(element.get("content-type") or parent.findtext("{*}mime") or "") or ""
        name = element.get("filename") or parent.findtext(".//{*}file-name") or name_of(element) + extension
        with suppress(binascii.Error):
            yield readers.attachment(source, name, base64.b64decode(raw))
    elif _MARKUP.search(raw):
        markup = re.sub(r"<en-todo\b([^<>]*)>", lambda box: inline.ticked("true" in box[1]) + " ", raw)
        yield from html.fragment(markup.encode(), "utf-8")
    elif raw:
        yield Paragraph(_joined(element)) if name_of(element) in _PARAGRAPHS else Field(label, _joined(element))


def _line(row: Element) -> block_tables.Line:
    """A row of a table as DocBook, DITA, JATS and TEI write it."""
    boxes = []
    for cell in row.iterchildren("{*}entry", "{*}td", "{*}th", "{*}cell"):
        rows = integer(cell.get("rowspan", ""), integer(cell.get("morerows", ""), 0) + 1)
        boxes.append(block_tables.Box([Paragraph(_joined(cell))], integer(cell.get("colspan", ""), 1), rows))
    return block_tables.Line(boxes, name_of(next(row.iterancestors())) == "thead")


def _table(source: Source, records: list[Element], caption: str) -> Table | None:
    """Elements of one name, if each is a flat record of short values."""
    if len(records) < 2 or name_of(records[0]) in _PARAGRAPHS:
        return None
    rows, names = [], dict[str, None]()
    for record in records:
        source.reading.sign_of_life()
        row: dict[str, str] = {}
        for name, value in _values(record, "", 0):
            if name in row or value is None or name.rpartition(".")[2] in _PARAGRAPHS:
                return None
            row[name] = value
        rows.append(row)
        names |= dict.fromkeys(row)
        if len(names) > _WIDEST:
            return None
    header = [name or name_of(records[0]) for name in names]
    return (
        Table([header, *([row.get(name, "") for name in names] for row in rows)], 1, caption)
        if names.keys() - {""}
        else None
    )


def _values(element: Element, path: str, depth: int) -> Iterator[tuple[str, str | None]]:
    """The values within a record, by their paths. None stands for what no cell can hold."""
    yield from ((f"{path}.{name}".lstrip("."), value) for name, value in _attributes(element))
    if _is_text(element):
        text = _joined(element)
        yield from [(path, None if len(text) > 200 or _MARKUP.search(text) else text)] if text else []
        return
    for child in element:
        name = f"{path}.{name_of(child)}".lstrip(".")
        yield from _values(child, name, depth + 1) if name_of(child) and depth < 3 else [(name, None)]


def _is_text(element: Element) -> bool:
    """Whether it holds a value or prose, rather than other elements alone."""
    if (element.text or "").strip() or any((child.tail or "").strip() for child in element):
        return True
    return not len(element) or name_of(element) in _PARAGRAPHS or element.find("{*}math") is not None


def _joined(element: Element) -> str:
    runs = Runs()

    def add(parent: Element, look: Look) -> None:
        runs.add(parent.text or "", look)
        for child in parent:
            name = name_of(child)
            gap = "" if name in _INLINE else " "
            is_struck = look.struck or not _STRUCK.isdisjoint((name, child.get("role")))
            runs.add(gap, look)
            if name == "math":
                runs.add_worded(equations.mathml(child), look)
            elif name:
                add(child, look._replace(struck=is_struck, shift=_SHIFTS.get(name, look.shift)))
            runs.add(gap + (child.tail or ""), look)

    add(element, PLAIN)
    return inline.one_line(runs.take())


def _attributes(element: Element) -> Iterator[tuple[str, str]]:
    for key, value in element.items():
        name = key.rpartition("}")[2]
        if value.strip() and not name.endswith("chemaLocation") and value != "base64" and not _is_encoded(value):
            yield name, value


def _is_encoded(text: str) -> bool:
    """Whether it is base64, which unlike a checksum or a gene mixes both cases with figures."""
    return bool(_BASE64.fullmatch(text)) and all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", "[0-9]"))


def _comment(element: Element) -> Note:
    return Note(inline.one_line(element.text or ""), "comment")
