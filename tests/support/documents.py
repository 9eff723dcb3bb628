"""Small documents written for the tests, and a way to read them without a worker process."""

import csv
import io
import zipfile
from dataclasses import replace

import openpyxl

from edge_rag import readers
from edge_rag.readers.source import Reading, Source

_RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
WORD_NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def sections_of(name, data, reading=None):
    data = data.encode() if isinstance(data, str) else data
    source = Source(name, io.BytesIO(data), len(data), reading or Reading())
    sections = []
    for piece in readers.read(source):
        sections.append(replace(piece, text=sections.pop().text + piece.text) if piece.continues else piece)
    return [section for section in sections if section.text.strip()]


def text_of(name, data, reading=None):
    return "\n\n".join(section.text for section in sections_of(name, data, reading))


def separated(rows, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(rows)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for column, cell in enumerate(row, 1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
    book.save(file)
    return file.getvalue()


def rezipped(data, change):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return zipped({name: change(archive.read(name)) for name in archive.namelist()})


def zipped(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def docx(body, **parts):
    """`parts` are the contents of the styles, footnotes and so on, by their kind."""

    def relations(targets):
        items = (f'<Relationship Id="{kind}" Type="{_RELATION}/{kind}" Target="{to}"/>' for kind, to in targets.items())
        return f"<Relationships>{''.join(items)}</Relationships>"

    return zipped(
        {
            "_rels/.rels": relations({"officeDocument": "word/document.xml"}),
            "word/_rels/document.xml.rels": relations({kind: f"{kind}.xml" for kind in parts}),
            "word/document.xml": f"<w:document {WORD_NAMESPACES}><w:body>{body}</w:body></w:document>",
            **{f"word/{kind}.xml": f"<w:{kind} {WORD_NAMESPACES}>{xml}</w:{kind}>" for kind, xml in parts.items()},
        }
    )


def paragraph(text, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>"


def placed(x, y, text):
    """PDF operators that paint one line in ten-point Helvetica."""
    return f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET\n"


PDF_FONTS = {"F": "Helvetica", "B": "Helvetica-Bold", "C": "Courier", "S": "Symbol", "W": "Wingdings"}
PDF_PICTURE = "q 600 0 0 780 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID ff> EI Q\n"


def pdf(*pages, page_keys="", catalog_keys="", objects=(), resources=""):
    """A PDF with a page for each content stream. `objects` are numbered from 3, and the pages follow them."""
    first = 3 + len(objects)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog_keys} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        *objects,
    ]
    fonts = (f"/{key} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for key, name in PDF_FONTS.items())
    font = f"/Font << {' '.join(fonts)} >> {resources}"
    for content in pages:
        bodies += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << {font} >> "
            f"/Contents {len(bodies) + 2} 0 R {page_keys} >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    file, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(bodies) + 1
    return (
        f"{file}xref\n0 {count}\n{table}trailer << /Size {count} /Root 1 0 R >>\nstartxref\n{len(file)}\n%%EOF".encode()
    )


def blocks_of(name, data):
    data = data.encode() if isinstance(data, str) else data
    return list(readers.blocks(Source(name, io.BytesIO(data), len(data))))


def lines_of(name, data, reading=None):
    return [line.strip() for line in text_of(name, data, reading).splitlines() if line.strip()]


def line_with(lines, phrase):
    (line,) = [line for line in lines if phrase in line]
    return line
