"""Carries out a plan: fills the card and the pinned memory, and sets up the ways for what overflows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from edge_rag.runtime.backends.cuda.card import Card
from edge_rag.runtime.backends.cuda.feeding import Bytes, CardFeed, HostFeed
from edge_rag.runtime.backends.cuda.kernels.formats import Matrix
from edge_rag.runtime.backends.cuda.plan import CudaPlan, Tier
from edge_rag.runtime.backends.cuda.sizes import expert_groups
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.weights.disk import whole_pages
from edge_rag.runtime.weights.layout import Layout, layer_group
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.readers import Readers, Slot
from edge_rag.runtime.weights.sources import Source


class Group:
    """The tensors of a group that starts at `start` of the packed file. `on_card` gives any of its bytes."""

    def __init__(self, layout: Layout, name: str, start: int, on_card: Callable[[slice], Tensor]) -> None:
        def packed(weight: str) -> Tensor:
            tensor = layout[f"{name}.{weight}"]
            return on_card(slice(tensor.offset - start, tensor.offset - start + tensor.size))

        def matrix(weight: str) -> Matrix:
            tensor = layout[f"{name}.{weight}"]
            return Matrix(tensor.type, tensor.shape[0], tensor.shape[1], packed(weight))

        self.matrix = cache(matrix)
        self.vector = cache(lambda weight: packed(weight).view(torch.float32))


class Weights:
    """`fixed` names the groups besides the layers. The card's allocations are the card's to free."""

    def __init__(self, config: ModelConfig, card: Card, source: Source, plan: CudaPlan, fixed: Sequence[str]) -> None:
        self.layout, self.extents = source.layout, source.extents
        self.sizes = {group: whole_pages(len(extent)) for group, extent in source.extents.items()}
        self.readers = Readers(source)
        self._card = card
        try:
            self._load(config, plan, fixed)
        except BaseException:
            self.close()
            raise

    def group(self, name: str, on_card: Callable[[slice], Tensor]) -> Group:
        return Group(self.layout, name, self.extents[name].start, on_card)

    def close(self) -> None:
        self.readers.close()

    def _load(self, config: ModelConfig, plan: CudaPlan, fixed: Sequence[str]) -> None:
        layers = {tier: [layer_group(at) for at, each in enumerate(plan.layers) if each is tier] for tier in Tier}
        sparse = dict(zip(config.mixture.layers if config.mixture else (), plan.experts, strict=True))
        experts = {tier: {at: expert_groups(config, at) for at in sparse if sparse[at] is tier} for tier in Tier}
        each_expert = {tier: _joined(experts[tier].values()) for tier in Tier}
        # A card that is too full says so before anything is read.
        layer_slots, expert_slots = self._slots(plan, layers, 1), self._slots(plan, each_expert, plan.round_experts)

        whole = [*fixed, *layers[Tier.CARD]]
        places = self._fill_card([*whole, *each_expert[Tier.CARD]], plan.loading_bytes)
        self.on_card = {name: self.group(name, places[name].__getitem__) for name in whole}
        # By layer: memory that starts with all its experts, in order.
        self.expert_pools = {layer: places[groups[0]] for layer, groups in experts[Tier.CARD].items()}

        kept = self._fill_host([*layers[Tier.RAM], *each_expert[Tier.RAM]])

        def feed(on_disk: list[str], parcel: int, slots: list[Tensor]) -> CardFeed:
            host = HostFeed(self._card, self.readers, kept, plan.host_slots * parcel, self._largest(on_disk))
            return CardFeed(self._card, host, self.sizes, slots)

        self.layer_feed = feed(layers[Tier.DISK], 1, layer_slots)
        self.expert_feed = feed(each_expert[Tier.DISK], plan.round_experts, expert_slots)

    def _slots(self, plan: CudaPlan, groups: Mapping[Tier, list[str]], parcel: int) -> list[Tensor]:
        size = parcel * self._largest(groups[Tier.RAM] + groups[Tier.DISK])
        return [self._card.allocate(size) for _ in range(plan.card_slots if size else 0)]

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


def _joined(lists: Iterable[list[str]]) -> list[str]:
    return [group for groups in lists for group in groups]
