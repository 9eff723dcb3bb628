"""`edge-rag models`: the group. Its commands are in files of their own."""

import click

from edge_rag.cli.plan_command import plan
from edge_rag.cli.pull_command import pull


@click.group(commands=[plan, pull])
def models() -> None:
    """Fetch, prepare and delete language models, and see how they would run."""
