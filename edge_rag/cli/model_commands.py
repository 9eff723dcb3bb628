"""`edge-rag models`: the group. Its commands are in files of their own."""

import click

from edge_rag.cli.choose_command import choose
from edge_rag.cli.plan_command import plan
from edge_rag.cli.prepare_command import prepare
from edge_rag.cli.pull_command import pull
from edge_rag.cli.stored_model_commands import delete, list_models


@click.group(commands=[choose, delete, list_models, plan, prepare, pull])
def models() -> None:
    """Choose, fetch, prepare and delete language models, and see how they would run."""
