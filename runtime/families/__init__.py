"""The model families. A module here that has a FAMILY is one: docs/contributing.md shows how to write it."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from edge_rag.runtime.checkpoint.settings import Settings, quoted, unsupported
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.graph import Graph


@cache
def families() -> list[Family]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [module.FAMILY for module in modules if hasattr(module, "FAMILY")]


def family_of(path: Path, kind: str, is_gguf: bool) -> Family:
    """`kind` is GGUF's general.architecture, or config.json's model_type."""
    for family in families():
        if kind in (family.architectures if is_gguf else family.model_types):
            return family
    raise other_architecture(path, kind)


def has_vision(kind: str) -> bool:
    """Whether this model_type is that of a larger model, whose text_config is of a language model that can be run."""
    return any(kind in family.with_vision for family in families())


def other_architecture(path: Path, kind: object) -> ModelFault:
    titles = ", ".join(family.title for family in families())
    return unsupported(path, f"the architecture {quoted(kind)}", f"Choose {titles}, or have llama.cpp run a GGUF file.")


def graph_of(settings: Mapping[str, Any]) -> Graph:
    """Of the model that a config.json with these settings describes."""
    path, kind = Path("config.json"), settings["model_type"]
    family = family_of(path, kind, is_gguf=False)
    tied = settings.get("tie_word_embeddings", False)
    return family.build(Config(kind, False, Settings(path, {**family.model_types[kind], **settings}), {}, tied))
