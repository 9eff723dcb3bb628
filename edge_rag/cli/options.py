"""Options that several commands share."""

from pathlib import Path

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")
library_option = click.option(
    "--library",
    "library_file",
    type=Path,
    metavar="FILE",
    help="The library. Default: EDGE_RAG_LIBRARY, or one in your data folder.",
)
offline_option = click.option("--offline", is_flag=True, help="Never download; fail if a model is not on disk.")
