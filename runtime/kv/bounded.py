"""State whose size does not grow with the text: the last rows of windowed layers, or a recurrent state.

It forgets, so the sequence can be cut only near its end, or near where a snapshot was taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from edge_rag.runtime.graph import Graph
from edge_rag.runtime.kv.cache import Bytes, KvCache, kv_part_bytes

LEEWAY = 32  # tokens that can be taken back from a snapshot, and from any pass that had so many
RUN = 256  # a snapshot has a window's rows in pieces, which end at multiples of this
LONGEST_SHARED_PASS = 768  # tokens, where later layers read an earlier one's window


@dataclass(frozen=True)
class Snapshot:
    """It holds nothing of any token from `position` on."""

    earliest: int  # the sequence can go on from here, up to `position`
    position: int
    parts: list[Bytes]


class BoundedState(Protocol):
    snapshots: int  # how many the plan allows for

    @property
    def earliest(self) -> int:
        """The least position but 0 from which the sequence can go on."""

    def advance(self, position: int, count: int) -> None:
        """Told before each pass."""

    def snapshot(self, position: int) -> Snapshot: ...

    def part_sizes(self, earliest: int, position: int) -> list[int]:
        """Of such a snapshot, in bytes."""

    def restore(self, snapshot: Snapshot) -> None: ...


def ring_rows(graph: Graph, batch: int) -> int:
    """Of each windowed head, on a back end that runs `batch` tokens through a layer at once."""
    return -(-(graph.window + max(batch, LONGEST_SHARED_PASS * graph.shares_rows)) // RUN) * RUN


def snapshot_rows(graph: Graph) -> int:
    """Of each windowed head, in all its snapshots."""
    return Windows.snapshots * (graph.window + LEEWAY)


def parted_ring_bytes(graph: Graph, rows: int, kv_type: str) -> int:
    """Of so many rows of every windowed head, on a GPU."""
    layers, kv = graph.kv_layers(windowed=True)
    return layers * kv.heads * rows * sum(kv_part_bytes(kv, kv_type))


class Windows:
    """A `BoundedState`. Each of the cache's heads is a ring, where a token's row is its position modulo the budget."""

    snapshots = 2

    def __init__(self, rings: KvCache, window: int) -> None:
        self._rings, self._window = rings, window
        self._oldest = 0  # the first position whose rows are still there

    @property
    def earliest(self) -> int:
        return self._oldest and self._oldest + self._window - 1

    def advance(self, position: int, count: int) -> None:
        self._oldest = max(self._oldest if position else 0, position + count - self._rings.budget)

    def snapshot(self, position: int) -> Snapshot:
        earliest = max(self.earliest, position - LEEWAY) if position > self._window or self._oldest else 0
        return Snapshot(earliest, position, [self._rings.read(*run) for run in self._runs(earliest, position)])

    def part_sizes(self, earliest: int, position: int) -> list[int]:
        return [self._rings.head_bytes(count) for _, _, count in self._runs(earliest, position)]

    def restore(self, snapshot: Snapshot) -> None:
        runs = self._runs(snapshot.earliest, snapshot.position)
        for (head, row, count), part in zip(runs, snapshot.parts, strict=True):
            self._rings.write(head, row, part, count, range(count))
        self._oldest = self._first(snapshot.earliest)

    def _first(self, earliest: int) -> int:
        return max(earliest - self._window + 1, 0)

    def _runs(self, earliest: int, position: int) -> Iterator[tuple[int, int, int]]:
        """A head, its first row and their count. None passes the ring's end, whatever its size."""
        first = self._first(earliest)
        for head in range(self._rings.count):
            for start in range(first - first % RUN, position, RUN):
                if count := min(start + RUN, position) - max(start, first):
                    yield head, max(start, first) % self._rings.budget, count
