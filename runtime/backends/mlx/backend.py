"""The MLX back end: carrying out a plan, and when each part of MLX's graph is run."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from edge_rag.runtime.backends.base import Backend, Pass
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.backends.loading import Loading, again_if_damaged, check_operations
from edge_rag.runtime.backends.mlx import costs
from edge_rag.runtime.backends.mlx.costs import FEW_TOKENS, Hardware
from edge_rag.runtime.backends.mlx.experts import Experts
from edge_rag.runtime.backends.mlx.head import ArcProduct
from edge_rag.runtime.backends.mlx.kv_cache import Block, MlxKvCache
from edge_rag.runtime.backends.mlx.layer import MlxLayer, MlxRows
from edge_rag.runtime.backends.mlx.layout import Precision, mlx_layout, mlx_path
from edge_rag.runtime.backends.mlx.lease import Lease
from edge_rag.runtime.backends.mlx.matrices import download
from edge_rag.runtime.backends.mlx.weights import MlxWeights
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import Unsupported
from edge_rag.runtime.graph import Floats, Layer, execute, layer_group
from edge_rag.runtime.kv.bounded import Windows, ring_rows
from edge_rag.runtime.plan import BATCH
from edge_rag.runtime.weights.pack_file import open_pack
from edge_rag.runtime.weights.sources import PackSource


def hardware() -> Hardware:
    """MLX's CPU build computes float16 about seven times as slowly as float32."""
    if mx.metal.is_available():
        return Hardware("float16", costs.METAL_BYTES, int(mx.device_info()["max_recommended_working_set_size"]))
    return Hardware("float32", costs.CPU_BUILD_BYTES)


def load_engine(checkpoint: Checkpoint, cache_folder: Path, **options: Any) -> NativeEngine:
    check_operations(checkpoint, "MLX", costs.OPERATIONS)
    with (job := Loading(checkpoint, cache_folder, **options)).resources:
        return NativeEngine(MlxBackend(job))


class MlxBackend(Backend):
    device = "mlx"
    cache: MlxKvCache

    def __init__(self, job: Loading) -> None:
        graph, found, keep = job.graph, hardware(), job.resources.enter_context
        self.kind = getattr(mx, found.precision)
        self.kernels = "metal" if mx.metal.is_available() else "mlx-cpu"
        self.identity = f"{mx.__version__} {self.kind} {mx.device_info().get('architecture')}"
        self._lease = keep(closing(Lease(costs.device_bytes(graph, job.plan, found) if job.plan else None)))
        with self._lease.working(), np.errstate(divide="ignore"):
            arc = ArcProduct(job.head.take(), found.precision, job.machine) if job.head else None
            self.weights, self.experts = again_if_damaged(lambda: _read_weights(job, found.precision))
            self.periods = {rope: mx.array((1 / np.array(rope.frequencies)).astype(np.float32)) for rope in graph.ropes}
        self.head = arc or self.weights.views[graph.head_weight]
        self.cache = keep(closing(MlxKvCache(graph, job.context, job.kv_type, self._lease)))
        self.rings: MlxKvCache | None = None
        if graph.window:
            self.rings = keep(closing(MlxKvCache(graph, ring_rows(graph, BATCH), job.kv_type, self._lease, True)))
            self.bounded = Windows(self.rings, graph.window)
        super().__init__(graph, *job.tables())
        self.resources = job.resources.pop_all()

    @property
    def streams(self) -> bool:
        return self.weights.streams

    @contextmanager
    def start(self, layers: Sequence[Layer], states: Floats, position: int) -> Iterator[Pass]:
        with self._lease.working():
            yield _MlxPass(self, layers, states, position)

    def close(self) -> None:
        del self.head, self.periods
        super().close()


def _read_weights(job: Loading, precision: Precision) -> tuple[MlxWeights, Experts | None]:
    """MLX cannot read a GGUF file as it is, so without `pack` it needs to have been converted already."""
    checkpoint, graph, plan = job.checkpoint, job.graph, job.plan
    layout = mlx_layout(checkpoint, job.quantize, precision)
    path = mlx_path(checkpoint, job.cache_folder, job.quantize, precision)
    if not (packed := open_pack(path, checkpoint, layout)):
        if not job.pack and checkpoint.format == "gguf":
            raise Unsupported(f"MLX needs its own copy of {checkpoint.name}. Leave out --no-pack, or use --device cpu.")
        from edge_rag.runtime.backends.mlx.conversion import convert

        packed = convert(path, checkpoint, layout, job.machine, job.progress)
    with ExitStack() as undo:
        source, slots = undo.enter_context(closing(PackSource(layout, packed))), plan.slots if plan else ()
        weights = undo.enter_context(closing(MlxWeights(source, len(graph.layers), job.fixed_groups, slots)))
        experts = Experts(graph, weights, plan.memory.expert_bytes if plan else None) if graph.moe else None
        if not weights.streams:
            list(weights.sweep())
        if experts:
            job.resources.callback(experts.close)  # after the pager, which stops the readers
        job.resources.enter_context(undo.pop_all())
    return weights, experts


class _MlxPass:
    """A `Pass`.

    A few tokens on weights that stay put are only sent off after each layer, so the GPU works while the next one's
    graph is built. Otherwise each batch is waited for. That bounds the memory in flight, keeps a watcher's figure true,
    and lets the pager reuse the layer's slot.
    """

    batch, head_batch = BATCH, FEW_TOKENS

    def __init__(self, backend: MlxBackend, layers: Sequence[Layer], states: Floats, position: int) -> None:
        self._backend, self._layers = backend, layers
        self._position, width = position, backend.graph.width
        self._lengths = {cache: cache.lengths(position) for cache in (backend.cache, backend.rings) if cache}
        self._evaluate = mx.async_eval if len(states) <= FEW_TOKENS and not backend.streams else mx.eval
        # By their first tokens. Those that the last layer need not finish stay out of MLX's graph.
        self._batches = {at: mx.array(states[at : at + self.batch]) for at in range(0, len(states), self.batch)}
        self._embeddings = self._batches if backend.graph.layer_embedding else {}
        if self._embeddings:
            self._batches = {at: rows[:, :width] for at, rows in self._embeddings.items()}
        self._carried: dict[int, list[mx.array]] = {}  # from a layer's opening to its experts

    def runs(self, watched: bool) -> Generator[range, None, None]:
        """If it is abandoned, no append is left waiting: the cache is read outside MLX too."""
        with closing(self._backend.weights.sweep()) as sweep:
            for index in sweep:
                try:
                    yield range(index, index + 1)
                except BaseException:
                    mx.eval(self._cached(index))
                    raise

    def run(self, layers: range, tokens: range, wanted: int) -> None:
        backend, (index,), first = self._backend, layers, tokens.start
        layer, place, values = self._layers[index], backend.graph.places[index], dict[int, mx.array]()
        shared = backend.weights.views, f"{layer_group(index)}.", backend.kind, layer.summands, backend.periods
        kv = self._blocks(index), (self._lengths[self._cache(index)][place] + first).tolist()
        position = self._position + backend.cache.shift + first
        target = MlxLayer(*shared, index, tokens, position, *kv, self._embeddings.get(first))
        execute(layer.opening, target, self._batches[first], values)
        self._batches[first], self._carried[first] = values[0], [values[each.number] for each in layer.carried]
        self._evaluate(self._cached(index), (values[0], self._carried[first]) if wanted else ())

    def add_experts(self, layer: int, first: int, pause: Callable[[], None]) -> None:
        backend, own, starts, prefix = self._backend, self._layers[layer], self._starts(first), f"{layer_group(layer)}."
        op, numbers = own.experts, (0, *(each.number for each in own.carried))
        assert backend.experts and op
        bias = backend.weights.views[prefix + op.weights[0]].arrays[0] if op.weights else None
        parts = zip(numbers, *((self._batches[at], *self._carried[at]) for at in starts), strict=True)
        values = {number: mx.concatenate(part)[first - starts[0] :] for number, *part in parts}
        total, inputs, logits = (values[each.number] for each in op.inputs)
        values[op.outputs[0].number] = backend.experts.add(layer, total, inputs, logits, bias, pause)
        execute(own.ending, MlxRows(backend.weights.views, prefix, backend.kind, own.summands), values[0], values)
        x = values[0]
        if first > starts[0]:
            x = mx.concatenate([self._batches[starts[0]][: first - starts[0]], x])
        self._batches |= {at: x[at - starts[0] :][: self.batch] for at in starts}
        self._evaluate([self._batches[at] for at in starts])

    def final(self, tokens: range) -> mx.array:
        starts, backend = self._starts(tokens.start)[: 2 + len(tokens) // self.batch], self._backend
        x = mx.concatenate([self._batches[at] for at in starts])[tokens.start - starts[0] :][: len(tokens)]
        return execute(backend.graph.final.ops, MlxRows(backend.weights.views, "", mx.float32, ()), x)

    def logits(self, states: mx.array, output: Floats) -> None:
        output[:] = download(self._backend.head.times(states))

    def download(self, rows: mx.array) -> Floats:
        return download(rows)

    def _starts(self, first: int) -> list[int]:
        return [at for at in self._batches if at + self.batch > first]

    def _cache(self, layer: int) -> MlxKvCache:
        backend = self._backend
        return backend.rings if backend.rings and not backend.graph.layers[layer].keeps_all else backend.cache

    def _blocks(self, layer: int) -> list[Block]:
        return self._cache(layer).layers[self._backend.graph.places[layer]]

    def _cached(self, layer: int) -> list[list[mx.array]]:
        return [block.arrays for block in self._blocks(layer)]
