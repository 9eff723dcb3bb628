"""The MLX back end: when each part of the graph is run."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

import mlx.core as mx
import numpy as np

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.base import Floats, KvBackend
from edge_rag.runtime.backends.engine import BATCH
from edge_rag.runtime.backends.mlx.head import ArcProduct
from edge_rag.runtime.backends.mlx.kv_cache import MlxKvCache
from edge_rag.runtime.backends.mlx.layer import MlxLayer, Shared
from edge_rag.runtime.backends.mlx.lease import Lease
from edge_rag.runtime.backends.mlx.matrices import Weight, download
from edge_rag.runtime.backends.mlx.sizes import FEW_TOKENS
from edge_rag.runtime.backends.mlx.weights import MlxWeights
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.head.arc_head import rescore
from edge_rag.runtime.weights.rows import TensorRows


class _Deferring(MlxLayer):
    """Leaves its experts until the layer has seen every batch, so that each is read and run once."""

    routed: tuple[mx.array, ...] = ()

    def add_experts(self, x: mx.array, inputs: mx.array, router_logits: mx.array) -> mx.array:
        self.routed = inputs, router_logits
        return x


class _Eager(MlxLayer):
    """A layer ends with one of these, so its result is computed while its weights are still in place."""

    def add(self, x: mx.array, other: mx.array) -> mx.array:
        mx.eval(x := super().add(x, other))
        return x

    def add_experts(self, x: mx.array, inputs: mx.array, router_logits: mx.array) -> mx.array:
        mx.eval(x := super().add_experts(x, inputs, router_logits))
        return x


class MlxBackend(KvBackend):
    device = "mlx"
    cache: MlxKvCache

    def __init__(
        self,
        lease: Lease,
        shared: Shared,
        weights: MlxWeights,
        cache: MlxKvCache,
        embedding: TensorRows,
        head: Weight | ArcProduct,
        exact_rows: TensorRows | None,
    ) -> None:
        """With `exact_rows`, the head's best logits are computed again from them."""
        self.config = shared.config
        self.weights = weights
        self.cache = cache
        self.experts = shared.experts
        self.streams = weights.streams
        self.kernels = "metal" if mx.metal.is_available() else "mlx-cpu"
        self.identity = f"{mx.__version__} {shared.kind} {mx.device_info().get('architecture')}"
        self._lease, self._shared = lease, shared
        self._embedding, self._head, self._exact_rows = embedding, head, exact_rows

    def forward(self, tokens: Sequence[int], position: int, logits: Floats, watch: Watch | None = None) -> None:
        self.cache.reserve(position, len(tokens))
        wanted = len(tokens) if self.observer else len(logits)
        with self._lease.working():
            states = self._sweep(tokens, position, wanted, watch or (lambda share: None))
            if not wanted:
                return
            states = self._shared.normed(states, architecture.FINAL_NORM, self.config.norm_epsilon)
            if self.observer:
                self.observer(download(states))
            for start in range(0, len(logits), FEW_TOKENS):
                some, output = states[wanted - len(logits) + start :][:FEW_TOKENS], logits[start : start + FEW_TOKENS]
                output[:] = download(self._head.times(some))
                if self._exact_rows:
                    rescore(self._exact_rows, download(some), output)

    def embed(self, tokens: Sequence[int]) -> Floats:
        states = np.empty((len(tokens), self.config.width), np.float32)
        self._embedding.read(tokens, states)
        return states

    def layers(self, position: int, count: int) -> Generator[MlxLayer, None, None]:
        lengths = self.cache.lengths(position).tolist()
        with self._lease.working(), closing(self._turns()) as turns:
            for index in turns:
                yield _Eager(self._shared, index, self.cache.layers[index], lengths[index], position + self.cache.shift)
                mx.eval(self._cached(index))

    def close(self) -> None:
        self.weights.close()
        self.cache.close()
        if self.experts:
            self.experts.close()
        self._embedding.close()
        if self._exact_rows:
            self._exact_rows.close()
        del self._shared, self._head
        self._lease.close()

    def _sweep(self, tokens: Sequence[int], position: int, wanted: int, report: Watch) -> mx.array:
        """The last layer's results for the last `wanted` tokens. A layer takes all the tokens before the next does.

        A few tokens on weights that stay put are only sent off after each layer, so the GPU works while the next one's
        graph is built. Otherwise each batch is waited for. That bounds the memory in flight, keeps `report` truthful,
        and lets the pager reuse the layer's slot.
        """
        count, depth, lengths = len(tokens), self.config.layers, self.cache.lengths(position)
        run = mx.async_eval if count <= FEW_TOKENS and not self.streams else mx.eval
        batches = [mx.array(self.embed(tokens[start : start + BATCH])) for start in range(0, count, BATCH)]
        with closing(self._turns()) as turns:
            for index in turns:
                blocks, sparse, routed = self.cache.layers[index], self.config.is_sparse(index), []
                first_wanted = count - wanted if index == depth - 1 else 0
                for batch, start in enumerate(range(0, count, BATCH)):
                    report((index + start / count) / depth)
                    rows = (lengths[index] + start).tolist()
                    layer = _Deferring(self._shared, index, blocks, rows, position + self.cache.shift + start)
                    batches[batch] = architecture.layer(layer, self.config, batches[batch], sparse)
                    routed.append(layer.routed)
                    needed = min(start + BATCH, count) > first_wanted
                    run(self._cached(index), (batches[batch], layer.routed) if needed else ())
                if first_wanted == count:
                    batches = []
                elif sparse or first_wanted:
                    x = _joined(batches, first_wanted)
                    if sparse and self.experts:
                        inputs, logits = (_joined(part, first_wanted) for part in zip(*routed, strict=True))
                        x = self.experts.add(index, x, inputs, logits, partial(report, (index + 1) / depth))
                    batches = [x[start : start + BATCH] for start in range(0, len(x), BATCH)]
                    run(batches)
        return mx.concatenate(batches) if batches else mx.zeros(0)

    def _turns(self) -> Generator[int, None, None]:
        """The pager's sweep. If it is abandoned, no append is left waiting: the cache is read outside MLX too."""
        with closing(self.weights.sweep()) as sweep:
            for index in sweep:
                try:
                    yield index
                except BaseException:
                    mx.eval(self._cached(index))
                    raise

    def _cached(self, layer: int) -> list[list[mx.array]]:
        return [block.arrays for block in self.cache.layers[layer]]


def _joined(batches: Sequence[mx.array], first: int) -> mx.array:
    """The rows from `first` on. Earlier batches stay out of the graph, so they are never computed."""
    return mx.concatenate(list(batches[first // BATCH :]))[first % BATCH :]
