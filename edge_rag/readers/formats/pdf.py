"""PDF: opens the file, and hands its pages to `readers.pdf`. Scanned pages go through OCR."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from edge_rag.readers import attachment, ocr
from edge_rag.readers.document import About, Block, useful_title
from edge_rag.readers.pdf import flow, loading
from edge_rag.readers.pdf.headings import Bookmark
from edge_rag.readers.pdf.page import Page
from edge_rag.readers.source import Source, Unreadable

# What comes of a font that does not say which characters its glyphs are.
_UNMAPPED = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
# A scan may carry a little real text: a page number or the scanner's stamp.
_STAMP_CHARACTERS = 60
_OCR_PIXELS = 2000


def read(source: Source) -> Iterator[Block]:
    with _open(source) as document:
        document.init_forms()
        title = useful_title(_metadata(document, "Title"))
        # A filing number or an abbreviation names nothing.
        title = title if (sum(map(str.isalpha, title)) > 2 or not title.isascii()) and title != "(anonymous)" else ""
        yield About(title)
        program = f"{_metadata(document, 'Creator')} {_metadata(document, 'Producer')}"
        yield from flow.blocks(_pages(source, document), _bookmarks(document), program, needs_title=not title)
        for attached in map(document.get_attachment, range(document.count_attachments())):
            try:
                data = bytes(attached.get_data())
            except pypdfium2.PdfiumError:
                continue  # A link to a file elsewhere.
            yield attachment(source, attached.get_name(), data)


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


def _metadata(document: Any, key: str) -> str:
    try:
        return str(document.get_metadata_value(key))
    except UnicodeDecodeError:
        return ""


def _pages(source: Source, document: Any) -> Iterator[Page]:
    unread: list[int] = []
    has_text = False
    for number in range(1, len(document) + 1):
        try:
            printed = document[number - 1]
            page = loading.load(document, printed, number)
        except pypdfium2.PdfiumError:
            source.warn(f"page {number} is damaged")
            continue
        text = _text(page)
        is_garbled = len(_UNMAPPED.findall(text)) * 3 > len(text)
        if is_garbled:
            page.lines, page.sideways, text = [], {}, ""
        if is_garbled or (len(text) < _STAMP_CHARACTERS and _is_picture(page, has_text=bool(text))):
            if ocr.available():
                scan = ocr.recognise(printed.render(scale=_OCR_PIXELS / max(printed.get_size())).to_pil(), number)
                scan.asides = page.asides
                page = max(page, scan, key=lambda page: len(_text(page)))
            else:
                unread.append(number)
        printed.close()
        has_text |= bool(page.asides or (_text(page) and number not in unread[-1:]))
        yield page
    if unread and not has_text:
        raise Unreadable(ocr.NEEDED)
    if unread:
        source.warn(f"{_listed(unread)} {ocr.NEEDED}")


def _text(page: Page) -> str:
    return " ".join([line.text for line in chain(page.lines, *page.sideways.values())])


def _is_picture(page: Page, has_text: bool) -> bool:
    """Whether the page is mostly images, or has no text and many shapes, as outlined letters are."""
    covered = sum(picture.width * picture.height for picture in page.drawing.pictures)
    return covered > 0.5 * page.box.width * page.box.height if has_text else covered > 0 or page.drawing.shapes > 50


def _listed(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"page {numbers[0]}"
    return f"each of {len(numbers)} pages ({', '.join(map(str, numbers[:5]))}{', ...' * (len(numbers) > 5)})"


def _bookmarks(document: Any) -> dict[int, list[Bookmark]]:
    by_page = defaultdict(list)
    for bookmark in document.get_toc():
        if (target := bookmark.get_dest()) and (index := target.get_index()) is not None:
            by_page[index + 1].append(Bookmark(bookmark.level + 1, bookmark.get_title()))
    return by_page
