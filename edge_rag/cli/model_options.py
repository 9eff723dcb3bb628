"""The model's flags, for every command that runs one. They are made from the runtime's `Options`.

None has a default of its own: one that is not given takes its setting, or else `Model`'s default.
"""

from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin

import click

from edge_rag.cli.options import unsettled_offline_option
from edge_rag.runtime import Options, parse_size

Command = Callable[..., None]

_FLAGS = {each.name: each for each in fields(Options) if each.metadata}


def flag(name: str) -> Callable[[Command], Command]:
    option, spelt = _FLAGS[name], name.replace("_", "-")
    if option.type is bool:
        return click.option(f"--{spelt}/--no-{spelt}", default=None, help=option.metadata["help"])
    return click.option(
        f"--{spelt}", type=_type(option), metavar=option.metadata["metavar"], help=option.metadata["help"]
    )


def model_options(command: Command) -> Command:
    return _with(sorted(_FLAGS, key=lambda name: (name != "model", not _FLAGS[name].metadata["places"])), command)


def placement_options(command: Command) -> Command:
    """Those that decide where a model's memory goes."""
    return _with([name for name, option in _FLAGS.items() if option.metadata["places"]], command)


def _with(names: list[str], command: Command) -> Command:
    for option in (unsettled_offline_option, *map(flag, reversed(names))):
        command = option(command)
    return command


def _type(option: Field[Any]) -> Any:
    about = option.metadata
    if get_origin(option.type) is Literal:
        return click.Choice(get_args(option.type))
    if about["metavar"] == "N":
        return click.IntRange(about["least"], about.get("most")) if "least" in about else int
    if about["metavar"] == "X":
        return click.FloatRange(about.get("least", about.get("above")), about.get("most"), min_open="above" in about)
    return parse_size if about["metavar"] == "SIZE" else str
