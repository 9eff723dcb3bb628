"""What ZIP, tar and compressed files share: which members are read, and how each is unpacked."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO, TypeVar

from edge_rag import readers
from edge_rag.readers import clutter
from edge_rag.readers.document import Block
from edge_rag.readers.source import Skipped, Source, Unreadable

_IN_MEMORY_BYTES = 64 << 20
# What macOS, Windows and Office leave in folders.
_LITTER = re.compile(r"__macosx|\.ds_store|\._.*|thumbs\.db|desktop\.ini|~\$.*", re.I)
_Entry = TypeVar("_Entry")


def wanted(source: Source, members: Sequence[tuple[str, _Entry]]) -> list[tuple[str, _Entry]]:
    """The members, given with their paths, that a folder would give. The others are reported, a folder of them once."""
    root = _Folder()
    paths = [[name for name in path.split("/") if name not in ("", ".", "..")] for path, _ in members]
    for names in paths:
        folder = root
        for name in names:
            folder = folder[name]
    kept, passed_over = [], {}
    for names, (_, entry) in zip(paths, members, strict=True):
        if not names or any(_LITTER.fullmatch(name) for name in names):
            continue
        depth, kind = _obstacle(root, names)
        if kind:
            passed_over["/".join(names[:depth])] = kind
        else:
            kept.append(("/".join(names), entry))
    for path, kind in passed_over.items():
        source.warn(f"{path}: was passed over: {kind}")
    return kept


class _Folder(dict[str, "_Folder"]):
    def __missing__(self, name: str) -> "_Folder":
        return self.setdefault(name, _Folder())


def _obstacle(folder: _Folder, names: list[str]) -> tuple[int, str | None]:
    """Why a path is not read, if it is not, and how many of its names lead up to the cause."""
    for depth, name in enumerate(names, 1):
        folder = folder[name]
        if kind := "hidden" if name.startswith(".") else clutter.kind_of(name, folder.keys()) if folder else None:
            return depth, kind
    try:
        readers.format_of(names[-1])
    except Skipped as skipped:
        return len(names), str(skipped)
    return 0, None


def member(source: Source, path: str, opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Iterator[Block]:
    """A member as a part. If it is damaged, that is reported, and the others are still read."""
    with spool() as file:
        try:
            with opened() as stream:
                unpack(source, stream, file)
        except (Unreadable, MemoryError):
            raise
        except NotImplementedError:
            source.warn(f"{path}: is packed by a method that is not supported; unpack it to ingest it")
            return
        except Exception as error:  # Each decompressor has exceptions of its own.
            if isinstance(error, OSError) and error.errno:
                raise
            source.warn(f"{path}: is damaged")
            return
        if size := file.tell():
            yield readers.attachment(source, path, file, size)


@contextmanager
def spool() -> Iterator[IO[bytes]]:
    """A place for unpacked bytes. Readers seek, and a packed stream starts again at each step back."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        yield file


def unpack(source: Source, stream: IO[bytes], file: IO[bytes]) -> None:
    """Copies a stream within the limit, since no header can be trusted for a size."""
    while block := stream.read(1 << 22):
        source.count_unpacked(len(block))
        file.write(block)
        source.reading.sign_of_life()
