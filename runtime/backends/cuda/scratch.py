"""The card's memory for one pass. Nothing is allocated while a pass runs, so its addresses can go into a graph."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edge_rag.runtime.backends.cuda.card import Card
from edge_rag.runtime.backends.cuda.costs import row_bytes
from edge_rag.runtime.backends.cuda.kernels.launching import carve
from edge_rag.runtime.backends.cuda.kernels.sizes import workspace_bytes
from edge_rag.runtime.graph import Graph


class Scratch:
    """Arrays are handed out one after another. A pass's first holds its states, and outlasts each `rewind`."""

    def __init__(self, card: Card, graph: Graph, batch: int) -> None:
        self.card = card
        self.workspace = card.allocate(workspace_bytes(graph, batch))
        self._whole = self._free = card.allocate(row_bytes(graph, batch))
        self._after_states: Tensor | None = None

    def start_pass(self) -> None:
        self._free, self._after_states = self._whole, None

    def rewind(self) -> None:
        self._free = self._whole if self._after_states is None else self._after_states

    def bookmark(self) -> Callable[[], None]:
        """What has the next array follow those that there are now."""
        free = self._free

        def go_back() -> None:
            self._free = free

        return go_back

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        go_back = self.bookmark()
        yield
        go_back()

    def array(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        array, self._free = carve(self._free, dtype, *shape)
        if self._after_states is None:
            self._after_states = self._free
        return array

    def upload(self, values: NDArray[Any]) -> Tensor:
        array = self.array(*values.shape, dtype=getattr(torch, values.dtype.name))
        self.card.upload(array, values)
        return array

    def download(self, array: Tensor) -> NDArray[Any]:
        values = np.empty(array.shape, str(array.dtype).removeprefix("torch."))
        self.card.download(array, values)
        return values


def lasting(card: Card, dtype: torch.dtype, *shape: int) -> Tensor:
    """An array of its own, until the card is closed."""
    return card.allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
