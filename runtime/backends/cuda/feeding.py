"""Brings the weights that overflow the card to whoever multiplies by them, ahead of their turn."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from edge_rag.runtime.backends.cuda.card import Card, Event
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.readers import Readers, Slot

Bytes = NDArray[np.uint8]


class HostFeed:
    """Groups in pinned memory: those that are `kept` there, and the others as the disk fills slots with them."""

    def __init__(self, card: Card, readers: Readers, kept: Mapping[str, Bytes], slots: int, slot_bytes: int) -> None:
        self._readers, self._kept = readers, kept
        self._slots: list[Slot] = []
        if slots and slot_bytes:
            memory = allocate(slots * slot_bytes, large_pages=True)
            card.pin(memory)
            self._slots = [Slot(part) for part in memory.reshape(slots, slot_bytes)]
        self._lent: Slot | None = None
        self._leaving: dict[Slot, Event] = {}  # the last copy from each

    def each(self, groups: Sequence[str]) -> Generator[Bytes, None, None]:
        """Each is in place until the next is asked for. If this is abandoned, the readers must be too."""
        absent = (group for group in groups if group not in self._kept)
        coming = {group: self._fill(slot, group) for slot, group in zip(self._slots, absent, strict=False)}
        for group in groups:
            self._lent = slot = coming.pop(group, None)
            if slot is None:
                yield self._kept[group]
                continue
            self._readers.wait(slot)
            yield slot.buffer
            coming |= {later: self._fill(slot, later) for later in islice(absent, 1)}

    def keep_until(self, copied: Event) -> None:
        """For the group that `each` gave last."""
        if self._lent:
            self._leaving[self._lent] = copied

    def _fill(self, slot: Slot, group: str) -> Slot:
        if copied := self._leaving.pop(slot, None):
            copied.synchronize()
        self._readers.fetch(slot, group)
        return slot


class CardFeed:
    """Parcels of groups in the card's slots. While kernels read one slot, the copy stream fills the next."""

    def __init__(self, card: Card, host: HostFeed, sizes: Mapping[str, int], slots: Sequence[Tensor]) -> None:
        self.host = host
        self._card, self._sizes = card, sizes
        self.slots = slots
        self._read: dict[int, Event] = {}  # by slot: the kernels have finished with it
        self._turn = 0

    def each(self, parcels: Sequence[Sequence[str]]) -> Generator[Tensor, None, None]:
        """A parcel's groups lie one after another, for the kernels that are launched before the next is asked for.

        The first sets out at once.
        """
        waiting, arriving = iter(parcels), self.host.each([group for parcel in parcels for group in parcel])

        def send(count: int) -> list[tuple[int, Event]]:
            return [self._send(parcel, arriving) for parcel in islice(waiting, count)]

        def arrivals(sent: list[tuple[int, Event]]) -> Generator[Tensor, None, None]:
            while sent := sent + send(len(self.slots) - len(sent)):
                slot, copied = sent.pop(0)
                self._card.compute.wait_event(copied)
                try:
                    yield self.slots[slot]
                finally:
                    self._read[slot] = self._card.compute.record_event()

        return arrivals(send(1))

    def _send(self, parcel: Sequence[str], arriving: Iterator[Bytes]) -> tuple[int, Event]:
        card, start = self._card, 0
        self._turn = slot = (self._turn + 1) % len(self.slots)
        if read := self._read.pop(slot, None):
            card.copies.wait_event(read)
        for group in parcel:
            size = self._sizes[group]
            card.send(self.slots[slot][start : start + size], next(arriving)[:size])
            self.host.keep_until(copied := card.copies.record_event())
            start += size
        return slot, copied
