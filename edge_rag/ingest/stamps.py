"""What a library remembers of each file, to tell whether it has changed."""

import os
from itertools import islice
from typing import NamedTuple

from edge_rag.index.records import Stamp
from edge_rag.ingest.names import path_of, upwards
from edge_rag.ingest.walk import File, look_at


class Digest(NamedTuple):
    """What a stamp's digest holds. The change time shows an edit that kept the size and the modification time."""

    readers_version: str = ""
    ctime_ns: str = ""
    disk: str = ""  # see disks.py
    checksum: str = ""  # empty if the text is not the whole file's
    depth: str = ""  # how far it lies below the outermost folder that it was ingested with
    named: str = ""  # "1" if it has been named outright

    @classmethod
    def of(cls, stamp: Stamp | None) -> "Digest":
        return cls(*stamp.digest.split(":")[: len(cls._fields)]) if stamp else cls()

    @property
    def levels(self) -> int:
        return int(self.depth) if self.depth.isdecimal() else 0


def is_of_a_file(stamp: Stamp) -> bool:
    """False for a document that was stored by other means than ingesting."""
    return bool(Digest.of(stamp).ctime_ns) and os.path.isabs(stamp.path)


def root_of(stamp: Stamp) -> str:
    """The folder that it was ingested with, or else its own."""
    *_, root = islice(upwards(stamp.path), max(Digest.of(stamp).levels, 1) + 1)
    return root


def version_of(stamp: Stamp) -> str:
    """It changes when the stored text may have, and not when the file is only touched."""
    digest = Digest.of(stamp)
    return f"{digest.readers_version}:{digest.checksum or (stamp.size, stamp.mtime_ns, digest.ctime_ns)}"


def describes(stamp: Stamp, file: File) -> bool:
    """Moving a file's content to the cloud, or back, changes only its change time."""
    same_ctime = file.is_online_only or Digest.of(stamp).ctime_ns == str(file.ctime_ns)
    return same_ctime and (stamp.size, stamp.mtime_ns) == (file.size, file.mtime_ns)


def is_current(stamp: Stamp) -> bool:
    return isinstance(file := look_at(path_of(stamp.path)), File) and describes(stamp, file)
