"""Everything that a command prints goes through here, so that a document cannot drive the terminal."""

import re
import sys

# Exit statuses.
FAILED = 1
SOME_FILES_SKIPPED = 3
INTERRUPTED = 130  # what shells use for Ctrl-C

# Control codes but tab and newline, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "", end: str = "\n") -> None:
    """Print a result, on stdout."""
    print(printable(text), end=end, flush=True)


def warn(text: str) -> None:
    """Print a remark, on stderr."""
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    say(as_json_text(value))


def as_json_text(value: object) -> str:
    """Of plain data, in which dataclasses and paths may stand. It is ASCII, so it suits any encoding."""
    import dataclasses
    import json
    import os

    def plain(item: object) -> object:
        if dataclasses.is_dataclass(item):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        raise TypeError(f"{type(item).__name__} has no JSON form")

    return json.dumps(value, default=plain, indent=2, allow_nan=False)
