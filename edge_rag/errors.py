"""The one family of exceptions. Each message names the cause and the remedy, and is fit to show as it is."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class EdgeRagError(Exception):
    """The base of everything that edge-rag raises on purpose."""


class InputError(EdgeRagError, ValueError):
    """A path, question or setting that cannot be used."""


class ContextError(InputError):
    """A prompt that the model's context cannot hold."""


class LibraryError(EdgeRagError):
    """A library that is empty, busy, damaged or not a library."""


class ModelError(EdgeRagError):
    """A model that cannot be found, read or run."""


class DownloadError(ModelError):
    """A model that is not on disk and cannot be fetched."""


class StorageError(EdgeRagError):
    """A disk that is full, or a file that the system will not read or write."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def storage_error(error: OSError, place: os.PathLike[str] | str | None = None) -> StorageError:
    """`place` is named where the system's error names no file, as a failed write does not."""
    where = error.filename or place
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        what = f"no room to write {where}" if where else "no room to write"
        return StorageError(f"The disk is full: {what}. Free some space, or set EDGE_RAG_HOME to another disk.")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        remedy = "Check its permissions, or set EDGE_RAG_HOME to a folder of your own."
    else:
        remedy = "Check the path and its disk."
    return StorageError(f"Cannot use {where or 'a file'}: {error.strerror or error}. {remedy}")


@contextmanager
def translated(place: os.PathLike[str] | str | None = None) -> Iterator[None]:
    """Turn the faults of the index, the runtime and the system into this module's. Every public call runs in it."""
    try:
        yield
    except BrokenPipeError:
        raise  # from a caller's progress callback: not a fault of any file
    except OSError as error:
        raise storage_error(error, place) from error
    except MemoryError as error:
        raise EdgeRagError("Out of memory. Close other programs, or use a smaller model or context.") from error
    except Exception as error:
        # Imported only now, so that a command starts quickly, and running a model loads nothing of the index.
        from edge_rag.index.errors import IndexFault
        from edge_rag.runtime import ContextOverflow, InputFault, ModelFault

        of_the_runtime = (InputFault, InputError), (ContextOverflow, ContextError), (ModelFault, ModelError)
        for fault, public in (*of_the_runtime, (IndexFault, LibraryError)):
            if isinstance(error, fault):
                raise public(str(error)) from error
        raise
