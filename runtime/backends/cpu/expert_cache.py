"""Runs experts on the CPU kernels as they arrive in their slots, and reads the next layer's early."""

from collections.abc import Callable
from functools import partial

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime import architecture
from edge_rag.runtime.backends.cpu.expert_guesses import Guesses
from edge_rag.runtime.backends.cpu.experts import Experts, Rows
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.weights.expert_slots import ExpertSlots, expert_sizes
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.pager import ReadingPager, weight_in


class ExpertCache(Experts):
    def __init__(self, config: ModelConfig, weights: ReadingPager, machine: _engine.Machine, size: int | None) -> None:
        """`size` is in bytes. With none, every expert stays once it has been read."""
        assert config.mixture
        super().__init__(config.mixture, weights, machine)
        self.guesses = Guesses(config, weights, machine, self._route)
        self._extents = weights.source.extents
        sizes = expert_sizes(self._extents)
        self._evicts = size is not None and size < sum(sizes)
        largest = max(sizes)
        count = max(size // largest, 1) if size is not None and self._evicts else len(sizes)
        # Where no slot is ever refilled, what a smaller expert leaves of its slot stays untouched and takes no room.
        memory = allocate(count * largest, large_pages=self._evicts)
        self._slots = ExpertSlots(config, weights.readers, self._extents, memory.reshape(count, largest))
        self.counts = self._slots.counts
        self._views: dict[int, tuple[str, _engine.Expert]] = {}  # by slot, with the group that each was made for

    def add(self, layer: int, states: Rows, inputs: Rows, router_logits: Rows, pause: Callable[[], None]) -> None:
        routes, done = self._route(layer, router_logits), 0
        self.guesses.settle(layer, routes.experts)
        for run in self._slots.visit(layer, routes.experts, routes.counts, routes.tokens, pause):
            self._machine.add_experts(routes, done, tuple(map(self._expert_in, run)), inputs, states)
            done += len(run)
        if self._evicts:
            held, absent = self.guesses.make(layer + 1, states, partial(self._slots.holds, layer + 1))
            if absent:
                self._slots.read_early(layer + 1, held, absent)

    def close(self) -> None:
        """The pager must have stopped the readers."""
        super().close()
        self.guesses.close()
        self._slots.close()
        self._views = {}

    def _expert_in(self, index: int) -> _engine.Expert:
        slot = self._slots[index]
        group = slot.holds
        assert group
        if index not in self._views or self._views[index][0] != group:
            tensors = (self._weights.layout[f"{group}.{name}"] for name in architecture.EXPERT_MATRICES)
            matrices = (weight_in(slot.buffer, self._extents[group], tensor) for tensor in tensors)
            self._views[index] = group, _engine.expert(*matrices)
        return self._views[index][1]
