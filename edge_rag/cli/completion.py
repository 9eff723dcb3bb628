"""Completion of commands, options and paths in the shell."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem, get_completion_class

from edge_rag.cli.output import say

_PATH_NAMES = ("PATH", "FILE", "FOLDER", "MODEL")


@click.command(short_help="Print the script that completes commands in your shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(invocation: click.Context, shell: str) -> None:
    """Print the script that completes commands in your shell.

    \b
    bash, in ~/.bashrc:                   eval "$(edge-rag completion bash)"
    zsh, in ~/.zshrc after compinit:      eval "$(edge-rag completion zsh)"
    fish, in ~/.config/fish/config.fish:  edge-rag completion fish | source
    """
    script = get_completion_class(shell)
    assert script is not None
    say(script(invocation.find_root().command, {}, "edge-rag", "_EDGE_RAG_COMPLETE").source())


def complete_paths(command: click.Command) -> None:
    """Leaves every path to the shell. click does so only for its own type of path, which also checks them."""
    for parameter in command.params:
        name = (parameter.metavar or parameter.name or "").upper()
        if getattr(parameter.type, "func", None) is Path or any(word in name for word in _PATH_NAMES):
            parameter.shell_complete = _any_file  # type: ignore[method-assign]
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        complete_paths(subcommand)


def _any_file(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="file")]
