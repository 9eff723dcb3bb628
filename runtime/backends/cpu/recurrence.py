"""The states of the layers that follow the delta rule. kernels_cpu/engine/step.h describes their memory."""

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.graph import DeltaState, Graph
from edge_rag.runtime.kv.bounded import Snapshot
from edge_rag.runtime.weights.memory import allocate


def recurrent_bytes(graph: Graph) -> int:
    """With the snapshots."""
    return (1 + RecurrentStates.snapshots) * sum(_bytes(state, _engine.MOST_PENDING) for state in graph.delta_states)


def _bytes(state: DeltaState, pending: int) -> int:
    return _engine.recurrence_bytes(*_shape(state), pending)


def _shape(state: DeltaState) -> tuple[int, int, int, int, int]:
    return state.key_heads, state.value_heads, state.key_size, state.value_size, state.taps


class RecurrentStates:
    """A `BoundedState`."""

    snapshots = 3

    def __init__(self, graph: Graph) -> None:
        self._states = graph.delta_states
        self._memories = [allocate(_bytes(state, _engine.MOST_PENDING), large_pages=True) for state in self._states]
        self.layers = [
            _engine.recurrence(*_shape(state), state.tiled, memory)
            for state, memory in zip(self._states, self._memories, strict=True)
        ]

    @property
    def earliest(self) -> int:
        """After a pass that was abandoned, the layers may have taken in different tokens."""
        return max(self._taken_in())

    def advance(self, position: int, count: int) -> None:
        """The kernels keep count themselves."""

    def snapshot(self, position: int) -> Snapshot:
        sizes = (_bytes(state, position - taken) for state, taken in zip(self._states, self._taken_in(), strict=True))
        parts = [memory[:size].copy() for memory, size in zip(self._memories, sizes, strict=True)]
        return Snapshot(self.earliest, position, parts)

    def part_sizes(self, earliest: int, position: int) -> list[int]:
        return [_bytes(state, position - earliest) for state in self._states]

    def restore(self, snapshot: Snapshot) -> None:
        for memory, part in zip(self._memories, snapshot.parts, strict=True):
            memory[: len(part)] = part

    def _taken_in(self) -> list[int]:
        return [int(memory[:4].view("i4")[0]) for memory in self._memories]
