"""The CUDA back end: a pass launches each layer's kernels in turn, and a short one replays them from graphs."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.metadata import version
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime import architecture
from edge_rag.runtime.backends.base import Attention, Floats, KvBackend
from edge_rag.runtime.backends.cpu.head import HEAD_BATCH
from edge_rag.runtime.backends.cuda.card import Card, Event
from edge_rag.runtime.backends.cuda.experts import CardExperts
from edge_rag.runtime.backends.cuda.head import ArcHead, DenseHead
from edge_rag.runtime.backends.cuda.host_layer import HostLayer
from edge_rag.runtime.backends.cuda.kernels import rowwise
from edge_rag.runtime.backends.cuda.kv_cache import CudaKvCache
from edge_rag.runtime.backends.cuda.layer import CardLayer, Pass
from edge_rag.runtime.backends.cuda.plan import CudaPlan, Tier
from edge_rag.runtime.backends.cuda.scratch import Scratch, lasting
from edge_rag.runtime.backends.cuda.weights import Weights
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.head.factors import Factors
from edge_rag.runtime.weights.layout import group_of, layer_group
from edge_rag.runtime.weights.rows import TensorRows
from edge_rag.runtime.weights.sources import Source

GRAPH_TOKENS = 16  # a token and its longest draft
LAYERS_AHEAD = 2  # that are launched before they run, when a pass may be cancelled
_WARM_TOKENS = (1, 2, 9, 33, 129, 2048)  # between them, they reach every kernel

LayerAt = Callable[[int], CardLayer]


class Embedding(Protocol):
    def read(self, rows: Sequence[int], output: Floats) -> None: ...


class CudaBackend(KvBackend):
    """It closes `card` and `source`, even if it cannot be made. With `factors`, the head is compressed."""

    device = "cuda"
    cache: CudaKvCache

    def __init__(
        self,
        config: ModelConfig,
        plan: CudaPlan,
        card: Card,
        source: Source,
        embedding: Embedding,
        machine: _engine.Machine,
        *,
        kv_type: str = "f16",
        factors: Factors | None = None,
        exact_rows: TensorRows | None = None,
    ) -> None:
        self.config, self.plan, self.card = config, plan, card
        self.kernels = "sm_{}{}".format(*card.capability) if any(card.capability) else "triton-interpreter"
        self.identity = f"triton {version('triton')}"
        # Where the CPU serves short passes from memory, more tokens in one are not free.
        self.streams = not plan.resident or (Tier.RAM in plan.layers and not plan.cpu_layer_tokens)
        self._embedding, self._machine = embedding, machine
        self._graphs: dict[tuple[range, int], list[Callable[[], None]]] = {}  # by layers and tokens
        with ExitStack() as held:
            held.callback(card.close)
            held.callback(source.close)
            with card.active():
                self._load(held, source, kv_type, factors, exact_rows)
                if any(card.capability):
                    self.warm_up()
            self.resources = held.pop_all()

    def forward(self, tokens: Sequence[int], position: int, logits: Floats, watch: Watch | None = None) -> None:
        count = len(tokens)
        self.cache.reserve(position, count)
        with self._pass(position, count, count <= self.plan.cpu_layer_tokens) as layer_at:
            x = self._scratch.upload(self.embed(tokens))
            # A watched pass is a prompt's or a streamed one, where launches are a small share of the time.
            if count <= GRAPH_TOKENS and not watch:
                for run in self._runs():
                    self._replay(run, x, layer_at)
            else:
                self._launch_each(x, layer_at, watch)
            self._read_out(x, logits)

    def layers(self, position: int, count: int) -> Generator[CardLayer, None, None]:
        with self._pass(position, count, on_cpu=False) as layer_at:
            for index in range(self.config.layers):
                yield (layer := layer_at(index))
                layer.settle()

    def rehearse(
        self, tokens: Sequence[int], position: int, see: Callable[[Attention], None], watch: Watch | None = None
    ) -> None:
        with self.card.active():  # for its translation of errors, which those of a generator's caller would miss
            super().rehearse(tokens, position, see, watch)

    def warm_up(self) -> None:
        """Compile the kernels and start cuBLAS now, rather than in mid-answer. The cache must be empty.

        One layer of each kind will do. For one that is not on the card, so will whatever bytes a slot holds.
        """
        config, weights, scratch = self.config, self._weights, self._scratch
        kinds: dict[int, list[str]] = {}
        for name, tensor in weights.layout.items():
            if name.startswith("blk."):
                kinds.setdefault(int(name.split(".")[1]), []).append(tensor.type)
        self.cache.point_at(0)
        for count in sorted({min(each, self.plan.batch, self.plan.context) for each in _WARM_TOKENS}):
            run = Pass(config, scratch, self._rotations[:count], self._experts)
            scratch.start_pass()
            x = scratch.upload(zeros := np.zeros((count, config.width), np.float32))
            for index in {tuple(types): index for index, types in kinds.items()}.values():
                name = layer_group(index)
                group = weights.on_card.get(name) or weights.group(name, weights.layer_feed.slots[0].__getitem__)
                layer = CardLayer(run, index, self.cache.layers[index], group)
                architecture.layer(layer, config, x, config.is_sparse(index))
                layer.settle()
            if count <= GRAPH_TOKENS:
                self.card.upload(x, zeros)
                self._read_out(x, np.empty((count, config.vocabulary), np.float32))

    def embed(self, tokens: Sequence[int]) -> Floats:
        states = np.empty((len(tokens), self.config.width), np.float32)
        self._embedding.read(tokens, states)
        return states

    def close(self) -> None:
        self._graphs.clear()
        self.resources.close()

    def _load(
        self, held: ExitStack, source: Source, kv_type: str, factors: Factors | None, exact_rows: TensorRows | None
    ) -> None:
        config, plan, card = self.config, self.plan, self.card
        self._scratch = Scratch(card, config, plan.batch)
        self._rotations = lasting(card, torch.float32, plan.batch, config.head_size)
        self.cache = CudaKvCache(config, plan.context, kv_type, card)
        self.cache.before_moving = self._graphs.clear
        self.cache.reserve(0, 1)
        arc = factors and ArcHead(card, factors, exact_rows)
        norm, head = group_of(architecture.FINAL_NORM), group_of(architecture.head_weight(config))
        self._weights = weights = Weights(config, card, source, plan, [norm] if arc else [norm, head])
        held.callback(weights.close)
        self._final_norm = weights.on_card[norm].vector("weight")
        self._head = arc or DenseHead(weights.on_card[head].matrix("weight"))
        self._experts = CardExperts(config, plan, weights, self._scratch, self._machine) if config.mixture else None

    @contextmanager
    def _pass(self, position: int, count: int, on_cpu: bool) -> Iterator[LayerAt]:
        """Layers that are not on the card must be asked for once each, in order."""
        config, weights, caches = self.config, self._weights, self.cache.layers
        run = Pass(config, self._scratch, self._rotations[:count], self._experts)
        absent = [layer_group(index) for index, tier in enumerate(self.plan.layers) if tier is not Tier.CARD]
        with self.card.active(), ExitStack() as ending:
            ending.callback(weights.readers.abandon)
            self._scratch.start_pass()
            self.cache.point_at(position)
            self.card.upload(run.rotations, architecture.rotations(config, position + self.cache.shift, count))
            on_host = ending.enter_context(closing(weights.layer_feed.host.each(absent if on_cpu else [])))
            on_card = ending.enter_context(
                closing(weights.layer_feed.each([] if on_cpu else [[name] for name in absent]))
            )

            def layer_at(index: int) -> CardLayer:
                if (name := layer_group(index)) in weights.on_card:
                    return CardLayer(run, index, caches[index], weights.on_card[name])
                if on_cpu:
                    return HostLayer(run, index, caches[index], weights, next(on_host), self._machine)
                return CardLayer(run, index, caches[index], weights.group(name, next(on_card).__getitem__))

            yield layer_at

    def _launch_each(self, x: Tensor, layer_at: LayerAt, watch: Watch | None) -> None:
        launched = deque[Event]()
        for index in range(self.config.layers):
            if watch:
                launched.append(self.card.compute.record_event())
                if len(launched) > LAYERS_AHEAD:
                    launched.popleft().synchronize()
                watch(index / self.config.layers)
            self._launch(range(index, index + 1), x, layer_at).settle()

    def _launch(self, run: range, x: Tensor, layer_at: LayerAt) -> CardLayer:
        """Returns the last layer, which is yet to be settled."""
        for index in run:
            architecture.layer(layer := layer_at(index), self.config, x, self.config.is_sparse(index))
        return layer

    def _runs(self) -> Iterator[range]:
        """The layers that are launched together. A graph has to end wherever the host is needed."""
        first, tiers = 0, self.plan.layers
        for index in range(self.config.layers):
            experts_absent = self.config.is_sparse(index) and index not in self._weights.expert_pools
            if experts_absent or tiers[index : index + 2] != (Tier.CARD, Tier.CARD):
                yield range(first, first := index + 1)

    def _replay(self, run: range, x: Tensor, layer_at: LayerAt) -> None:
        """The first pass of a length runs as it is, in case it has kernels to compile, and is then captured."""
        if not (actions := self._graphs.get((run, len(x)))):
            launch = partial(self._launch, run, x, layer_at)
            actions = list(filter(None, [launch().absent_experts]))
            if self.plan.layers[run.start] is Tier.CARD:
                self._graphs[run, len(x)] = [self.card.capture(launch), *actions]
        for action in actions:
            action()

    def _read_out(self, x: Tensor, logits: Floats) -> None:
        states = x if self.observer else x[len(x) - len(logits) :]
        if not len(states):
            self.card.compute.synchronize()  # so that the pass's time and its errors are its own
            return
        rowwise.norm(states, self._final_norm, states, self.config.norm_epsilon)
        if self.observer:
            self.observer(self._scratch.download(states))
        for start in range(0, len(logits), HEAD_BATCH):
            self._scratch.rewind()
            some = x[len(x) - len(logits) + start :][:HEAD_BATCH]
            self._head.logits(some, logits[start : start + HEAD_BATCH], self._scratch)
