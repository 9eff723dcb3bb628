"""Workbooks of every kind, told apart by their content: exporters put any of them under any extension."""

import re
from collections.abc import Iterator

from edge_rag import readers
from edge_rag.readers.document import About, Block
from edge_rag.readers.package import Package
from edge_rag.readers.source import OLE_SIGNATURE, Source, Unreadable
from edge_rag.readers.workbooks import excel_xml, ods, xlsb, xlsx

# Before Excel 5 a workbook was bare records, with no container.
_FIRST_RECORD = re.compile(rb"\x09[\x00\x02\x04\x08][\x04\x06\x08\x10]\x00")


def read(source: Source) -> Iterator[Block]:
    head = source.head()
    markup = head.replace(b"\0", b"")
    if head.startswith(b"PK\x03\x04"):
        package = Package(source)
        if "content.xml" in package:
            yield About(package.title())
            with package.stream("content.xml") as content:
                yield from ods.read(content)
        else:
            yield from (xlsb if package.main_part().endswith(".bin") else xlsx).read(source, package)
    elif head.startswith(OLE_SIGNATURE) or _FIRST_RECORD.match(head):
        from edge_rag.readers.workbooks import xls

        yield from xls.read(source)
    elif re.search(rb"<(\w+:)?Workbook\b", markup):
        yield from excel_xml.read(source.stream)
    elif b"<office:document" in markup:
        yield from ods.read(source.stream)
    elif not head or (b"\0\0\0\0" in head):
        raise Unreadable("is damaged, or is not really a workbook" if head else "is empty")
    else:
        # Many a web application's "Excel export" is a page or separated text.
        name = "export.html" if b"<" in markup[:20] else "export.mht" if b"MIME-Version" in markup else "export.csv"
        yield from readers.blocks(source.inner(name, source.stream, source.size))
