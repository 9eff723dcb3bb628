"""The CPU back end. Its layers are compiled once, and a token passes through them all in one native call."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import cast

import numpy as np

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.base import Backend, Pass
from edge_rag.runtime.backends.cpu.compiler import Compiler
from edge_rag.runtime.backends.cpu.experts import ExpertCache, Experts, expert_scratch_bytes
from edge_rag.runtime.backends.cpu.kv_cache import CpuKvCache
from edge_rag.runtime.backends.loading import Loading, again_if_damaged
from edge_rag.runtime.graph import Floats, Graph, Host, Layer, Value, layer_group
from edge_rag.runtime.head.arc_head import ArcHead
from edge_rag.runtime.head.dense import HEAD_BATCH, DenseHead, Head
from edge_rag.runtime.machine import NO_CACHE, selected_kernels
from edge_rag.runtime.plan import BATCH
from edge_rag.runtime.tensors import unpacked
from edge_rag.runtime.weights.layout import group_extents
from edge_rag.runtime.weights.pager import Pager, ReadingPager, mapped
from edge_rag.runtime.weights.readers import READERS

Program = list[_engine.Step | Host]  # of one layer


def scratch_bytes(graph: Graph, pass_tokens: int) -> int:
    """An upper bound on the buffers for passes of up to `pass_tokens`."""
    # Beside the values: a product's copy of its input, and what a tap makes of the residual stream.
    row = sum(value.width for value in graph.values) + graph.widest_value + 2 * graph.width
    rotations = 8 * sum(rope.size for rope in graph.ropes)  # they are worked out in float64
    logits = 2 * HEAD_BATCH * graph.vocabulary  # the head's buffer, and the copy that a caller gets
    floats = min(BATCH, pass_tokens) * row + pass_tokens * (graph.width + rotations) + logits
    return 4 * floats + expert_scratch_bytes(graph, pass_tokens)


class CpuBackend(Backend):
    device = "cpu"
    cache: CpuKvCache

    def __init__(self, job: Loading) -> None:
        graph, machine, keep = job.graph, job.machine, job.resources.enter_context
        self.machine, self.kernels = machine, selected_kernels()
        self.cache = keep(closing(CpuKvCache(graph, job.context, job.kv_type, machine)))
        self.weights = weights = keep(closing(again_if_damaged(lambda: _pager(job))))
        super().__init__(graph, *job.tables())
        self.compiler = Compiler(weights, graph.ropes)
        self.experts: Experts | None = None
        if graph.moe and isinstance(weights, ReadingPager):
            self.experts = ExpertCache(graph, weights, machine, job.plan.memory.expert_bytes if job.plan else None)
        elif graph.moe:
            self.experts = Experts(graph, weights, machine)
        self.head: Head | None = ArcHead(job.head.factors, machine, None) if job.head else None
        if not (job.head or job.states_only):
            self.head = DenseHead(weights[graph.head_weight], graph.vocabulary, graph.width, machine)
        self.final = cast(tuple[_engine.Step], tuple(self.compiler.compile(graph.final.ops, "", None)))
        self._programs: list[Program] = []
        self.cache.before_moving = self._programs.clear  # they would keep the cache's old memory
        self.resources = job.resources.pop_all()

    @property
    def streams(self) -> bool:
        return self.weights.streams

    def start(self, layers: Sequence[Layer], states: Floats, position: int) -> AbstractContextManager[Pass]:
        programs = self._programs if layers is self.graph.layers else []
        if not programs:
            programs += [
                self.compiler.compile(layer.ops, f"{layer_group(index)}.", self.cache.layers[index])
                for index, layer in enumerate(layers)
            ]
        return nullcontext(_CpuPass(self, layers, programs, states, position))

    def close(self) -> None:
        super().close()
        if self.experts:
            self.experts.close()


def _pager(job: Loading) -> Pager:
    (layout, packed), depth = job.packed(), len(job.graph.layers)
    if packed and (job.plan is None or job.plan.resident):
        layers = [group for group in group_extents(layout) if group.startswith("blk.")]
        return mapped(layout, depth, packed, layers + job.fixed_groups, READERS)
    return ReadingPager(job.source(layout, packed), depth, job.fixed_groups, job.plan.slots if job.plan else ())


class _CpuPass:
    """A `Pass`. A batch's states are copied into the residual stream's buffer, and back."""

    batch, head_batch = BATCH, HEAD_BATCH

    def __init__(
        self, backend: CpuBackend, layers: Sequence[Layer], programs: list[Program], states: Floats, position: int
    ) -> None:
        self._backend, self._layers, self._programs, self._states = backend, layers, programs, states
        self._buffer, self._lengths = backend.compiler.buffer, backend.cache.lengths(position)
        self._x = self._buffer(Value(0, backend.graph.width))
        first, count = position + backend.cache.shift, len(states)
        self._rotations = [(table, rope.rotations(first, count)) for rope, table in backend.compiler.rotations.items()]
        self._routed: list[Floats] = []  # for all the tokens: the experts' input, and the router's logits

    def runs(self, watched: bool) -> Generator[range, None, None]:
        backend, plain = self._backend, self._layers is self._backend.graph.layers
        if len(self._states) <= BATCH and plain and backend.weights.all_loaded and not (watched or backend.experts):
            yield range(len(self._layers))
            return
        with closing(backend.weights.sweep()) as indices:
            yield from (range(index, index + 1) for index in indices)

    def run(self, layers: range, tokens: range, wanted: int) -> None:
        machine, count, own = self._backend.machine, len(tokens), slice(tokens.start, tokens.stop)
        self._x[:count] = self._states[own]
        for table, rotations in self._rotations:
            table[:count] = rotations[own]
        lengths = (self._lengths[layers.start : layers.stop] + tokens.start).ravel()
        program = [step for index in layers for step in self._programs[index]]
        if len(program) == len(layers):
            machine.run(cast(tuple[_engine.Step], tuple(program)), count, lengths, wanted)
        else:
            site = _CpuSite(self._backend, layers.start, tokens, lengths)
            for step in program:
                if isinstance(step, Host):
                    results = step.function(site, *(self._buffer(value)[:count] for value in step.inputs))
                    for value, rows in zip(step.outputs, results, strict=True):
                        self._buffer(value)[:count] = rows
                else:
                    machine.run((step,), count, lengths, count)
        self._states[own] = self._x[:count]
        if op := self._layers[layers[-1]].experts:
            self._routed = self._routed or [np.empty((len(self._states), v.width), np.float32) for v in op.inputs[1:]]
            for rows, value in zip(self._routed, op.inputs[1:], strict=True):
                rows[own] = self._buffer(value)[:count]

    def add_experts(self, layer: int, first: int, pause: Callable[[], None]) -> None:
        assert self._backend.experts
        states, inputs, logits = (rows[first:] for rows in (self._states, *self._routed))
        self._backend.experts.add(layer, states, inputs, logits, pause)

    def final(self, tokens: range) -> Floats:
        backend, count = self._backend, len(tokens)
        self._x[:count] = self._states[tokens.start : tokens.stop]
        backend.machine.run(backend.final, count, NO_CACHE, count)
        return self._buffer(backend.graph.final.ops[-1].outputs[0])[:count]

    def logits(self, states: Floats, output: Floats) -> None:
        assert self._backend.head
        self._backend.head.logits(states, output)

    def download(self, rows: Floats) -> Floats:
        return rows


@dataclass
class _CpuSite:
    """A `Site`."""

    backend: CpuBackend
    index: int
    tokens: range
    lengths: np.typing.NDArray[np.int32]

    def matrix(self, weight: str, rows: range) -> Floats:
        name, weights = f"{layer_group(self.index)}.{weight}", self.backend.weights
        return unpacked(self.backend.machine, weights[name], rows, weights.layout[name].shape[1])

    def score(self, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats) -> None:
        backend = self.backend
        queries = backend.compiler.buffer(backend.graph.layers[self.index].attention.inputs[0])
        cache = backend.cache.layers[self.index]
        backend.machine.score(cache, self.lengths, queries, weights, sinks, window_back, own_back, scores)
