"""Ranks one-bit codes, by a scan or by a walk of their graph. Bad arguments and damaged pages raise `ValueError`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE: int

class Index:
    """Codes and edges in memory. A code's estimate is `lean * its lean + its scale * sum(±weights)`."""

    def __init__(self, words: int, portable: bool = False) -> None:
        """For codes of `words` 64-bit words. `portable` forgoes the instructions that only some CPUs have."""

    def __len__(self) -> int: ...
    def load_codes(self, page: int, stored: bytes, /) -> None: ...
    def load_edges(self, page: int, stored: bytes, /) -> None: ...
    def store_edges(self, page: int, /) -> bytes: ...
    def take_changed_pages(self) -> list[int]:
        """The pages whose edges have changed since the last call."""

    def neighbours(self, id: int, /) -> list[int]: ...
    def unlink(self, gone: bytes, /) -> None:
        """Drop every edge from or to the ids whose byte is not zero."""

    def link(self, first: int, limit: int, /) -> int:
        """Find neighbours for up to `limit` nodes that lack them, from the id `first` on. Returns where to go on."""

    def estimates(self, weights: NDArray[np.float32], lean: float, ids: Sequence[int], /) -> list[float]: ...
    def scan(self, weights: NDArray[np.float32], lean: float, count: int, allowed: bytes, /) -> list[tuple[int, float]]:
        """The best ids and their estimates. Unless `allowed` is empty, only ids whose byte in it is not zero."""

    def walk(self, weights: NDArray[np.float32], lean: float, count: int, width: int, /) -> list[tuple[int, float]]:
        """The best ids and their estimates, from a walk that keeps `width` nodes in view."""
