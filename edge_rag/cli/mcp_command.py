"""`edge-rag mcp`."""

import signal
from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import edge_rag
from edge_rag.cli.model_options import model_options
from edge_rag.cli.options import library_option
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import EdgeRagError
from edge_rag.runtime import Progress


@click.command(short_help="Let an MCP client search and read the library.")
@library_option
@model_options
def mcp(library_file: Path | None, **options: Any) -> None:
    """Let a client of the Model Context Protocol search and read the library, over standard input and output."""
    if not (find_spec("mcp") and find_spec("mcp_types")):
        raise EdgeRagError('This needs the mcp extra. In a clone of edge-rag, run: pip install ".[mcp]"')
    from edge_rag.serving.mcp_tools import Tools, server_of

    for number in signal.SIGINT, signal.SIGTERM:  # unwinding would wait for the SDK's thread that reads the input
        signal.signal(number, signal.SIG_DFL)

    def load_model(progress: Callable[[Progress], None]) -> edge_rag.Model:
        def told(event: Progress) -> None:
            display(event)
            progress(event)

        return edge_rag.Model(**options, progress=told)

    with (
        ProgressDisplay() as display,
        edge_rag.Library(library_file, offline=options["offline"], progress=display) as library,
        closing(Tools(library, load_model)) as tools,
    ):
        server_of(tools).run()
