"""Dataclasses from the JSON in a cache file. A checksum says that the text is whole, not that it makes sense."""

import dataclasses
import json
import math
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_fields = cache(get_type_hints)


def parse(kind: type[T], text: bytes) -> T | None:
    """None unless the text is an object with the fields of `kind`, each of its type. Integers are counts."""
    try:
        value: T = _checked(kind, json.loads(text))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return value


def _checked(kind: Any, value: Any) -> Any:
    if kind is float:
        sound = (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 1 << 63)
    elif kind is int:
        sound = type(value) is int and 0 <= value < 1 << 64
    elif kind in (str, bool):
        sound = type(value) is kind
    elif get_origin(kind) is list and type(value) is list:
        return [_checked(get_args(kind)[0], item) for item in value]
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        return kind(**{name: _checked(_fields(kind)[name], item) for name, item in value.items()})
    else:
        sound = False
    if not sound:
        raise TypeError(kind)
    return value
