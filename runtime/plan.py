"""Shares a model among the tiers of memory, before anything is loaded: a GPU's own, the host's, and the disk.

Each tier keeps as much as fits, and what it passes down comes back through its staging slots. A back end gives only
its `Costs`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Literal

from edge_rag.runtime.errors import GpuTooSmall, Unsupported
from edge_rag.runtime.graph import Graph, expert_group, layer_group
from edge_rag.runtime.weights.layout import Layout, fixed_groups, group_sizes

DEFAULT_CONTEXT = 4096
COMFORTABLE_CONTEXT = 1024  # a typical prompt and its answer
SHORTEST_CONTEXT = 256
PROMPT_TOKENS = 512  # what a chosen context leaves beside the longest answer, where it can
LARGEST_DIMENSION = 1 << 24  # that the kernels take
BATCH = 256  # tokens: enough that unpacking the weights costs little, and few enough that the buffers do too
GPU_BATCHES = (2048, 1024, 576)  # scoring a chunk of a document takes the last
SLOTS = 2  # one is filled while the other is used
LEAST_EXPERTS = 32  # in a cache of experts
ROUND_EXPERTS = 16  # that go to a GPU together

Place = Literal["memory", "gpu", "disk"]


@dataclass(frozen=True)
class Part:
    label: str
    bytes: int
    place: Place = "memory"


@dataclass(frozen=True)
class Gpu:
    """One that has memory of its own. Sizes are bytes."""

    room: int  # that tensors may take
    context_bytes: int  # that its driver takes there besides
    library_bytes: int  # that its libraries take on the host
    host_scratch_bytes: Callable[[int, int], int]  # as `Costs.scratch_bytes`


@dataclass(frozen=True)
class Costs:
    """What a back end takes, in bytes."""

    layout: Layout
    head_bytes: int | None  # of a compressed head, which stands for the checkpoint's own
    kv_bytes: Callable[[int], int]  # for a context
    scratch_bytes: Callable[[int, int], int]  # for a context, and the most tokens in a pass
    gpu: Gpu | None = None
    most_bytes: int | None = None  # of the host's memory, that a GPU which shares it may use


@dataclass(frozen=True)
class Tier:
    """The weights that stay in one kind of memory, and its slots for those of the tiers below."""

    layers: tuple[int, ...] = ()  # without their experts
    layer_bytes: int = 0
    experts: tuple[int, ...] = ()  # the layers whose experts all do
    expert_bytes: int = 0  # of those, or of a cache of the popular ones
    slots: int = 0  # for layers; with a GPU, there are as many again for rounds of experts
    slot_bytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return self.layer_bytes + self.expert_bytes

    def parts(self, place: Place) -> list[Part]:
        return [
            Part(f"Pinned layers, {len(self.layers)}", self.layer_bytes, place),
            Part(f"Staging slots, {self.slots}", self.slot_bytes, place),
            Part("Experts", self.expert_bytes, place),
        ]


@dataclass(frozen=True)
class Plan:
    """The KV cache, the scratch and the head are in the top tier."""

    context: int
    batch: int  # the most tokens in a pass
    kv_bytes: int
    scratch_bytes: int
    head_bytes: int
    memory: Tier
    disk: Tier = Tier()
    gpu: Tier | None = None
    draft_bytes: int = 0
    others: tuple[Part, ...] = ()  # that come with a GPU
    round_experts: int = 1
    loading_bytes: int = 0  # of the host's, through which a GPU's share passes
    spare_kv_bytes: int | None = None  # how far the KV cache may grow on a GPU; on the host, it may have what is spare

    @property
    def resident(self) -> bool:
        """Whether tokens can be run without reading weights from the disk."""
        return not (self.disk.layers or self.disk.expert_bytes)

    @property
    def slots(self) -> list[tuple[int, ...]]:
        """The layers that take turns in each of the host's."""
        return _turns(self.disk.layers, self.memory.slots)

    @property
    def total_bytes(self) -> int:
        """Of the host's memory."""
        return self.bytes_in("memory")

    def bytes_in(self, place: Place) -> int:
        return sum(part.bytes for part in self.parts() if part.place == place)

    def parts(self) -> list[Part]:
        top: Place = "gpu" if self.gpu else "memory"
        return [
            *self.others,
            Part(f"KV cache, {self.context:,} tokens", self.kv_bytes, top),
            Part("Scratch", self.scratch_bytes, top),
            Part("Output head", self.head_bytes, top),
            *(self.gpu.parts("gpu") if self.gpu else ()),
            *self.memory.parts("memory"),
            Part("Loading", max(self.loading_bytes - self.memory.weight_bytes - self.memory.slot_bytes, 0)),
            Part("Draft model", self.draft_bytes),
            Part("Layers, read in each pass", self.disk.layer_bytes, "disk"),
            Part("Experts, read when needed", self.disk.expert_bytes, "disk"),
        ]


def contexts_to_try(limit: int, max_tokens: int) -> list[int]:
    """The longest first."""
    longest = min(max(DEFAULT_CONTEXT, max_tokens + PROMPT_TOKENS), limit)
    shorter = {DEFAULT_CONTEXT >> halvings for halvings in range(5)} | {max_tokens + PROMPT_TOKENS}
    return sorted({longest, *(each for each in shorter if SHORTEST_CONTEXT <= each < longest)}, reverse=True)


class Planner:
    """A `draft` model is resident on the host, with the same context."""

    def __init__(self, graph: Graph, costs: Costs, draft: "Planner | None" = None) -> None:
        self.longest_context = min(graph.max_context, LARGEST_DIMENSION)
        self._moe, self._costs, self._gpu = graph.moe, costs, costs.gpu
        self._scratch_bytes = cache(costs.scratch_bytes)
        self._draft_bytes = cache(lambda context: draft.resident(context).total_bytes if draft else 0)
        sizes = group_sizes(costs.layout)
        self._head = (costs.head_bytes or 0) + sum(
            map(sizes.__getitem__, fixed_groups(graph, costs.head_bytes is None))
        )
        self._layer = [sizes[layer_group(index)] for index in range(len(graph.layers))]
        self._experts = {
            layer: [sizes[expert_group(layer, each)] for each in range(moe.experts)]
            for layer, moe in graph.moe_layers.items()
        }
        self._largest_expert = {layer: max(each) for layer, each in self._experts.items()}
        self._whole = self._tier(range(len(graph.layers)), list(self._experts))

    def resident(self, context: int) -> Plan:
        """With nothing on the disk."""
        return next(self._plans(context))

    def smallest(self, context: int | None = None) -> Plan:
        """The plan that takes the least of the host's memory."""
        context = context or min(SHORTEST_CONTEXT, self.longest_context)
        return min(self._plans(context), key=lambda plan: plan.total_bytes)

    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> Plan | None:
        """The fastest plan that fits `room` bytes of the host's memory. Without a `context`, one is chosen too."""
        if (most := self._costs.most_bytes) is not None and room > most:
            if plan := self.within(most, context, max_tokens):
                return plan
            raise Unsupported(
                f"The model needs more than the {most / 1e9:.1f} GB that the system gives the GPU. "
                "Lower --context, or use --device cpu."
            )
        contexts = [context] if context else contexts_to_try(self.longest_context, max_tokens)
        contexts = [each for each in contexts[:-1] if not self._gpu or self._on_gpu(self._gpu, each)] + contexts[-1:]
        roomy = [each for each in contexts if each >= COMFORTABLE_CONTEXT] or contexts[:1]
        # Once weights overflow the top tier, every byte of cache is one more byte to move for each token.
        most_kv = (self._gpu.room if self._gpu else room) // 8
        modest = [each for each in contexts if each <= roomy[-1] or self._costs.kv_bytes(each) <= most_kv]
        whole = (plan for plan in map(self.resident, roomy) if not (plan.gpu and plan.gpu.slots))
        for plan in chain(whole, *map(self._plans, modest)):
            if (spare := room - plan.total_bytes) >= 0:
                return plan if self._gpu else _caching(plan, spare)
        return None

    def _placed(self, context: int, memory: Tier, disk: Tier, slots: int, above: Plan | None = None) -> Plan:
        """A plan with these layers and experts in the host's tiers. `above` has a GPU's share."""
        if above:
            slot_bytes = self._slot_bytes(disk, slots, above.round_experts)
            return replace(
                above, memory=replace(memory, slots=slots * bool(slot_bytes), slot_bytes=slot_bytes), disk=disk
            )
        turns = _turns(disk.layers, slots)
        slot_bytes = sum(max(self._layer[index] for index in each) for each in turns)
        # Every pass reads the streamed layers again, and each expert serves only a small share of its tokens.
        batch = context if turns or self._moe else min(BATCH, context)
        plan = self._plan(context, batch, replace(memory, slots=len(turns), slot_bytes=slot_bytes))
        return _caching(replace(plan, disk=disk), LEAST_EXPERTS * max(self._largest_expert.values(), default=0))

    def _plans(self, context: int) -> Iterator[Plan]:
        """With ever less in the host's memory."""
        above = None
        if self._gpu and not (above := self._on_gpu(self._gpu, context)):
            least = min(plan.bytes_in("gpu") for plan in self._gpu_plans(self._gpu, context))
            raise GpuTooSmall(context, least, max(self._gpu.room + self._gpu.context_bytes, 0))
        weights = above.memory if above else self._whole
        yield self._placed(context, weights, Tier(), 0, above)
        for slots in SLOTS, 1:
            for memory, disk in self._spills(weights, slots, cached_experts=not above):
                yield self._placed(context, memory, disk, slots, above)

    def _on_gpu(self, gpu: Gpu, context: int) -> Plan | None:
        for plan in self._gpu_plans(gpu, context):
            if (spare := gpu.room + gpu.context_bytes - plan.bytes_in("gpu")) >= 0:
                return replace(plan, spare_kv_bytes=spare * len(self._layer) // (len(self._layer) + 1))
        return None

    def _gpu_plans(self, gpu: Gpu, context: int) -> Iterator[Plan]:
        """With ever less on the GPU, and all the rest in the host's memory."""

        def plan(batch: int, kept: Tier, rest: Tier, slots: int) -> Plan:
            most = min(ROUND_EXPERTS, self._moe.experts) if self._moe else 1
            round_experts = most if slots == SLOTS else 1
            staged = [self._layer[at] for at in kept.layers] + [most * self._largest_expert[at] for at in kept.experts]
            return replace(
                self._plan(context, batch, rest),
                gpu=replace(kept, slots=slots, slot_bytes=self._slot_bytes(rest, slots, round_experts)),
                others=(
                    Part("CUDA's context", gpu.context_bytes, "gpu"),
                    Part("torch, Triton and CUDA", gpu.library_bytes),
                    Part("Scratch", gpu.host_scratch_bytes(context, batch)),
                ),
                round_experts=round_experts,
                loading_bytes=max([self._head, *staged]),
            )

        batches = [min(batch, max(context, GPU_BATCHES[-1])) for batch in GPU_BATCHES]
        yield from (plan(batch, self._whole, Tier(), 0) for batch in batches)
        # A longer pass moves the overflow less often, but its scratch makes more of it.
        affordable = (each for each in batches if self._scratch_bytes(context, each) <= gpu.room // 10)
        for slots, batch in (SLOTS, next(affordable, batches[-1])), (1, batches[-1]):
            yield from (plan(batch, kept, rest, slots) for kept, rest in self._spills(self._whole, slots))

    def _spills(self, weights: Tier, slots: int, cached_experts: bool = False) -> Iterator[tuple[Tier, Tier]]:
        """Ever less of `weights`, and the rest. A layer serves every token and an expert only some.

        So experts go first: a layer's at a time or, if a cache will keep the popular ones, all at once.
        """
        layers, experts = len(weights.layers), len(weights.experts)
        counts = [(0, count) for count in range(1, experts + 1) if count == experts or not cached_experts]
        counts += [(count, experts) for count in range(slots + 1, layers + 1)]  # fewer would save nothing
        for layer_count, expert_count in counts:
            kept_layers, other_layers = _spread(weights.layers, layer_count)
            kept_experts, other_experts = _spread(weights.experts, expert_count)
            yield self._tier(kept_layers, kept_experts), self._tier(other_layers, other_experts)

    def _plan(self, context: int, batch: int, memory: Tier) -> Plan:
        kv, scratch = self._costs.kv_bytes(context), self._scratch_bytes(context, batch)
        return Plan(context, batch, kv, scratch, self._head, memory, draft_bytes=self._draft_bytes(context))

    def _tier(self, layers: Sequence[int], experts: Sequence[int]) -> Tier:
        layer_bytes, expert_bytes = sum(self._layer[at] for at in layers), sum(sum(self._experts[at]) for at in experts)
        return Tier(tuple(layers), layer_bytes, tuple(experts), expert_bytes)

    def _slot_bytes(self, below: Tier, slots: int, round_experts: int) -> int:
        """Of slots that feed a GPU, which are all alike."""
        layer = max((self._layer[at] for at in below.layers), default=0)
        return slots * (layer + round_experts * max((self._largest_expert[at] for at in below.experts), default=0))


def _caching(plan: Plan, size: int) -> Plan:
    """With up to so many more bytes of the disk's experts in the host's cache."""
    size = min(size, plan.disk.expert_bytes)
    memory = replace(plan.memory, expert_bytes=plan.memory.expert_bytes + size)
    return replace(plan, memory=memory, disk=replace(plan.disk, expert_bytes=plan.disk.expert_bytes - size))


def _spread(layers: Sequence[int], count: int) -> tuple[list[int], list[int]]:
    """All but `count`, and those. They are spread evenly, so that the others are run while they are on their way."""
    chosen = [layers[(2 * turn + 1) * len(layers) // (2 * count)] for turn in range(count)]
    return sorted(set(layers).difference(chosen)), chosen


def _turns(layers: tuple[int, ...], slots: int) -> list[tuple[int, ...]]:
    return [layers[slot::slots] for slot in range(min(slots, len(layers)))]
