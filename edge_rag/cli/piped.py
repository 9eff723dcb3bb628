"""A document that arrives on standard input. It gets a library of its own, which is deleted afterwards."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from edge_rag.cli.options import standard_input
from edge_rag.cli.output import warn

NAME = "standard input"
PATIENCE_S = 5.0  # a script may hand down a pipe that nothing will ever write to

Value = TypeVar("Value")


def offered(has_library: Callable[[], bool]) -> bytes | None:
    """What is piped or redirected to the command, if anything is."""
    try:
        mode = os.fstat(number := sys.stdin.fileno()).st_mode
        # A file that has been read in part is a shell loop's, which takes its lines from it.
        if not (stat.S_ISFIFO(mode) or (stat.S_ISREG(mode) and os.lseek(number, 0, os.SEEK_CUR) == 0)):
            return None
    except (OSError, ValueError):
        return None
    if stat.S_ISFIFO(mode) and not _arrives(number) and has_library():
        warn(f"Note: {NAME} gave nothing in {PATIENCE_S:g} s, so the library is asked. `--docs -` waits for it.")
        return None
    if (data := standard_input()).strip():
        return data
    warn(f"Note: {NAME} is empty, so the library is asked.")
    return None


@contextmanager
def stored(data: bytes) -> Iterator[tuple[Path, Path]]:
    """The document's file and its library's, in a folder that only the user can enter."""
    import tempfile

    from edge_rag import stored_kv

    with tempfile.TemporaryDirectory(prefix="edge-rag-", ignore_cleanup_errors=True) as name:
        folder = Path(os.path.realpath(name))
        file, library = folder / NAME, folder / "library.db"
        file.write_bytes(data)
        try:
            yield file, library
        finally:
            stored_kv.forget(library, [str(file)])


def unplaced(value: Value, file: Path) -> Value:
    """A result with the document's name wherever it has its path, which will not exist by the time it is read."""

    def change(item: Any) -> Any:
        if isinstance(item, str):
            return item.replace(str(file), NAME)
        if type(item) in (tuple, list):
            return type(item)(map(change, item))
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{each.name: change(getattr(item, each.name)) for each in fields(item) if each.init})
        return item

    changed: Value = change(value)
    return changed


def _arrives(pipe: int) -> bool:
    """Whether text, or the end, comes in time."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        deadline = time.monotonic() + PATIENCE_S
        try:
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        except OSError:  # the writer has closed it
            pass
        return True
    import select

    return bool(select.select([pipe], [], [], PATIENCE_S)[0])
