"""Keeps the popular experts in memory, and reads the others when a token is routed to them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.native import architecture
from edge_rag.runtime.native.disk import whole_pages
from edge_rag.runtime.native.expert_guesses import Guesses
from edge_rag.runtime.native.experts import Experts, Rows
from edge_rag.runtime.native.layout import is_expert
from edge_rag.runtime.native.memory import allocate
from edge_rag.runtime.native.pager import ReadingPager, weight_in
from edge_rag.runtime.native.readers import Slot

READ_AHEAD = 16  # experts. More would push popular ones out, and keep the disk no busier.
HALF_LIFE = 512  # tokens, after which a use counts half
_SPOKEN_FOR = 1e18  # above any popularity


@dataclass
class ExpertCounts:
    """An expert counts once for each pass that uses it."""

    routed: int = 0
    missed: int = 0  # not in memory, or there only because of a guess
    missed_bytes: int = 0
    guessed: int = 0  # read early
    guessed_wrongly: int = 0


class ExpertCache(Experts):
    """Equal slots, of which the one with the least used expert is refilled.

    Recency would be a poor guide: a token meets the layers in a cycle, and a long prompt meets nearly every expert.
    It works within a sweep of the pager, which abandons its reads too if the sweep fails.
    """

    def __init__(self, config: ModelConfig, weights: ReadingPager, machine: _engine.Machine, size: int | None) -> None:
        """`size` is in bytes. With none, every expert stays once it has been read."""
        assert config.mixture
        super().__init__(config.mixture, weights, machine)
        self.counts = ExpertCounts()
        self.guesses = Guesses(config, weights, machine, self._route)
        self._readers = weights.readers
        self._extents = weights.source.extents
        sizes = [whole_pages(len(extent)) for group, extent in self._extents.items() if is_expert(group)]
        self._evicts = size is not None and size < sum(sizes)
        largest = max(sizes)
        count = max(size // largest, 1) if size is not None and self._evicts else len(sizes)
        # Where no slot is ever refilled, what a smaller expert leaves of its slot stays untouched and takes no room.
        memory = allocate(count * largest, large_pages=self._evicts)
        self._slots = [Slot(part) for part in memory.reshape(count, largest)]

        # An expert's key is its index in all layers together. The key after the last stands for an empty slot.
        empty = config.layers * config.mixture.experts
        self._popularity = np.zeros(empty + 1)
        self._popularity[empty] = -1
        self._keys = np.full(count, empty)  # by slot
        self._views: list[_engine.Expert | None] = [None] * count
        self._slot_of: dict[int, int] = {}
        self._early: set[int] = set()  # the keys that were read on the last guess

    def add(self, layer: int, states: Rows, inputs: Rows, router_logits: Rows, pause: Callable[[], None]) -> None:
        routes, first_key = self._route(layer, router_logits), layer * self._mixture.experts
        keys = [first_key + expert for expert in routes.experts]
        self._popularity[first_key : first_key + self._mixture.experts] *= 0.5 ** (routes.tokens / HALF_LIFE)
        self._popularity[keys] += routes.counts
        self.guesses.settle(layer, routes.experts)
        early, self._early = self._early, set()
        self.counts.routed += len(keys)
        self.counts.guessed_wrongly += len(early.difference(keys))

        self._run(routes, keys, early, inputs, states, pause)
        if self._evicts:
            self._read_early(layer + 1, states)

    def close(self) -> None:
        """The pager must have stopped the readers."""
        super().close()
        self.guesses.close()
        self._slots, self._views = [], []

    def _run(
        self,
        routes: _engine.Routes,
        keys: list[int],
        early: set[int],
        inputs: Rows,
        states: Rows,
        pause: Callable[[], None],
    ) -> None:
        """The experts run in order, as they arrive. Each is read at most once, whatever the number of slots."""
        worth = self._worth(keys)
        queue: deque[int] = deque()  # the slots of keys[done:], as far as they have one
        done = 0
        while done < len(keys):
            reading = sum(not self._slots[slot].ready for slot in queue)
            for key in islice(keys, done + len(queue), None):
                absent = not self._holds(key)
                if absent and queue and (reading >= READ_AHEAD or worth.min() >= _SPOKEN_FOR):
                    break
                if absent or key in early:
                    self.counts.missed += 1
                    self.counts.missed_bytes += len(self._extents[self._group(key)])
                queue.append(self._fetch(key, worth) if absent else self._slot_of[key])
                reading += absent

            pause()
            run = [queue.popleft()]
            while queue and self._slots[queue[0]].ready:
                run.append(queue.popleft())
            self._machine.add_experts(routes, done, tuple(map(self._expert_in, run)), inputs, states)
            worth[run] = self._popularity[self._keys[run]]
            done += len(run)

    def _read_early(self, layer: int, states: Rows) -> None:
        first_key = layer * self._mixture.experts
        held, absent = self.guesses.make(layer, states, lambda expert: self._holds(first_key + expert))
        if absent:
            worth = self._worth([first_key + expert for expert in held])
            for expert in absent[:READ_AHEAD]:
                if worth.min() < _SPOKEN_FOR:
                    self._fetch(first_key + expert, worth)
                    self._early.add(first_key + expert)
                    self.counts.guessed += 1

    def _worth(self, wanted: list[int]) -> NDArray[np.float64]:
        """Of each slot's contents."""
        worth = self._popularity.take(self._keys)
        worth[[self._slot_of[key] for key in wanted if key in self._slot_of]] = _SPOKEN_FOR
        return worth

    def _holds(self, key: int) -> bool:
        """It is in a slot, or on its way there. An abandoned read leaves its slot assigned but empty."""
        return key in self._slot_of and self._slots[self._slot_of[key]].holds is not None

    def _fetch(self, key: int, worth: NDArray[np.float64]) -> int:
        if (slot := self._slot_of.get(key)) is None:
            slot = int(worth.argmin())
            self._slot_of.pop(int(self._keys[slot]), None)
            self._slots[slot].holds, self._views[slot], self._keys[slot] = None, None, key
            self._slot_of[key] = slot
        worth[slot] = _SPOKEN_FOR
        self._readers.fetch(self._slots[slot], self._group(key))
        return slot

    def _expert_in(self, slot: int) -> _engine.Expert:
        self._readers.wait(self._slots[slot])
        if (expert := self._views[slot]) is None:
            group, buffer, layout = self._group(int(self._keys[slot])), self._slots[slot].buffer, self._weights.layout
            tensors = (layout[f"{group}.{name}"] for name in architecture.EXPERT_MATRICES)
            expert = _engine.expert(*(weight_in(buffer, self._extents[group], tensor) for tensor in tensors))
            self._views[slot] = expert
        return expert

    def _group(self, key: int) -> str:
        return architecture.expert_prefix(*divmod(key, self._mixture.experts)).removesuffix(".")
