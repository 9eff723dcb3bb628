"""PDF: page by page, with form values, comments and attachments. Scanned pages go through OCR."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from edge_rag.index.records import Locator
from edge_rag.readers import layout, ocr, pdf_text, read_attachment
from edge_rag.readers.outline import HeadingPath, useful_title
from edge_rag.readers.source import Section, Source, Unreadable

# What comes of a font that does not say which characters its glyphs are.
_UNMAPPED = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
# A scan may carry a little real text: a page number or the scanner's stamp.
_STAMP_CHARACTERS = 60
_OCR_PIXELS = 2000
_COMMENTS = {pdfium.FPDF_ANNOT_TEXT, pdfium.FPDF_ANNOT_FREETEXT, pdfium.FPDF_ANNOT_HIGHLIGHT}


def read(source: Source) -> Iterator[Section]:
    with _open(source) as document:
        document.init_forms()
        title = useful_title(document.get_metadata_value("Title"))
        bookmarks = _bookmarks(document)
        path = HeadingPath()
        unread: list[int] = []
        has_text = False
        for index in range(len(document)):
            try:
                page = document[index]
            except pypdfium2.PdfiumError:
                source.warn(f"page {index + 1} is damaged")
                continue
            text = layout.arrange(list(pdf_text.lines_of(page)))
            garbled = len(_UNMAPPED.findall(text)) * 3 > len(text)
            if garbled or (len(text) < _STAMP_CHARACTERS and _is_picture(page, text)):
                text = "" if garbled else text
                if ocr.available():
                    picture = page.render(scale=_OCR_PIXELS / max(page.get_size())).to_pil()
                    text = max(text, ocr.recognise(picture), key=len)
                else:
                    unread.append(index + 1)
            annotations = "\n".join(_annotations(document, page))
            page.close()
            has_text |= bool(annotations or (text and index + 1 not in unread[-1:]))
            text = "\n\n".join(filter(None, [text, annotations]))
            for piece in _divided(text, bookmarks[index], path):
                yield Section(piece, Locator(page=index + 1, headings=path.names), title)
        if unread and not has_text:
            raise Unreadable(ocr.NEEDED)
        if unread:
            source.warn(f"{_pages(unread)} {ocr.NEEDED}")
        for attachment in map(document.get_attachment, range(document.count_attachments())):
            try:
                data = bytes(attachment.get_data())
            except pypdfium2.PdfiumError:
                continue  # A link to a file elsewhere.
            yield from read_attachment(source, attachment.get_name(), data)


def _open(source: Source) -> Any:
    for password in (None, *source.reading.passwords):
        try:
            return pypdfium2.PdfDocument(source.stream, password=password)
        except UnicodeEncodeError:
            continue  # A password that was typed in another encoding than the system's.
        except pypdfium2.PdfiumError as error:
            if error.err_code == pdfium.FPDF_ERR_SECURITY:
                raise Unreadable("is encrypted with a certificate or DRM; save a copy without it") from error
            if error.err_code != pdfium.FPDF_ERR_PASSWORD:
                raise
    if source.reading.passwords:
        raise Unreadable("needs a password, and none of those given opens it")
    raise Unreadable("needs a password; give it with --password")


def _is_picture(page: Any, text: str) -> bool:
    """Whether the page is mostly images, or has no text and many shapes, as outlined letters are."""
    covered, shapes = 0.0, 0
    for item in page.get_objects():
        shapes += item.type == pdfium.FPDF_PAGEOBJ_PATH
        if item.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            left, bottom, right, top = item.get_bounds()
            covered += (right - left) * (top - bottom)
    width, height = page.get_size()
    return bool(covered > 0.5 * width * height) if text else covered > 0 or shapes > 50


def _pages(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"page {numbers[0]}"
    return f"each of {len(numbers)} pages ({', '.join(map(str, numbers[:5]))}{', ...' * (len(numbers) > 5)})"


def _bookmarks(document: Any) -> dict[int, list[tuple[int, str]]]:
    """The level and title of the bookmarks on each page."""
    by_page = defaultdict(list)
    for bookmark in document.get_toc():
        if (target := bookmark.get_dest()) and (index := target.get_index()) is not None:
            by_page[index].append((bookmark.level + 1, bookmark.get_title()))
    return by_page


def _divided(text: str, bookmarks: list[tuple[int, str]], path: HeadingPath) -> Iterator[str]:
    """A page's text, cut where a bookmark's title is printed. `path` follows the piece last yielded."""
    start = body = 0
    for level, heading in bookmarks:
        words = r"\s*".join(map(re.escape, heading.split()[:30]))
        if found := re.compile(rf"^[\d. ]{{0,12}}{words}", re.I | re.M).search(text, body):
            if len(text[body : found.start()].strip()) > _STAMP_CHARACTERS:
                yield text[start : found.start()]
                start = found.start()
            body = found.end()
        path.enter(level, heading)
    yield text[start:]


def _annotations(document: Any, page: Any) -> Iterator[str]:
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        kind = pdfium.FPDFAnnot_GetSubtype(annotation)
        if kind == pdfium.FPDF_ANNOT_WIDGET:
            yield from _field(document.formenv, annotation)
        elif kind in _COMMENTS and (comment := _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")):
            yield comment
        pdfium.FPDFPage_CloseAnnot(annotation)


def _field(form: Any, widget: Any) -> Iterator[str]:
    if form:
        kind = pdfium.FPDFAnnot_GetFormFieldType(form, widget)
        is_button = kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON)
        if is_button and not pdfium.FPDFAnnot_IsChecked(form, widget):
            return
        value = _string(pdfium.FPDFAnnot_GetFormFieldValue, form, widget)
        name = _string(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        name = name or _string(pdfium.FPDFAnnot_GetFormFieldName, form, widget)
    else:
        # Merging PDFs often keeps the widgets and loses the form that they belong to.
        name, value = (_string(pdfium.FPDFAnnot_GetStringValue, widget, key) for key in (b"T", b"V"))
    if value and value != "Off":
        yield f"{name}: {value}" if name else value


def _string(getter: Any, *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace").strip()
