"""Other workbooks: XLS, XLSB and OpenDocument."""

from collections.abc import Iterator

from python_calamine import CalamineWorkbook, PasswordError

from edge_rag import readers
from edge_rag.readers import tables
from edge_rag.readers.package import Package
from edge_rag.readers.source import OLE_SIGNATURE, Section, Source, Unreadable


def read(source: Source) -> Iterator[Section]:
    head = source.head()
    if head.startswith(b"PK"):
        Package(source)  # Refuses what is encrypted or unpacks to too much.
    elif not head.startswith(OLE_SIGNATURE):
        # Many a web application's "Excel export" is a page or separated text under this extension.
        name = "export.html" if b"<" in head[:20] else "export.csv"
        yield from readers.read(source.inner(name, source.stream, source.size))
        return
    source.stream.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(source.stream)
    except PasswordError as error:
        raise Unreadable("is encrypted; save a copy without its password") from error
    for name in book.sheet_names:
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        yield from tables.sections(([tables.cell_text(value) for value in row] for row in rows), name)
