"""The model's options, declared once for every command that runs one. Their names are `Model`'s arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from edge_rag.cli.options import unsettled_offline_option
from edge_rag.sizes import parse_size

Command = Callable[..., None]


def _count(flag: str, least: int, text: str) -> Callable[[Command], Command]:
    return click.option(flag, type=click.IntRange(least), metavar="N", help=text)


def _number(flag: str, text: str, most: float | None = None, least: float = 0) -> Callable[[Command], Command]:
    return click.option(flag, type=click.FloatRange(least, most), metavar="X", help=text)


pack_option = click.option(
    "--pack/--no-pack", default=None, help="Whether to make a prepared copy of a GGUF (default: yes)."
)
# Those that decide where a model's memory goes.
_PLACEMENT = (
    click.option("--quantize", type=click.Choice(["q4", "q8", "none"]), help="For safetensors weights (default q4)."),
    click.option("--kv-type", type=click.Choice(["f16", "q8"]), help="The KV cache's precision (default f16)."),
    click.option(
        "--head",
        type=click.Choice(["auto", "arc", "arc-pure", "dense"]),
        help="The output head: compressed (arc; arc-pure never reads the disk) or not. Default: arc once it is ready.",
    ),
    click.option(
        "--engine",
        type=click.Choice(["auto", "native", "llama"]),
        help="Default: auto, which takes llama.cpp only for a GGUF that the native engine cannot run.",
    ),
    click.option(
        "--device", type=click.Choice(["auto", "cpu", "cuda", "mlx"]), help="Default: auto, the best that works."
    ),
    click.option("--memory", type=parse_size, metavar="SIZE", help="The most that the process may use, such as 2GB."),
    click.option(
        "--gpu-memory", type=parse_size, metavar="SIZE", help="The most to use of a CUDA card (default: what is free)."
    ),
    _count("--threads", 1, "Default: the cores that this process may use."),
    _count("--context", 2, "Tokens of prompt and answer together (default 4096, or less to suit the memory)."),
    _count("--max-tokens", 1, "The longest answer (default 512)."),
    click.option("--draft", metavar="MODEL", help="A small model with the same vocabulary, to guess tokens ahead."),
    unsettled_offline_option,
)
_OPTIONS = (
    click.option("--model", metavar="MODEL", help="A GGUF file, a Hugging Face folder or repo[:quantization]."),
    *_PLACEMENT,
    _number("--temperature", "The default, 0, takes the likeliest token."),
    _count("--top-k", 0, "Sample from this many tokens (default 0: all)."),
    click.option(
        "--top-p",
        type=click.FloatRange(0, 1, min_open=True),
        metavar="X",
        help="Sample from this much probability (default 1).",
    ),
    _number("--min-p", "Skip tokens below this share of the best's probability (default 0).", most=1),
    _number("--repetition-penalty", "Above the default, 1, it discourages repeats.", least=0.01, most=100),
    click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable."),
    click.option("--speculate/--no-speculate", default=None, help="Whether to draft tokens ahead (default: yes)."),
    pack_option,
    click.option("--kv-store/--no-kv-store", default=None, help="Whether to keep read prompts on disk (default: yes)."),
    click.option("--kv-limit", type=parse_size, metavar="SIZE", help="The most that they may take (default 4GB)."),
    click.option("--think/--no-think", default=None, help="Whether a thinking model reasons first (default: no)."),
)


def model_options(command: Command) -> Command:
    return _with(_OPTIONS, command)


def placement_options(command: Command) -> Command:
    return _with(_PLACEMENT, command)


def model_arguments(**options: Any) -> dict[str, Any]:
    """An option that is neither given nor set is not passed on, so the defaults live in `Model` alone."""
    from edge_rag import settings

    return {name: value for name, value in settings.completed(options, options).items() if value is not None}


def _with(options: Sequence[Callable[[Command], Command]], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command
