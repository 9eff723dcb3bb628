"""The list of commands."""

import click

import edge_rag
from edge_rag.cli.answer_commands import ask, chat, generate
from edge_rag.cli.completion import complete_paths, completion
from edge_rag.cli.doctor import doctor
from edge_rag.cli.extract_command import extract
from edge_rag.cli.kv_commands import cache, pin
from edge_rag.cli.library_commands import ingest, list_documents, reindex, remove, search, show, status
from edge_rag.cli.mcp_command import mcp
from edge_rag.cli.model_commands import models
from edge_rag.cli.serve_command import serve
from edge_rag.cli.train_command import train_restore


@click.group(
    commands=[
        ask,
        cache,
        chat,
        completion,
        doctor,
        extract,
        generate,
        ingest,
        list_documents,
        mcp,
        models,
        pin,
        reindex,
        remove,
        search,
        serve,
        show,
        status,
        train_restore,
    ],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(edge_rag.__version__, message="%(prog)s %(version)s")
@click.pass_context
def app(invocation: click.Context) -> None:
    """Ask questions of your own documents, offline, and get quick, cited answers.

    With no command, the chat opens.
    """
    if invocation.invoked_subcommand is None:
        invocation.invoke(chat)


complete_paths(app)
