"""The CPU back end's keys and values.

Every head has its own memory and capacity, because eviction leaves them very uneven. The cache may open with a base:
tokens of which each head holds only some rows. Every later token has a row in every head.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.native.memory import allocate

Indices = NDArray[np.int32]
GROWTH = 256  # rows; a head that has to move takes this many more than it needs


def kv_bytes(config: ModelConfig, context: int, kv_type: str) -> int:
    return config.layers * config.kv_heads * _engine.kv_bytes(kv_type, 1, config.head_size, context, config.value_size)


def span(first: int, end: int) -> Indices:
    return np.arange(first, end, dtype=np.int32)


class CpuKvCache:
    """Heads are numbered through all the layers. `budget` bounds the mean of their lengths."""

    def __init__(self, config: ModelConfig, context: int, kv_type: str) -> None:
        self.budget = context
        self.kv_type = kv_type
        self._config = config
        self.count = config.layers * config.kv_heads
        # Steps keep the memory that they were recorded on, so their owner must drop them before it is replaced.
        self.before_moving: Callable[[], None] = lambda: None
        self.clear()

    def clear(self) -> None:
        """Give back all memory, and forget the base."""
        self._release()
        self.heads = [self._new_head(self.budget) for _ in range(self.count)]
        self._capacities = np.full(self.count, self.budget, np.int32)
        self._base_rows = np.zeros(self.count, np.int32)
        self.base = 0  # tokens
        self.shift = 0  # positions that restore tokens take, between the base and what follows

    @cached_property
    def layers(self) -> list[_engine.KvCache]:
        step = self._config.kv_heads
        return [_engine.joined_kv_cache(self.heads[first : first + step]) for first in range(0, self.count, step)]

    @property
    def longest(self) -> int:
        """How many tokens there may be in all, with those of the base."""
        if not self.base:
            return self.budget
        return min(self.base + self.budget - mean_rows(self._base_rows), self._config.max_context - self.shift)

    @property
    def allocated_bytes(self) -> int:
        return sum(self.head_bytes(capacity) for capacity in self._capacities.tolist())

    def lengths(self, position: int) -> Indices:
        """The rows that each layer's heads hold for the first `position` tokens, which include the base."""
        return (self._base_rows + np.int32(position - self.base)).reshape(self._config.layers, -1)

    def reserve(self, position: int, count: int) -> None:
        """Make room for `count` tokens after the first `position`."""
        lengths = self.lengths(position).ravel()
        if (lengths + count <= self._capacities).all():
            return
        self._release()
        spare = count + max(min(GROWTH, self.longest - position - count), 0)
        for index, length in enumerate(lengths.tolist()):
            if length + spare > self._capacities[index]:
                self._replace(index, self.heads[index], span(0, length), spare)

    def rebase(
        self, parts: Iterable[tuple[_engine.KvCache, Indices]], lengths: Sequence[int], tokens: int, shift: int
    ) -> None:
        """Hold nothing but a base for so many tokens: for each head in turn, `lengths` rows of the head given.

        Each old head is freed as its successor is made. After an exception, the cache is empty.
        """
        self._release()
        self._base_rows = np.array(lengths, np.int32)
        # A small base is packed tight, and moves when the first question comes. For a large one that would be felt.
        rows = mean_rows(self._base_rows)
        spare = min(GROWTH, self.budget - rows) if rows >= 8 * GROWTH else 0
        try:
            for index, (source, chosen) in zip(range(self.count), parts, strict=True):
                self._replace(index, source, chosen, spare)
        except BaseException:
            self.clear()
            raise
        self.base, self.shift = tokens, shift

    def head_bytes(self, rows: int) -> int:
        return _engine.kv_bytes(self.kv_type, 1, self._config.head_size, rows, self._config.value_size)

    def head_in(self, memory: NDArray[np.uint8], rows: int) -> _engine.KvCache:
        """`head_bytes(rows)` bytes as a head. A stored entry is a run of these."""
        return _engine.kv_cache(self.kv_type, 1, self._config.head_size, rows, memory, self._config.value_size)

    def floats(self, machine: _engine.Machine, index: int, first: int, count: int) -> NDArray[np.float32]:
        """Some rows of a head: their keys, and then their values."""
        rows = np.empty((2, count, self._config.head_size), np.float32)
        machine.read_kv(self.heads[index], first, rows[0], rows[1])
        return rows

    def close(self) -> None:
        self._release()
        self.heads, self.before_moving = [], lambda: None

    def _new_head(self, rows: int) -> _engine.KvCache:
        return self.head_in(allocate(self.head_bytes(rows)), rows)

    def _replace(self, index: int, source: _engine.KvCache, rows: Indices, spare: int) -> None:
        capacity = max(len(rows) + spare, 1)
        head = self._new_head(capacity)
        _engine.copy_kv(source, rows, head, 0)
        self.heads[index], self._capacities[index] = head, capacity

    def _release(self) -> None:
        self.before_moving()
        self.__dict__.pop("layers", None)


def mean_rows(rows: Indices) -> int:
    """Rounded up."""
    return -(-int(rows.sum(dtype=np.int64)) // rows.size)
