"""Keys and values in MLX's memory.

The fused attention wants heads of one length side by side, and that is how a layer's heads lie until eviction makes
them uneven. Each then gets arrays of its own, so that no head pays for a longer one.

Tokens are appended by MLX, which writes in place only into an array that nothing else refers to. Everything else is
done between passes, through brief NumPy views.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.mlx.lease import Lease
from edge_rag.runtime.backends.mlx.matrices import host_view
from edge_rag.runtime.graph import Graph
from edge_rag.runtime.kv.cache import Bytes, Indices, PartedKvCache

GROWTH = 256  # rows; a block that has to move takes this many more than it needs


class Block:
    """Some neighbouring heads of a layer. `arrays` are `kv_parts`, each as [head][row][element].

    Rows are counted on past the end of a ring.
    """

    def __init__(self, heads: range, rows: int, parts: Sequence[tuple[str, int]]) -> None:
        self.heads = heads
        self.capacity = max(rows, 1)
        self.arrays = [mx.zeros((len(heads), self.capacity, size), getattr(mx, kind)) for kind, size in parts]
        mx.eval(self.arrays)

    def append(self, length: int, keys: mx.array, values: mx.array) -> None:
        parts = [keys, values]
        if len(self.arrays) > 2:
            scales = [mx.abs(part).max(axis=-1, keepdims=True).astype(mx.float32) / 127 for part in parts]
            parts = [mx.round(part / mx.maximum(scale, 1e-30)) for part, scale in zip(parts, scales, strict=True)]
            parts += scales
        for array, part in zip(self.arrays, parts, strict=True):
            for run in self._runs(length, length + part.shape[1]):
                array[:, run], part = (
                    part[:, : run.stop - run.start].astype(array.dtype),
                    part[:, run.stop - run.start :],
                )

    def rows(self, length: int, first: int = 0) -> list[mx.array]:
        """The keys and values up to `length`."""
        pieces = ([array[:, run] for run in self._runs(first, length)] for array in self.arrays)
        keys, values, *scales = (mx.concatenate(each, axis=1) if each[1:] else each[0] for each in pieces)
        return [keys * scales[0], values * scales[1]] if scales else [keys, values]

    def views(self, head: int) -> list[NDArray[np.generic]]:
        return [host_view(array)[head - self.heads.start] for array in self.arrays]

    def _runs(self, first: int, end: int) -> list[slice]:
        start = first % self.capacity
        wrapped = start + end - first - self.capacity
        return [slice(start, self.capacity), slice(0, wrapped)] if wrapped > 0 else [slice(start, start + end - first)]


class MlxKvCache(PartedKvCache):
    def __init__(self, graph: Graph, context: int, kv_type: str, lease: Lease, windowed: bool = False) -> None:
        super().__init__(graph, context, kv_type, windowed)
        self.layers: list[list[Block]] = []
        self._lease = lease
        self._planned_rows = context
        self.clear()

    @property
    def allocated_bytes(self) -> int:
        return sum(array.nbytes for blocks in self.layers for block in blocks for array in block.arrays)

    def reserve(self, position: int, count: int) -> None:
        spare = max(min(GROWTH, self.longest - position - count), 0)
        self._lease.widen(self.count * self.head_bytes(max(self.budget - self._planned_rows, 0)))
        for blocks, lengths in zip(self.layers, self.lengths(position).tolist(), strict=True):
            for index, block in enumerate(blocks):
                if (length := lengths[block.heads.start]) + count > block.capacity:
                    with self._lease.working():
                        blocks[index] = Block(block.heads, length + count + spare, self.parts)
                    for old, new in zip(block.arrays, blocks[index].arrays, strict=True):
                        host_view(new)[:, :length] = host_view(old)[:, :length]

    def read(self, head: int, first: int, count: int) -> Bytes:
        return np.concatenate([view[first : first + count].ravel().view(np.uint8) for view in self._views(head)])

    def write(self, head: int, first: int, stored: Bytes, count: int, rows: range) -> None:
        for view, part in zip(self._views(head), self.split(stored, count), strict=True):
            view[first : first + len(rows)] = part[rows.start : rows.stop].view(view.dtype)

    def close(self) -> None:
        self.layers = []

    def _allocate(self, rows: Indices) -> None:
        self.layers = []
        mx.clear_cache()
        rows = np.full_like(rows, self.budget) if self.window else rows
        self.layers = [self._new_layer(lengths) for lengths in rows.reshape(self.depth, -1).tolist()]

    def _keep(self, rows: Sequence[Indices]) -> None:
        """A layer at a time, and each is freed before the next is made."""
        heads = self.rows.heads
        for layer in range(self.depth):
            kept = rows[layer * heads : (layer + 1) * heads]
            blocks = self._new_layer(list(map(len, kept)))
            for head, some in enumerate(kept):
                _copy(_block_of(self.layers[layer], head), _block_of(blocks, head), head, some)
            self.layers[layer] = blocks
            mx.clear_cache()

    def _new_layer(self, lengths: Sequence[int]) -> list[Block]:
        with self._lease.working():
            if len(set(lengths)) == 1:
                return [Block(range(len(lengths)), lengths[0], self.parts)]
            return [Block(range(head, head + 1), length, self.parts) for head, length in enumerate(lengths)]

    def _views(self, head: int) -> list[NDArray[np.generic]]:
        layer, head = divmod(head, self.rows.heads)
        return _block_of(self.layers[layer], head).views(head)


def _block_of(blocks: Sequence[Block], head: int) -> Block:
    return blocks[head if len(blocks) > 1 else 0]


def _copy(source: Block, target: Block, head: int, rows: Indices) -> None:
    for old, new in zip(source.views(head), target.views(head), strict=True):
        new[: len(rows)] = old[rows]
