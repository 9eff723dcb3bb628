"""Turns a memory budget into a placement, before anything is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.engine import BATCH
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.devices import Part
from edge_rag.runtime.weights.disk import whole_pages
from edge_rag.runtime.weights.layout import Layout, group_extents, group_of, is_expert, layer_group, plan_layout
from edge_rag.runtime.weights.memory import LARGE_PAGE
from edge_rag.runtime.weights.readers import READERS
from edge_rag.runtime.weights.sources import staging_bytes

DEFAULT_CONTEXT = 4096
COMFORTABLE_CONTEXT = 1024  # a typical prompt and its answer
SHORTEST_CONTEXT = 256
PROMPT_TOKENS = 512  # what a chosen context leaves beside the longest answer, where it can
SLOTS = 2  # one is read while the other is used
LEAST_EXPERTS = 32
LARGEST_DIMENSION = 1 << 24  # that the kernels take
THREAD_BYTES = 600_000  # a stack, a scratch and a batch's sums


@dataclass(frozen=True)
class Plan:
    """Sizes are bytes of memory, unless they say otherwise."""

    context: int
    kv_bytes: int
    scratch_bytes: int
    head_bytes: int
    pinned_layers: int
    pinned_bytes: int
    slots: tuple[tuple[int, ...], ...] = ()  # the layers that take turns in each
    slot_bytes: int = 0
    streamed_bytes: int = 0  # read from the disk in each pass, besides experts
    expert_bytes: int = 0
    absent_expert_bytes: int = 0  # on the disk alone
    routed_share: float = 0.0  # of the experts, for one token
    draft_bytes: int = 0
    spare_kv_bytes: int | None = None  # see DevicePlan

    @property
    def all_experts(self) -> bool:
        return not self.absent_expert_bytes

    @property
    def resident(self) -> bool:
        return not self.slots and self.all_experts

    @property
    def total_bytes(self) -> int:
        weights = self.head_bytes + self.pinned_bytes + self.slot_bytes + self.expert_bytes
        return weights + self.kv_bytes + self.scratch_bytes + self.draft_bytes

    def parts(self) -> list[Part]:
        return [
            Part(f"KV cache, {self.context:,} tokens", self.kv_bytes),
            Part("Scratch", self.scratch_bytes),
            Part("Output head", self.head_bytes),
            Part(f"Pinned layers, {self.pinned_layers}", self.pinned_bytes),
            Part(f"Staging slots, {len(self.slots)}", self.slot_bytes),
            Part("Experts", self.expert_bytes),
            Part("Draft model", self.draft_bytes),
            Part("Layers, read in each pass", self.streamed_bytes, "disk"),
            Part("Experts, read when needed", self.absent_expert_bytes, "disk"),
        ]


def contexts_to_try(limit: int, max_tokens: int) -> list[int]:
    """The longest first."""
    longest = min(max(DEFAULT_CONTEXT, max_tokens + PROMPT_TOKENS), limit)
    shorter = {DEFAULT_CONTEXT >> halvings for halvings in range(5)} | {max_tokens + PROMPT_TOKENS}
    return sorted({longest, *(each for each in shorter if SHORTEST_CONTEXT <= each < longest)}, reverse=True)


def evenly(count: int, total: int) -> list[int]:
    """Streamed layers are spread evenly, so that the pinned ones between them are run while they are on their way."""
    return [(2 * turn + 1) * total // (2 * count) for turn in range(count)]


class Planner:
    """`head_bytes` stands for a head other than the checkpoint's own, which then is never loaded.

    A `draft` model is resident, with the same context.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        quantize: str = "q4",
        kv_type: str = "f16",
        threads: int = 1,
        head_bytes: int | None = None,
        draft: "Planner | None" = None,
    ) -> None:
        self.longest_context = min(checkpoint.config.max_context, LARGEST_DIMENSION)
        self._draft = draft
        self._config = config = checkpoint.config
        self._kv_type = kv_type
        extents = group_extents(self._layout(checkpoint, quantize))
        sizes = {name: whole_pages(len(extent)) for name, extent in extents.items()}
        dense_head = sizes[group_of(architecture.head_weight(config))]
        self._head = (dense_head if head_bytes is None else head_bytes) + sizes[group_of(architecture.FINAL_NORM)]
        self._layers = [sizes[layer_group(index)] for index in range(config.layers)]
        self._experts = [size for name, size in sizes.items() if is_expert(name)]
        # A map takes in whole large pages at the edges of what is used.
        self._fixed_scratch = threads * THREAD_BYTES + 4 * LARGE_PAGE
        self._staging = (READERS + 1) * staging_bytes(checkpoint) if checkpoint.format == "gguf" else 0

    def resident(self, context: int) -> Plan:
        return self._plan(context, (), sum(self._experts))

    def smallest(self, context: int | None = None) -> Plan:
        context = context or min(SHORTEST_CONTEXT, self.longest_context)
        streamed = self._plan(context, self._turns(len(self._layers), 1), self._least_experts)
        return min(self.resident(context), streamed, key=lambda plan: plan.total_bytes)

    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> Plan | None:
        """The fastest plan that fits, if any does. Without a `context`, one is chosen too."""
        contexts = [context] if context else contexts_to_try(self.longest_context, max_tokens)
        roomy = [each for each in contexts if each >= COMFORTABLE_CONTEXT] or contexts[:1]
        # Once weights are streamed, every byte of cache is one more byte to read for each token.
        modest = [each for each in contexts if each <= roomy[-1] or self.resident(each).kv_bytes <= room // 8]
        plans = (
            *(self.resident(each) for each in roomy),
            *(self._fullest(room, each, slots) for each in modest for slots in (SLOTS, 1)),
        )
        return next((plan for plan in plans if plan and plan.total_bytes <= room), None)

    def _layout(self, checkpoint: Checkpoint, quantize: str) -> Layout:
        """This and the next two are what differ on another device that shares the host's memory."""
        return plan_layout(checkpoint, quantize)

    def _kv_bytes(self, context: int) -> int:
        from edge_rag.runtime.backends.cpu.kv_cache import kv_bytes

        return kv_bytes(self._config, context, self._kv_type)

    def _scratch_bytes(self, context: int, pass_tokens: int) -> int:
        from edge_rag.runtime.backends.cpu.backend import scratch_bytes

        return scratch_bytes(self._config, pass_tokens) + self._fixed_scratch + self._staging

    def _fullest(self, room: int, context: int, slots: int) -> Plan | None:
        """A layer serves every token and an expert only some, so layers are pinned before more experts are kept."""
        for turns in self._ever_more_streamed(slots):
            spare = room - self._plan(context, turns, self._least_experts).total_bytes
            if spare >= 0:
                return self._plan(context, turns, min(self._least_experts + spare, sum(self._experts)))
        return None

    def _ever_more_streamed(self, slots: int) -> Iterator[tuple[tuple[int, ...], ...]]:
        yield ()
        for count in range(slots + 1, len(self._layers) + 1):
            yield self._turns(count, slots)

    def _turns(self, count: int, slots: int) -> tuple[tuple[int, ...], ...]:
        streamed = evenly(count, len(self._layers))
        return tuple(tuple(streamed[slot::slots]) for slot in range(slots))

    @property
    def _least_experts(self) -> int:
        return min(LEAST_EXPERTS * max(self._experts, default=0), sum(self._experts))

    def _plan(self, context: int, slots: tuple[tuple[int, ...], ...], expert_bytes: int) -> Plan:
        shared = [self._layers[index] for turns in slots for index in turns]
        pass_tokens = context if slots or self._config.mixture else BATCH
        return Plan(
            context=context,
            kv_bytes=self._kv_bytes(context),
            scratch_bytes=self._scratch_bytes(context, min(pass_tokens, context)),
            head_bytes=self._head,
            pinned_layers=len(self._layers) - len(shared),
            pinned_bytes=sum(self._layers) - sum(shared),
            slots=slots,
            slot_bytes=sum(max(self._layers[index] for index in turns) for turns in slots),
            streamed_bytes=sum(self._layers[index] for turns in slots if len(turns) > 1 for index in turns),
            expert_bytes=expert_bytes,
            absent_expert_bytes=sum(self._experts) - expert_bytes,
            routed_share=mixture.used / mixture.experts if (mixture := self._config.mixture) else 0.0,
            draft_bytes=self._draft.resident(context).total_bytes if self._draft else 0,
        )
