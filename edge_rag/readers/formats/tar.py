"""Tar archives: each file in them that a folder would give."""

import tarfile
from collections.abc import Iterator
from functools import partial
from typing import IO

from edge_rag.readers import archives
from edge_rag.readers.document import Block, Paragraph
from edge_rag.readers.source import Source


def read(source: Source) -> Iterator[Block]:
    with tarfile.open(fileobj=source.stream, mode="r:", errors="backslashreplace", encoding="utf-8") as archive:
        try:
            for entry in archive:
                if entry.isfile() and archives.is_wanted(source, entry.name):
                    yield from archives.member(source, entry.name, partial(_opened, archive, entry))
                yield Paragraph("")
        except tarfile.ReadError:
            source.warn("is cut short, and its last files are missing")
            return
        # At a damaged header, tarfile stops without a word.
        source.stream.seek(archive.offset)
        if source.stream.read(tarfile.BLOCKSIZE).strip(b"\0"):
            source.warn("is damaged, and its last files are missing")


def _opened(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> IO[bytes]:
    stream = archive.extractfile(entry)
    assert stream is not None
    return stream
