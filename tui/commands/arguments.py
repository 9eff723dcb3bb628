"""Paths in a command: reading them as they are typed or dropped on a terminal, and completing them."""

import os
import shlex
from collections.abc import Collection
from pathlib import PurePath

from edge_rag.tui.text import short_path

_MOST_COMPLETIONS = 50


def paths_in(argument: str, held: Collection[str] = ()) -> list[str]:
    """One path, spaces and all, if there is such a file. Otherwise any number, quoted as for a shell."""
    if os.path.lexists(os.path.expanduser(argument)) or held_under(argument, held):
        return [argument]
    try:
        return [word.strip('"') for word in shlex.split(argument, posix=os.name == "posix")]
    except ValueError:  # an apostrophe that is no quote
        return [argument]


def held_under(path: str, held: Collection[str]) -> set[str]:
    """Those of `held` that are this file or lie in this folder."""
    path = os.path.expanduser(path)
    roots = {os.path.abspath(path), os.path.realpath(path)}
    folders = tuple(os.path.join(root, "") for root in roots)
    return {file for file in held if file in roots or file.startswith(folders)}


def paths_on_disk(typed: str, _held: Collection[str]) -> list[str]:
    folder, start = os.path.split(typed)
    try:
        with os.scandir(os.path.expanduser(folder) or ".") as entries:
            names = [
                entry.name + os.sep * entry.is_dir()
                for entry in entries
                if entry.name.casefold().startswith(start.casefold()) and (start or not entry.name.startswith("."))
            ]
    except (OSError, ValueError):
        return []
    return [os.path.join(folder, name) for name in sorted(names, key=str.casefold)[:_MOST_COMPLETIONS]]


def held_paths(typed: str, held: Collection[str]) -> list[str]:
    """The library's folders and then its files, where any part of the path matches."""
    wanted, found = os.path.expanduser(typed).casefold(), []
    for paths in ({os.path.dirname(file) + os.sep for file in held}, held):
        matches = (path for path in paths if wanted in path.casefold())
        found += sorted(matches, key=lambda path: (wanted not in PurePath(path).name.casefold(), path))
    return [short_path(path) for path in found[:_MOST_COMPLETIONS]]
