"""Options that several commands share."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TypeVar

import click

INPUT_IS_READ = "edge_rag.input_is_read"  # a key of the invocation's `meta`
_MOST_INPUT_BYTES = 64_000_000

Typed = TypeVar("Typed", str, Path)


def at_home(path: Path) -> Path:
    """With a leading `~` expanded. `Path.expanduser` would raise for a name such as "~draft.txt"."""
    return Path(os.path.expanduser(path))


def expanded(invocation: click.Context, _argument: click.Parameter, paths: tuple[Typed, ...]) -> tuple[Typed, ...]:
    """With `*` and `?` expanded as a POSIX shell would have. Those of Windows leave that to the program."""

    def matches(path: Typed) -> list[Typed]:
        pattern = os.path.expanduser(path)
        if invocation.resilient_parsing or not {"*", "?"} & set(pattern) or os.path.lexists(path):
            return [path]
        from glob import glob

        return [type(path)(match) for match in sorted(glob(pattern.replace("[", "[[]")))] or [path]

    return tuple(match for path in paths for match in matches(path))


def or_standard_input(invocation: click.Context, _argument: click.Parameter, text: str) -> str:
    """A lone hyphen stands for standard input."""
    if text != "-" or invocation.resilient_parsing:
        return text
    invocation.meta[INPUT_IS_READ] = True
    return standard_input().decode("utf-8-sig", "replace")


def standard_input() -> bytes:
    if len(data := sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)) > _MOST_INPUT_BYTES:
        raise click.UsageError("Standard input is over the limit of 64 MB. Ingest the text, and ask about it.")
    return data


def _offline(invocation: click.Context, _option: click.Parameter, given: bool | None) -> bool:
    from edge_rag import settings

    return bool(settings.get("offline")) if given is None and not invocation.resilient_parsing else bool(given)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")
library_option = click.option(
    "--library",
    "library_file",
    type=Path,
    metavar="FILE",
    help="The library. Default: EDGE_RAG_LIBRARY, or one in your data folder.",
)
_offline_flag = partial(
    click.option, "--offline/--online", default=None, help="Never download; fail if a model is not on disk."
)
offline_option = _offline_flag(callback=_offline)
unsettled_offline_option = _offline_flag()  # None unless given, for `Model` and `Library` to read the setting
