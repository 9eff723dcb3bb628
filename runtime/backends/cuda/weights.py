"""Carries out a plan: fills the card and the pinned memory, and sets up the ways for what overflows."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from edge_rag.runtime.backends.cuda.card import Card
from edge_rag.runtime.backends.cuda.feeding import Bytes, CardFeed, HostFeed
from edge_rag.runtime.backends.cuda.kernels.formats import Matrix
from edge_rag.runtime.graph import Graph, expert_group, layer_group
from edge_rag.runtime.plan import Plan, Tier
from edge_rag.runtime.weights.layout import Layout, group_sizes
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.readers import Readers, Slot
from edge_rag.runtime.weights.sources import Source


class Group:
    """The tensors of a group that starts at `start` of the packed file. `on_card` gives any of its bytes."""

    def __init__(self, layout: Layout, prefix: str, start: int, on_card: Callable[[slice], Tensor]) -> None:
        def packed(weight: str) -> Tensor:
            tensor = layout[prefix + weight]
            return on_card(slice(tensor.offset - start, tensor.offset - start + tensor.size))

        def matrix(weight: str) -> Matrix:
            tensor = layout[prefix + weight]
            return Matrix(tensor.type, tensor.shape[0], tensor.shape[1], packed(weight))

        self.matrix = cache(matrix)
        self.vector = cache(lambda weight: packed(weight).view(torch.float32))


class Weights:
    """`fixed` names the groups besides the layers. The card's allocations are the card's to free."""

    def __init__(self, graph: Graph, card: Card, source: Source, plan: Plan, fixed: Sequence[str]) -> None:
        self.layout, self.extents = source.layout, source.extents
        self.sizes = group_sizes(source.layout)
        self.readers = Readers(source)
        self._card = card
        try:
            self._load(graph, plan, fixed)
        except BaseException:
            self.close()
            raise

    def group(self, name: str, on_card: Callable[[slice], Tensor]) -> Group:
        """A layer's tensors go by their names within it."""
        return Group(self.layout, f"{name}." * name.startswith("blk."), self.extents[name].start, on_card)

    def close(self) -> None:
        self.readers.close()

    def _load(self, graph: Graph, plan: Plan, fixed: Sequence[str]) -> None:
        assert plan.gpu
        gpu, memory, disk = plan.gpu, plan.memory, plan.disk

        def layers(*tiers: Tier) -> list[str]:
            return [layer_group(index) for tier in tiers for index in tier.layers]

        def experts(*tiers: Tier) -> list[str]:
            count = graph.moe.experts if graph.moe else 0
            return [expert_group(index, each) for tier in tiers for index in tier.experts for each in range(count)]

        def slots(size: int) -> list[Tensor]:
            return [self._card.allocate(size) for _ in range(gpu.slots if size else 0)]

        # A card that is too full says so before anything is read.
        layer_slots = slots(self._largest(layers(memory, disk)))
        expert_slots = slots(plan.round_experts * self._largest(experts(memory, disk)))

        places = self._fill_card([*fixed, *layers(gpu), *experts(gpu)], plan.loading_bytes)
        self.on_card = {name: self.group(name, places[name].__getitem__) for name in (*fixed, *layers(gpu))}
        # By layer: memory that starts with all its experts, in order.
        self.expert_pools = {index: places[expert_group(index, 0)] for index in gpu.experts}

        kept = self._fill_host([*layers(memory), *experts(memory)])

        def feed(on_disk: list[str], parcel: int, slots: list[Tensor]) -> CardFeed:
            host = HostFeed(self._card, self.readers, kept, memory.slots * parcel, self._largest(on_disk))
            return CardFeed(self._card, host, self.sizes, slots)

        self.layer_feed = feed(layers(disk), 1, layer_slots)
        self.expert_feed = feed(experts(disk), plan.round_experts, expert_slots)

    def _largest(self, groups: list[str]) -> int:
        return max((self.sizes[group] for group in groups), default=0)

    def _fill_card(self, groups: Sequence[str], staging_bytes: int) -> dict[str, Tensor]:
        """For each group, the card's memory from its start on."""
        starts = list(accumulate((self.sizes[group] for group in groups), initial=0))
        memory, staging = self._card.allocate(starts[-1]), allocate(staging_bytes, large_pages=True)
        first = 0
        while first < len(groups):
            end = int(np.searchsorted(starts, starts[first] + staging_bytes, "right")) - 1
            self._read(groups[first:end], staging)
            self._card.upload(memory[starts[first] : starts[end]], staging[: starts[end] - starts[first]])
            first = end
        return {group: memory[start:] for group, start in zip(groups, starts, strict=False)}

    def _fill_host(self, groups: Sequence[str]) -> dict[str, Bytes]:
        if not groups:
            return {}
        memory = allocate(sum(self.sizes[group] for group in groups), large_pages=True)
        places = self._read(groups, memory)
        self._card.pin(memory)
        return places

    def _read(self, groups: Sequence[str], memory: Bytes) -> dict[str, Bytes]:
        slots = {}
        for group in groups:
            slots[group], memory = Slot(memory[: self.sizes[group]]), memory[self.sizes[group] :]
            self.readers.fetch(slots[group], group)
        for slot in slots.values():
            self.readers.wait(slot)
        return {group: slot.buffer for group, slot in slots.items()}
