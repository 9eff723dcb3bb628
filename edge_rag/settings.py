"""Defaults for the arguments of `Model` and `Library`: the environment first, then a TOML file.

Every field of the runtime's `Options` that has a plain type is a setting, with no word here.
"""

import os
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from edge_rag import paths
from edge_rag.errors import InputError, storage_error, translated
from edge_rag.runtime import Options

_FORMAT_VERSION = 1
_LARGEST_FILE = 1 << 20
_OF_THE_LIBRARY = {"library": Path, "embedder": os.PathLike, "reranker": os.PathLike, "offline": bool}
_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def get(name: str) -> Any:
    """A setting's value, or None if it is not set."""
    return _lookup(name, _OF_THE_LIBRARY.get(name) or _of_the_model()[name], _read_file())


def library_path(given: os.PathLike[str] | str | None = None) -> Path:
    """The library that the caller named, else the one in the settings, else the one in the data folder."""
    if given is not None:
        return Path(os.path.abspath(os.path.expanduser(given)))
    return Path(get("library") or paths.data_folder() / "library.db")


def model_options(**arguments: Any) -> Options:
    """From `Model`'s arguments. One that is absent or None takes its setting, if there is one."""
    given, stored = {name: value for name, value in arguments.items() if value is not None}, _read_file()
    missing = _of_the_model().keys() - given.keys() - ({"draft"} if given.get("speculate") is False else set())
    found = {name: _lookup(name, _of_the_model()[name], stored) for name in sorted(missing)}
    with translated():
        return Options(**given, **{name: value for name, value in found.items() if value is not None})


@cache
def _of_the_model() -> dict[str, Any]:
    return {each.name: each.type for each in fields(Options) if _forms(each.type) and each.name != "with_library"}


def _forms(kind: Any) -> list[Any]:
    """The plain types and the literal values that an annotation allows."""
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        return [form for one in get_args(kind) for form in _forms(one)]
    if origin is Literal:
        return list(get_args(kind))
    return [kind] if kind in _IN_WORDS else [os.PathLike] if origin is os.PathLike else []


def _lookup(name: str, kind: Any, stored: Mapping[str, Any]) -> Any:
    variable, forms = f"EDGE_RAG_{name.upper()}", _forms(kind)
    if text := os.environ.get(variable):
        value, where, folder = _parsed(text, forms), variable, Path()
    elif name in stored:
        value, where, folder = stored[name], f"{name} in {paths.settings_file()}", paths.settings_file().parent
    else:
        return None
    if isinstance(value, str) and value and "\0" not in value and {Path, os.PathLike} & set(forms):
        # A model's name is a path only if something is there.
        path = folder / os.path.expanduser(value)
        return os.path.abspath(path) if Path in forms or os.path.exists(path) else value
    if type(value) in forms or (type(value) is int and float in forms) or (isinstance(value, str) and value in forms):
        return value
    wanted = dict.fromkeys(form if isinstance(form, str) else _IN_WORDS.get(form, "a path") for form in forms)
    raise InputError(f"{where} must be {' or '.join(wanted)}, not {ascii(value)[:80]}. Correct or remove it.")


def _parsed(text: str, forms: list[Any]) -> Any:
    if bool in forms and text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    for number in (int, float):
        try:
            if number in forms:
                return number(text)
        except ValueError:
            pass
    return text


def _read_file() -> dict[str, Any]:
    path = paths.settings_file()
    if not os.path.lexists(path):
        if os.environ.get("EDGE_RAG_SETTINGS"):
            raise InputError(f"EDGE_RAG_SETTINGS names {path}, which does not exist. Correct or unset it.")
        return {}
    import tomllib

    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is not a file of at most 1 MB")
        stored = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise storage_error(error, path) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}). Correct or remove it.") from error
    if stored.pop("version", _FORMAT_VERSION) != _FORMAT_VERSION:
        raise InputError(f"{path} is for a newer edge-rag. Upgrade, or remove its version.")
    stored = {name.replace("-", "_"): value for name, value in stored.items()}
    for name in stored:
        if name not in _OF_THE_LIBRARY and name not in _of_the_model():
            close = get_close_matches(name, [*_OF_THE_LIBRARY, *_of_the_model()], 1)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it."
            raise InputError(f"{path} sets {ascii(name)[:80]}, which is not a setting. {remedy}")
    return stored
