"""What ZIP, tar and compressed files share: which members are read, and how each is unpacked."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO

from edge_rag import readers
from edge_rag.readers.document import Block, Paragraph
from edge_rag.readers.source import Skipped, Source, Unreadable

_IN_MEMORY_BYTES = 64 << 20
# What macOS, Windows and Office leave in folders.
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")


def is_wanted(source: Source, path: str) -> bool:
    """Whether a member is to be read. Hidden ones are not, as in a folder; that any other is not is reported."""
    names = [name for name in path.split("/") if name not in ("", ".", "..")]
    if not names or any(name.startswith((".", "~$")) or name.lower() in _LITTER for name in names):
        return False
    try:
        readers.format_of(names[-1])
    except Skipped as kind:
        source.warn(f"{path}: was passed over: {kind}")
        return False
    return True


def member(source: Source, path: str, opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Iterator[Block]:
    """A member as a part. If it is damaged, that is reported, and the others are still read."""
    with spool() as file:
        try:
            with opened() as stream:
                yield from unpack(source, stream, file)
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
            yield readers.attachment(source, path.removeprefix("./"), file, size)


@contextmanager
def spool() -> Iterator[IO[bytes]]:
    """A place for unpacked bytes. Readers seek, and a packed stream starts again at each step back."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        yield file


def unpack(source: Source, stream: IO[bytes], file: IO[bytes]) -> Iterator[Block]:
    """Copies a stream within the limit, since no header can be trusted for a size. It yields signs of life."""
    while block := stream.read(1 << 22):
        source.count_unpacked(len(block))
        file.write(block)
        yield Paragraph("")
