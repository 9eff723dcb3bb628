"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

ABANDONED_S = 3600  # the age at which a partial file can only be a dead process's


@contextlib.contextmanager
def atomic_write(path: Path, private: bool = False, sync: bool = False) -> Iterator[BinaryIO]:
    """Any number of processes may write one path at once. Until it is whole, the file's name ends in `.partial`.

    A `private` file, and its folder if that is new, can be read only by its owner. With `sync`, it is whole even after
    a power cut.
    """
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    for name in os.listdir(path.parent):
        if name.startswith(f"{path.name}.") and name.endswith(".partial"):
            delete_if_abandoned(path.with_name(name))
    draft = path.with_name(f"{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def delete_if_abandoned(draft: Path) -> None:
    with contextlib.suppress(OSError):
        if time.time() - draft.stat().st_mtime > ABANDONED_S:
            draft.unlink()
