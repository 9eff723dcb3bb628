"""Checked access to the settings in a model's files, none of which can be trusted to be there or to make sense."""

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from edge_rag.runtime.errors import ModelFault, UnsupportedModel

T = TypeVar("T")

# Real headers and JSON files reach 20 MB.
LARGEST_HEADER = 128 << 20

_short = reprlib.Repr()
_short.maxstring = 100


def quoted(value: object) -> str:
    """A value from a file as a message may show it: short, and with control characters escaped."""
    return _short.repr(value)


def damaged(path: Path, reason: str) -> ModelFault:
    return ModelFault(f"{path} is damaged: {reason}. Download or copy it again.")


def truncated(path: Path) -> ModelFault:
    return ModelFault(f"{path} is truncated. Download or copy it again.")


def unsupported(path: Path, feature: str, remedy: str = "Choose another model.") -> ModelFault:
    return UnsupportedModel(f"{path} uses {feature}, which edge-rag does not support. {remedy}", feature)


def require_file(path: Path) -> Path:
    """Refuses pipes and devices too, since reading them may never end."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ModelFault(f"{path} {problem}. Check the path, or download the whole model again.")
    return path


@dataclass(frozen=True)
class Settings:
    """GGUF metadata or a JSON object. A getter without a default requires its key; null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def parse(cls, path: Path, data: bytes) -> "Settings":
        try:
            values = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise damaged(path, "its JSON is not valid") from error
        if not isinstance(values, dict):
            raise damaged(path, "its JSON is not an object")
        return cls(path, values)

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls(path, {})
        return cls.parse(path, read_whole(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def invalid(self, key: str) -> ModelFault:
        return damaged(self.path, f"{quoted(key)} cannot be {quoted(self.values.get(key))}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise damaged(self.path, f"{quoted(key)} is missing")
            return default
        if not isinstance(value, kind):
            raise self.invalid(key)
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if isinstance(value, bool) or not 0 < value < 2**31:
            raise self.invalid(key)
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if type(self.values.get(key)) is int:
            return float(self.count(key))
        value = self.get(key, float, default)
        if not (math.isfinite(value) and 1e-30 < value < 1e30):
            raise self.invalid(key)
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.path, self.get(key, dict, {}))

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse a setting which is present with any other value than those implemented."""
        value = self.values.get(key)
        if value is not None and not (isinstance(value, str | int | float) and value in allowed):
            raise unsupported(self.path, f"the setting {quoted(key)} = {quoted(value)}")


def read_whole(path: Path) -> bytes:
    try:
        if require_file(path).stat().st_size > LARGEST_HEADER:
            raise damaged(path, f"it is larger than {LARGEST_HEADER >> 20} MB")
        return path.read_bytes()
    except OSError as error:
        raise ModelFault(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
