"""One file of any format, compressed with gzip, bzip2 or xz."""

import bz2
import gzip
import lzma
from collections.abc import Iterator
from typing import IO, cast

from edge_rag import readers
from edge_rag.readers import archives
from edge_rag.readers.document import Block
from edge_rag.readers.source import Source

_CODECS = {"bz2": bz2, "tbz": bz2, "tbz2": bz2, "xz": lzma, "txz": lzma}


def read(source: Source) -> Iterator[Block]:
    name, _, extension = source.name.rpartition(".")
    name += ".tar" if extension.lower().startswith("t") else ""
    readers.format_of(name)
    with cast(IO[bytes], _CODECS.get(extension.lower(), gzip).open(source.stream)) as packed, archives.spool() as file:
        archives.unpack(source, packed, file)
        size = file.tell()
        if name.lower().endswith(".tar"):
            source.count_unpacked(-size)  # Its members are counted as they are read.
        yield from readers.blocks(source.inner(name, file, size))
