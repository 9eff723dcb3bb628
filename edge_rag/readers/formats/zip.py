"""ZIP archives: each file in them that a folder would give."""

import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from edge_rag.readers import archives
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import Block
from edge_rag.readers.source import Skipped, Source

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


def read(source: Source) -> Iterator[Block]:
    with zipfile.ZipFile(source.stream) as archive:
        files = [
            entry for entry in archive.infolist() if not entry.is_dir() and not stat.S_ISLNK(entry.external_attr >> 16)
        ]
        wanted = archives.wanted(source, list(zip(_names(files), files, strict=True)))
        # Refuses a bomb before any work. The bytes are counted again as they are unpacked.
        stated = sum(entry.file_size for _, entry in wanted)
        source.count_unpacked(stated)
        source.count_unpacked(-stated)
        for name, entry in wanted:
            if entry.flag_bits & _ENCRYPTED:
                source.warn(f"{name}: is encrypted; unpack it to ingest it")
            else:
                yield from archives.member(source, name, partial(archive.open, entry))


def _names(files: list[zipfile.ZipInfo]) -> list[str]:
    """Names that are not marked as UTF-8 are in the code page of the computer that packed them."""
    names = [entry.filename.replace("\\", "/") for entry in files]
    legacy = [at for at, entry in enumerate(files) if not entry.flag_bits & _UTF8_NAME and not entry.filename.isascii()]
    with suppress(Skipped, ValueError):
        data = b"\n".join(files[at].filename.encode("cp437") for at in legacy)
        # An accent here and there is too little to detect, and Western Windows writes the format's own code page.
        decoded = decode(data, None if re.search(rb"[\x80-\xff]{3}", data) else "cp850").split("\n")
        for at, name in dict(zip(legacy, decoded, strict=True)).items():
            names[at] = name.replace("\\", "/")
    return names
