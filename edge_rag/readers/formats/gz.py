"""One file of any format, compressed with gzip, bzip2 or xz."""

import bz2
import gzip
import lzma
from collections.abc import Iterator
from typing import IO, cast

from edge_rag import readers
from edge_rag.readers.source import Section, Source


def read(source: Source) -> Iterator[Section]:
    name, _, extension = source.name.rpartition(".")
    codec = {"bz2": bz2, "xz": lzma}.get(extension.lower(), gzip)
    with cast(IO[bytes], codec.open(source.stream)) as unpacked:
        readers.format_of(name)
        inner = source.inner(name, unpacked, 0)
        # No header can be trusted for the size, and finding it first refuses a bomb before anything is embedded.
        while block := unpacked.read(1 << 22):
            source.count_unpacked(len(block))
            inner.size += len(block)
        yield from readers.read(inner)
