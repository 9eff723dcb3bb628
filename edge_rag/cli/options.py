"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]
LibraryFile = Annotated[
    Path | None,
    Option("--library", metavar="FILE", help="The library. [default: EDGE_RAG_LIBRARY, or one in your data folder]"),
]
Offline = Annotated[bool, Option("--offline", help="Never download; fail if a model is not on disk.")]
