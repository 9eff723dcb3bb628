"""A small typesetter, which writes the content streams of test PDFs. Heights are measured from the top of the page."""

import ctypes
import io
from dataclasses import replace
from functools import cache

import pypdfium2
import pypdfium2.raw as pdfium

from edge_rag import readers
from edge_rag.readers.document import Merged, Paragraph, Table
from edge_rag.readers.source import Source
from tests.support.documents import PDF_FONTS, pdf

HEIGHT = 792


@cache
def _widths(font):
    document, found = pypdfium2.PdfDocument.new(), ctypes.c_float()
    handle = pdfium.FPDFText_LoadStandardFont(document, PDF_FONTS[font].encode())
    widths = {}
    for code in range(32, 127):
        pdfium.FPDFFont_GetGlyphWidth(handle, code, 1, found)
        widths[chr(code)] = found.value
    pdfium.FPDFFont_Close(handle)
    return widths


def width(words, size=10, font="F"):
    return size * sum(_widths(font)[character] for character in words)


def text(x, y, words, size=10, font="F", align="left", state=""):
    """One line, with its baseline at `y`. `state` holds operators, such as a colour, for it alone."""
    if align != "left":
        x -= width(words, size, font) / (2 if align == "centre" else 1)
    escaped = words.replace("(", "\\(").replace(")", "\\)")
    return f"q {state} BT /{font} {size} Tf {x:.2f} {HEIGHT - y:.2f} Td ({escaped}) Tj ET Q\n" if words else ""


def lines(x, y, rows, pitch=12, **style):
    return "".join(text(x, y + pitch * index, row, **style) for index, row in enumerate(rows))


def wrapped(words, measure, size=10, font="F"):
    rows = []
    for word in words.split():
        if rows and width(f"{rows[-1]} {word}", size, font) <= measure:
            rows[-1] += f" {word}"
        else:
            rows.append(word)
    return rows


def stroke(x0, y0, x1, y1):
    return f"0.5 w {x0:.2f} {HEIGHT - y0:.2f} m {x1:.2f} {HEIGHT - y1:.2f} l S\n"


def rectangle(x, y, across, down, grey=None):
    """An outline, or with `grey` a filled area."""
    shape = f"{x:.2f} {HEIGHT - y - down:.2f} {across:.2f} {down:.2f} re"
    return f"0.5 w {shape} S\n" if grey is None else f"q {grey} g {shape} f Q\n"


def table(rows, edges, y=100, aligns=(), look="plain", padding=2, settle="top", bold_rows=1, by_columns=False):
    """Cells between `edges`, wrapped to fit. `look` is plain, rules, bars, grid or stripes."""
    shapes, cells, top = "", [], y
    for number, row in enumerate(rows):
        font = "B" if number < bold_rows else "F"
        texts = [wrapped(cell, edges[at + 1] - edges[at] - 14, font=font) for at, cell in enumerate(row)]
        count = max(map(len, texts))
        bottom = y + 12 * count + 2 * padding
        for at, own in enumerate(texts):
            align = aligns[at] if aligns else "left"
            x = {"left": edges[at] + 7, "right": edges[at + 1] - 7, "centre": (edges[at] + edges[at + 1]) / 2}[align]
            drop = 12 * (count - len(own)) * {"top": 0, "middle": 0.5, "bottom": 1}[settle]
            cells.append((at, lines(x, y + padding + 9 + drop, own, font=font, align=align)))
        if look in ("rules", "grid") or (look == "bars" and number in (0, len(rows) - 1)):
            shapes += stroke(edges[0], bottom, edges[-1], bottom)
        if look == "stripes" and number % 2:
            shapes += rectangle(edges[0], y, edges[-1] - edges[0], bottom - y, grey=0.9)
        y = bottom
    if look in ("grid", "bars"):
        shapes += stroke(edges[0], top, edges[-1], top) + "".join(stroke(x, top, x, y) for x in edges)
    return shapes + "".join(cell for _, cell in (sorted(cells, key=lambda cell: cell[0]) if by_columns else cells))


def blocks_of(*pages, **keys):
    """What the reader finds on pages, without what is blank."""
    data = pdf(*pages, **keys)
    found = readers.blocks(Source("a.pdf", io.BytesIO(data), len(data)))
    found = [replace(block, rows=list(block.rows)) if isinstance(block, Table) else block for block in found]
    return [block for block in found if hasattr(block, "place") and block != Paragraph("")]


def cells_of(block):
    """A table's rows, with "<" and "^" where a cell is merged with its neighbour."""
    assert isinstance(block, Table), block
    signs = {Merged.LEFT: "<", Merged.ABOVE: "^"}
    return [[signs.get(cell) or " ".join(cell.split()) for cell in row.cells] for row in block.rows]
