"""Which of the library's documents a command reads."""

import os
from collections.abc import Sequence
from pathlib import Path

import edge_rag
from edge_rag.cli.options import at_home
from edge_rag.errors import InputError


def chosen_sources(library: "edge_rag.Library", docs: Sequence[Path], patterns: Sequence[str]) -> Sequence[str | Path]:
    """What was named to be ingested, as far as it also matches --path."""
    if not docs:
        return patterns
    named = [os.path.abspath(path if path.exists() else at_home(path)) for path in docs]
    if not (files := library.files(named)):
        raise InputError(f"No document could be read from {', '.join(map(str, docs))}. Name others.")
    if patterns and not (named := sorted(set(files).intersection(library.files(patterns)))):
        raise InputError(f"Nothing that is named matches {', '.join(patterns)}. Change or drop --path.")
    return named
