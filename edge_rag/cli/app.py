"""The list of commands."""

from typing import Annotated

import typer

import edge_rag
from edge_rag.cli.answer_commands import ask, chat, generate, open_chat
from edge_rag.cli.doctor import doctor
from edge_rag.cli.library_commands import ingest, reindex, remove, search, show, status
from edge_rag.cli.output import say

# Without rich, help is plain text and starts at once.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def start(
    invocation: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Ask questions of your own documents, offline, and get quick, cited answers.

    With no command, the chat opens.
    """
    if version:
        say(f"edge-rag {edge_rag.__version__}")
        raise typer.Exit
    if invocation.invoked_subcommand is None:
        open_chat(None, [], {})


for command in (ingest, ask, chat, search, generate, show, status, remove, reindex, doctor):
    app.command()(command)
