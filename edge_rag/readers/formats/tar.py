"""Tar archives: each file in them that a folder would give."""

import tarfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

from edge_rag.readers import archives
from edge_rag.readers.document import Block
from edge_rag.readers.source import Source


def read(source: Source) -> Iterator[Block]:
    with tarfile.open(fileobj=source.stream, mode="r:", errors="backslashreplace", encoding="utf-8") as archive:
        files = []
        with suppress(tarfile.ReadError):
            for entry in archive:
                files += [(entry.name, entry)] if entry.isfile() else []
                source.reading.sign_of_life()
        # At a damaged header, tarfile stops without a word. A whole archive ends in zeros.
        source.stream.seek(archive.offset)
        if (end := source.stream.read(tarfile.BLOCKSIZE)).strip(b"\0") or not end:
            source.warn("is damaged or cut short, and its last files may be missing")
        for name, entry in archives.wanted(source, files):
            yield from archives.member(source, name, partial(_opened, archive, entry))


def _opened(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> IO[bytes]:
    stream = archive.extractfile(entry)
    assert stream is not None
    return stream
