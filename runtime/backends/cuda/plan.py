"""Shares a model between the card, pinned memory and the disk, before anything is loaded."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.cuda import sizes
from edge_rag.runtime.backends.cuda.faults import CardTooSmall
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.devices import Part, Unsupported
from edge_rag.runtime.plan import COMFORTABLE_CONTEXT, LARGEST_DIMENSION, SLOTS, contexts_to_try, evenly
from edge_rag.runtime.weights.disk import whole_pages
from edge_rag.runtime.weights.layout import Layout, group_extents, group_of, layer_group

BATCHES = (2048, 1024, 576)  # tokens in a pass. Scoring a chunk of a document takes the last.
ROUND_EXPERTS = 16  # that cross the bus together


class Tier(Enum):
    CARD = "card"
    RAM = "ram"
    DISK = "disk"


@dataclass(frozen=True)
class CudaPlan:
    """Sizes are bytes. What is not on the card is its overflow, and passes through slots on the way there."""

    context: int
    batch: int
    layers: tuple[Tier, ...]  # without their experts
    experts: tuple[Tier, ...]  # for each of `Mixture.layers`
    kv_bytes: int
    scratch_bytes: int
    head_bytes: int
    card_weight_bytes: int
    card_slots: int  # for layers, and as many again for rounds of experts
    card_slot_bytes: int
    round_experts: int
    ram_bytes: int = 0
    disk_bytes: int = 0
    host_slots: int = 0  # for layers from the disk, and as many again for rounds of experts
    host_slot_bytes: int = 0
    loading_bytes: int = 0  # of the host's, until the card has its share
    host_scratch_bytes: int = 0
    draft_bytes: int = 0
    host_room: int = 0  # that it was made for, and that a second plan may use
    spare_kv_bytes: int = 0  # of the card's, which a pinned document may take
    # Passes of up to so many tokens multiply by the overflow on the CPU, and leave the bus alone.
    cpu_layer_tokens: int = 0
    cpu_expert_tokens: int = 0
    cpu_chosen: bool = False  # those two are settled at loading, since timing the bus needs torch

    @property
    def card_bytes(self) -> int:
        return self.kv_bytes + self.scratch_bytes + self.head_bytes + self.card_weight_bytes + self.card_slot_bytes

    @property
    def total_bytes(self) -> int:
        """Of the host's memory."""
        return sum(part.bytes for part in self.parts() if part.place == "memory")

    @property
    def resident(self) -> bool:
        return not self.disk_bytes

    @property
    def overflows(self) -> bool:
        return bool(self.card_slots)

    def parts(self) -> list[Part]:
        def held(tier: Tier) -> str:
            experts = f", and the experts of {self.experts.count(tier)}" if self.experts else ""
            return f"Layers, {self.layers.count(tier)}{experts}"

        return [
            Part("CUDA's context", sizes.CONTEXT_BYTES, "gpu"),
            Part(f"KV cache, {self.context:,} tokens", self.kv_bytes, "gpu"),
            Part(f"Scratch, {self.batch:,} tokens", self.scratch_bytes, "gpu"),
            Part("Output head", self.head_bytes, "gpu"),
            Part(held(Tier.CARD), self.card_weight_bytes, "gpu"),
            Part("Staging slots", self.card_slot_bytes, "gpu"),
            Part("torch, Triton and CUDA", sizes.LIBRARY_BYTES),
            Part("Scratch", self.host_scratch_bytes),
            Part(held(Tier.RAM), self.ram_bytes),
            Part("Staging slots", max(self.host_slot_bytes, self.loading_bytes - self.ram_bytes)),
            Part("Draft model", self.draft_bytes),
            Part(held(Tier.DISK), self.disk_bytes, "disk"),
        ]


class CudaPlanner:
    """See `DevicePlanner`. `card_room` is what tensors may take there.

    `head_bytes` is a compressed head's. `reading_bytes` is what the host's threads hold.
    """

    def __init__(
        self,
        config: ModelConfig,
        layout: Layout,
        card_room: int,
        *,
        kv_type: str = "f16",
        head_bytes: int | None = None,
        reading_bytes: int = 0,
        draft_bytes: Callable[[int], int] = lambda context: 0,
    ) -> None:
        self.longest_context = min(config.max_context, LARGEST_DIMENSION)
        self._config, self._kv_type = config, kv_type
        self._card_room = card_room
        self._host_bytes = reading_bytes + (head_bytes or 0)  # a compressed head is there until all is loaded
        self._draft_bytes = draft_bytes
        size = {group: whole_pages(len(extent)) for group, extent in group_extents(layout).items()}
        head = size[group_of(architecture.head_weight(config))] if head_bytes is None else whole_pages(head_bytes)
        self._head = head + size[group_of(architecture.FINAL_NORM)]
        self._layers = [size[layer_group(index)] for index in range(config.layers)]
        sparse, self._count = (config.mixture.layers, config.mixture.experts) if config.mixture else ((), 0)
        self._expert = [size[sizes.expert_groups(config, index)[0]] for index in sparse]
        if any(tensor.type != layout[re.sub(r"\.exp\.\d+", ".exp.0", name)].type for name, tensor in layout.items()):
            raise Unsupported("This model's experts are stored in different types. Use --quantize q4 or --device cpu.")
        self._experts = [self._count * each for each in self._expert]

    def smallest(self, context: int | None = None) -> CudaPlan:
        context = context or contexts_to_try(self.longest_context, 0)[-1]
        if not (plan := self._on_card(context)):
            raise self._too_small(context)
        return min(self._on_host(plan), key=lambda each: each.total_bytes)

    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> CudaPlan | None:
        contexts = [context] if context else contexts_to_try(self.longest_context, max_tokens)
        plans = [plan for each in contexts if (plan := self._on_card(each))]
        if not plans:
            raise self._too_small(contexts[-1])
        roomy = [plan for plan in plans if plan.context >= COMFORTABLE_CONTEXT] or plans[:1]
        # Once weights overflow, every byte of cache is one more byte to move for each token.
        modest = [plan for plan in plans if plan.context <= roomy[-1].context or plan.kv_bytes <= self._card_room // 8]
        for plan in [plan for plan in roomy if not plan.overflows] + modest:
            if fitting := next((each for each in self._on_host(plan) if each.total_bytes <= room), None):
                return replace(fitting, host_room=room)
        return None

    def _on_card(self, context: int) -> CudaPlan | None:
        for plan in self._ever_less_on_card(context):
            if (spare := self._card_room - plan.card_bytes) >= 0:
                return replace(plan, spare_kv_bytes=spare * len(self._layers) // (len(self._layers) + 1))
        return None

    def _ever_less_on_card(self, context: int) -> Iterator[CudaPlan]:
        """A layer serves every token and an expert only some, so experts leave first."""
        batches = [min(batch, max(context, BATCHES[-1])) for batch in BATCHES]
        for batch in batches:
            yield self._plan(context, batch, 0, 0, 0)
        # A longer pass moves the overflow less often, but its scratch makes more of it.
        affordable = (each for each in batches if sizes.scratch_bytes(self._config, each) <= self._card_room // 10)
        batch, sparse = next(affordable, batches[-1]), len(self._experts)
        for slots, tokens in (SLOTS, batch), (1, batches[-1]):
            for count in range(1, sparse + 1):
                yield self._plan(context, tokens, 0, count, slots)
            for count in range(1, len(self._layers) + 1):
                yield self._plan(context, tokens, count, sparse, slots)

    def _plan(self, context: int, batch: int, absent_layers: int, absent_experts: int, slots: int) -> CudaPlan:
        layers, experts = _spread(absent_layers, len(self._layers)), _spread(absent_experts, len(self._experts))
        round_experts = min(ROUND_EXPERTS, self._count) if slots == SLOTS else 1
        staged = [self._head, *_of(self._layers, layers, Tier.CARD)]
        staged += [min(ROUND_EXPERTS, self._count) * each for each in _of(self._expert, experts, Tier.CARD)]
        return CudaPlan(
            context=context,
            batch=batch,
            layers=layers,
            experts=experts,
            kv_bytes=sizes.kv_bytes(self._config, context, self._kv_type),
            scratch_bytes=sizes.scratch_bytes(self._config, batch),
            head_bytes=self._head,
            card_weight_bytes=self._bytes(layers, experts, Tier.CARD),
            card_slots=slots,
            card_slot_bytes=slots * self._slot_bytes(layers, experts, Tier.RAM, round_experts),
            round_experts=round_experts,
            ram_bytes=self._bytes(layers, experts, Tier.RAM),
            loading_bytes=max(staged),
            host_scratch_bytes=sizes.host_scratch_bytes(self._config, batch, context) + self._host_bytes,
            draft_bytes=self._draft_bytes(context),
        )

    def _on_host(self, plan: CudaPlan) -> Iterator[CudaPlan]:
        """`plan` with all its overflow in memory, and then with ever more of it on the disk."""
        yield plan
        absent = plan.layers.count(Tier.RAM), plan.experts.count(Tier.RAM)
        counts = [(0, count + 1) for count in range(absent[1])] + [(count + 1, absent[1]) for count in range(absent[0])]
        for slots in SLOTS, 1:
            for layer_count, expert_count in counts:
                layers, experts = _to_disk(plan.layers, layer_count), _to_disk(plan.experts, expert_count)
                yield replace(
                    plan,
                    layers=layers,
                    experts=experts,
                    ram_bytes=self._bytes(layers, experts, Tier.RAM),
                    disk_bytes=self._bytes(layers, experts, Tier.DISK),
                    host_slots=slots,
                    host_slot_bytes=slots * self._slot_bytes(layers, experts, Tier.DISK, plan.round_experts),
                )

    def _bytes(self, layers: tuple[Tier, ...], experts: tuple[Tier, ...], tier: Tier) -> int:
        return sum(_of(self._layers, layers, tier)) + sum(_of(self._experts, experts, tier))

    def _slot_bytes(self, layers: tuple[Tier, ...], experts: tuple[Tier, ...], tier: Tier, round_experts: int) -> int:
        largest_expert = max(_of(self._expert, experts, tier), default=0)
        return max(_of(self._layers, layers, tier), default=0) + round_experts * largest_expert

    def _too_small(self, context: int) -> CardTooSmall:
        least = min(plan.card_bytes for plan in self._ever_less_on_card(context))
        needed, given = (max(size + sizes.CONTEXT_BYTES, 0) / 1e6 for size in (least, self._card_room))
        return CardTooSmall(
            f"With a context of {context:,}, the model needs {needed + 0.5:.0f}MB on the GPU even when it is streamed, "
            f"and only {given:.0f}MB may be used. Raise --gpu-memory, close other programs that use the GPU, lower "
            "--context, or use --device cpu."
        )


def _of(values: list[int], tiers: tuple[Tier, ...], tier: Tier) -> list[int]:
    return [value for value, each in zip(values, tiers, strict=True) if each is tier]


def _spread(absent: int, total: int) -> tuple[Tier, ...]:
    chosen = evenly(absent, total)
    return tuple(Tier.RAM if index in chosen else Tier.CARD for index in range(total))


def _to_disk(tiers: tuple[Tier, ...], count: int) -> tuple[Tier, ...]:
    absent = [index for index, tier in enumerate(tiers) if tier is Tier.RAM]
    chosen = {absent[place] for place in evenly(count, len(absent))}
    return tuple(Tier.DISK if index in chosen else tier for index, tier in enumerate(tiers))
