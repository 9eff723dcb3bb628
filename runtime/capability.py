"""Whether a device could run a model that has not been downloaded."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from edge_rag.runtime.errors import UnsupportedModel
from edge_rag.runtime.families import graph_of


def can_run(settings: Mapping[str, Any], device: str) -> bool:
    """Whether a family builds the graph of a config.json with these settings, and the device has its operations."""
    try:
        graph = graph_of(settings)
    except UnsupportedModel:
        return False
    claims = import_module(f"edge_rag.runtime.backends.{device}{'' if device == 'cpu' else '.costs'}")
    return not graph.lacking(claims.OPERATIONS)
