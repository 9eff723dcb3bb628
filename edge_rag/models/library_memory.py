"""The memory that searching takes, which the language model's plan must leave free.

The default embedder and reranker have a known peak. Any others are loaded before the plan is made, and measured.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from edge_rag.runtime import memory

# SQLite, the default embedder and reranker at work, and the chat's screen; measured on Linux, and rounded up.
USUAL_BYTES = 250_000_000
_LEAST_UNUSUAL_BYTES = 50_000_000  # for its buffers, which loading it does not show

Loaded = TypeVar("Loaded")


class OpenLibrary(Protocol):
    def load_unusual_models(self) -> None: ...


open_libraries: WeakSet[OpenLibrary] = WeakSet()
_unusual: WeakKeyDictionary[object, int] = WeakKeyDictionary()


def measured(load: Callable[[], Loaded]) -> Loaded:
    """A model that counts against the budget for as long as it lives."""
    before = memory.resident_bytes()
    model = load()
    memory.release_freed()
    _unusual[model] = max(memory.resident_bytes() - before, 0) + _LEAST_UNUSUAL_BYTES
    return model


def needed() -> int:
    for library in list(open_libraries):
        library.load_unusual_models()
    return USUAL_BYTES + sum(_unusual.values())
