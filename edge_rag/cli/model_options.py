"""The model's options, declared once for every command that runs one. Their names are `Model`'s arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from edge_rag.cli.options import Offline
from edge_rag.errors import InputError
from edge_rag.sizes import parse_size

ModelOptions = dict[str, Any]


def _size(text: str | None) -> str | None:
    try:
        return text if text is None else str(parse_size(text))
    except InputError as error:
        raise BadParameter(str(error)) from error


def _number(kind: type, least: int, text: str, most: int | None = None) -> Any:
    return Annotated[kind | None, Option(metavar="N" if kind is int else "X", min=least, max=most, help=text)]


# An option that is not given is not passed on, so the defaults live in `Model` alone.
_OPTIONS: dict[str, Any] = {
    "model": Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="A GGUF file, a Hugging Face folder or repo[:quantization]."),
    ],
    "quantize": Annotated[Literal["q4", "q8", "none"] | None, Option(help="For safetensors weights (default q4).")],
    "kv_type": Annotated[Literal["f16", "q8"] | None, Option(help="The KV cache's precision (default f16).")],
    "memory": Annotated[
        str | None, Option(metavar="SIZE", callback=_size, help="What the model and context must fit in, such as 2GB.")
    ],
    "threads": _number(int, 1, "Default: the cores that this process may use."),
    "context": _number(int, 2, "Tokens of prompt and answer together (default 4096)."),
    "max_tokens": _number(int, 1, "The longest answer (default 512)."),
    "temperature": _number(float, 0, "The default, 0, takes the likeliest token."),
    "top_k": _number(int, 0, "Sample from this many tokens (default 0: all)."),
    "top_p": _number(float, 0, "Sample from this much probability (default 1).", most=1),
    "min_p": _number(float, 0, "Skip tokens below this share of the best's probability (default 0).", most=1),
    "repetition_penalty": _number(float, 0, "Above the default, 1, it discourages repeats."),
    "seed": Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")],
    "offline": Offline,
    "no_speculate": Annotated[bool, Option("--no-speculate", help="Never draft tokens from the prompt.")],
}


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter by all the options, which it then receives as one dictionary."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in _OPTIONS if (value := arguments.pop(name)) is not None}
        given["speculate"] = not given.pop("no_speculate", False)
        command(given, **arguments)

    parameters = list(inspect.signature(command).parameters.values())[1:] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
