"""From a path as the user typed it to the documents that a library holds."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from edge_rag import index
from edge_rag.errors import InputError
from edge_rag.ingest.arguments import PathLike, is_a_place, spellings
from edge_rag.ingest.names import Tree, absolute, folded, key_of

if TYPE_CHECKING:
    from edge_rag.index import LeannIndex, Store


def text_of(opened: Store | LeannIndex, path: PathLike, start: int, end: int | None) -> str:
    """The end of a path will do, if it is one file's."""
    for spelling in spellings(path):
        if (text := opened.text(spelling, start, end)) is not None:
            return text
    stamps, problems = (opened.stamps(), opened.problems()) if isinstance(opened, index.Store) else ({}, {})
    ending = os.sep + key_of(os.path.normpath(path))
    keys = [key for key in spellings(path) if key in problems]
    if not (keys or is_a_place(path)):
        keys = ending_in(ending, stamps.keys() | problems.keys())
    if not keys:
        raise InputError(f"The library holds no file {path}. Add it with `edge-rag ingest`.")
    if len(keys) > 1:
        raise InputError(f"{len(keys)} files are called {path}, such as {keys[0]} and {keys[1]}. Name one.")
    if (text := opened.text(keys[0], start, end)) is None:
        raise InputError(f"The library holds no text for {keys[0]}: {problems[keys[0]].reason}.")
    return text


def ending_in(ending: str, keys: Collection[str]) -> list[str]:
    """If none ends in it as it is spelt, any letter case and either form of an accent will do."""
    exact, ending = [key for key in keys if key.endswith(ending)], folded(ending)
    return sorted(exact or (key for key in keys if folded(key).endswith(ending)))


def held_under(store: Store, paths: Sequence[PathLike], must_hold: bool) -> set[str]:
    """The documents, and the files that were not read or not finished, at or below each path."""
    from edge_rag.ingest.folders import followed

    known, chosen = Tree(store.stamps().keys() | store.problems().keys() | store.unfinished()), set()
    folders = followed(store).keys()
    for path in paths:
        within = [key for root in spellings(path) for key in known.under(root)]
        if must_hold and not within and folders.isdisjoint(spellings(path)):
            raise InputError(f"The library holds nothing at {absolute(path)}. Check the path.")
        chosen.update(within)
    return chosen
