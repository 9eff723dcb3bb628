"""Keys and values on the card.

A layer has one pool of rows, in which its heads lie one after another. The kernels read each head's start and length
from tables on the card, so a graph serves every position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edge_rag.runtime.backends.cuda.card import Card
from edge_rag.runtime.backends.cuda.kernels.cache import LayerCache
from edge_rag.runtime.backends.cuda.scratch import lasting
from edge_rag.runtime.graph import Graph
from edge_rag.runtime.kv.cache import Bytes, Indices, PartedKvCache, mean_rows, span


@dataclass(frozen=True)
class _Pool:
    memory: Tensor
    parts: list[Tensor]  # see `kv_parts`; each is bytes, a row for each of the pool's
    starts: NDArray[np.int64]  # of each head, and then the end


class CudaKvCache(PartedKvCache):
    def __init__(self, graph: Graph, context: int, kv_type: str, card: Card, windowed: bool = False) -> None:
        super().__init__(graph, context, kv_type, windowed)
        self.before_moving: Callable[[], None] = lambda: None  # graphs hold the pools' addresses
        self._card = card
        self._starts = lasting(card, torch.int64, self.depth, self.rows.heads)
        self._lengths = lasting(card, torch.int32, self.depth, self.rows.heads)
        self._pools: dict[int, _Pool] = {}
        self._capacities = np.zeros((self.depth, self.rows.heads), np.int64)
        self.layers: dict[int, LayerCache] = {}
        self.clear()

    @property
    def allocated_bytes(self) -> int:
        return self.head_bytes(int(self._capacities.sum()))

    def point_at(self, position: int) -> None:
        """The kernels that follow append after the first `position` tokens."""
        self._card.upload(self._lengths, self.lengths(position))

    def reserve(self, position: int, count: int) -> None:
        """Once it has to grow, it takes all its budget, so that an answer never stops to move it."""
        lengths = self.lengths(position)
        if (lengths + count > self._capacities).any():
            if not lengths.any():  # what a larger budget took, perhaps in a move that failed, goes first
                self._allocate(lengths)
            rows = [span(0, length) for length in lengths.ravel().tolist()]
            self._move(rows, lengths + max(count, self.budget - mean_rows(lengths)))

    def read(self, head: int, first: int, count: int) -> Bytes:
        stored = np.empty(self.head_bytes(count), np.uint8)
        with self._card.active():
            for held, part in zip(self._held(head, first, count), self.split(stored, count), strict=True):
                self._card.download(held, part)
        return stored

    def write(self, head: int, first: int, stored: Bytes, count: int, rows: range) -> None:
        with self._card.active():
            for held, part in zip(self._held(head, first, len(rows)), self.split(stored, count), strict=True):
                self._card.upload(held, part[rows.start : rows.stop])

    def _allocate(self, rows: Indices) -> None:
        self.before_moving()
        self._capacities.fill(0)
        with self._card.active():
            while self._pools:
                self._card.free(self._pools.popitem()[1].memory)
        if rows.any():
            self._move([span(0, 0)] * self.count, rows)

    def _keep(self, rows: Sequence[Indices]) -> None:
        self._move(rows, np.array(list(map(len, rows)), np.int32))

    def _move(self, rows: Sequence[Indices], capacities: Indices) -> None:
        """Each layer gets a new pool, whose heads begin with these of their old rows, and then gives up its old one."""
        self.before_moving()
        heads = self.rows.heads
        with self._card.active():
            for layer, room in enumerate(capacities.reshape(-1, heads)):
                old, new = self._pools.get(layer), self._new_pool(room)
                if old:
                    try:
                        self._gather(new, old, rows[layer * heads :][:heads])
                    except BaseException:
                        self._card.free(new.memory)
                        raise
                self._card.upload(self._starts[layer], new.starts[:-1])
                self._pools[layer], self._capacities[layer], self.layers[layer] = new, room, self._typed(new, layer)
                if old:
                    self._card.free(old.memory)

    def _new_pool(self, capacities: Indices) -> _Pool:
        starts = np.concatenate([[0], np.cumsum(capacities, dtype=np.int64)])
        rows = int(starts[-1])
        edges = [rows * sum(self.widths[:index]) for index in range(len(self.widths) + 1)]
        memory = self._card.allocate(edges[-1])
        parts = [
            memory[start : start + rows * width].view(rows, width)
            for start, width in zip(edges, self.widths, strict=False)
        ]
        return _Pool(memory, parts, starts)

    def _gather(self, new: _Pool, old: _Pool, rows: Sequence[Indices]) -> None:
        sources = np.concatenate([some + start for some, start in zip(rows, old.starts, strict=False)]).astype(np.int32)
        if not len(sources):
            return
        memory = self._card.allocate(sources.nbytes)
        self._card.upload(indices := memory.view(torch.int32), sources)
        for some, start in zip(rows, new.starts.tolist(), strict=False):
            for target, source in zip(new.parts, old.parts, strict=True):
                self._card.gather(target[start : start + len(some)], source, indices[: len(some)])
            indices = indices[len(some) :]
        self._card.free(memory)

    def _typed(self, pool: _Pool, layer: int) -> LayerCache:
        keys, values = (part.view(torch.int8 if self.kv_type == "q8" else torch.float16) for part in pool.parts[:2])
        scales: Sequence[Tensor | None] = [part.view(torch.float32).view(-1) for part in pool.parts[2:]] or [None, None]
        tables, ring = (self._starts[layer], self._lengths[layer]), self.budget if self.window else 0
        return LayerCache(keys, values, *tables, scales[0], scales[1], self.window, ring)

    def _held(self, head: int, first: int, count: int) -> list[Tensor]:
        layer, index = divmod(head, self.rows.heads)
        start = int(self._pools[layer].starts[index]) + first
        return [part[start : start + count] for part in self._pools[layer].parts]
