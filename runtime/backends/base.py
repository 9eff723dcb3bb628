"""The one layer loop, and what a back end gives it.

So generating, storing, evicting and restoring KV and fitting a head are written once. Whatever crosses this seam is a
NumPy array in the host's memory, except the rows that a `Pass` takes back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.engine import Watch
from edge_rag.runtime.graph import Floats, Graph, Layer
from edge_rag.runtime.head.arc_head import rescore
from edge_rag.runtime.kv.bounded import LONGEST_SHARED_PASS, BoundedState
from edge_rag.runtime.kv.cache import KvCache
from edge_rag.runtime.plan import BATCH
from edge_rag.runtime.weights.rows import TensorRows


class Pass(Protocol):
    """Some tokens on their way through the layers. They are counted from the pass's first."""

    batch: int  # the most tokens that `run` takes
    head_batch: int  # and `final`

    def runs(self, watched: bool) -> Generator[range, None, None]:
        """The layers, as they are to be run together. Their weights are in place until the next are asked for."""

    def run(self, layers: range, tokens: range, wanted: int) -> None:
        """Up to the last layer's experts. Only the last `wanted` tokens need results, but all leave their KV."""

    def add_experts(self, layer: int, first: int, pause: Callable[[], None]) -> None:
        """And the layer's ending, for the tokens from `first` on. `pause` may raise to stop it."""

    def final(self, tokens: range) -> Any:
        """Their inputs to the output head."""

    def logits(self, states: Any, output: Floats) -> None: ...
    def download(self, rows: Any) -> Floats: ...


class Embedding(Protocol):
    def read(self, rows: Sequence[int], output: Floats) -> None: ...


class Backend(ABC):
    """Runs a graph, and holds its weights and KV cache."""

    device: str
    kernels: str
    cache: KvCache
    bounded: BoundedState | None = None  # of the layers that do not keep every token
    resources: ExitStack  # all that it has to close
    identity = ""  # whatever decides the cache's values besides the weights, `device`, `kernels` and the KV type
    observer: Callable[[Floats], None] | None = None  # `forward` shows it the head's input for every token
    head_inputs: list[Floats] | None = None  # `forward` adds the state of each row that it rescores, for `refine`

    def __init__(self, graph: Graph, embedding: Embedding, exact_rows: TensorRows | None) -> None:
        """With `exact_rows`, the head's best logits are computed again from them."""
        self.graph, self._embedding, self._exact_rows = graph, embedding, exact_rows

    @property
    @abstractmethod
    def streams(self) -> bool:
        """As `Engine.streams`."""

    @property
    def batch(self) -> int | None:
        """The most tokens in a pass. Any number, where each pass reads the streamed layers or nearly every expert."""
        return longest_pass(self.graph) if self.streams or self.graph.moe else BATCH

    @abstractmethod
    def start(self, layers: Sequence[Layer], states: Floats, position: int) -> AbstractContextManager[Pass]:
        """For tokens that follow the first `position`, and have room in the cache. It may overwrite `states`.

        A row of `states` is as `embed` gives it. They are rotated as at `position + cache.shift`.
        """

    def embed(self, tokens: Sequence[int]) -> Floats:
        """Each token's embedding, and then its row of any per-layer one."""
        states = np.empty((len(tokens), self.graph.embedded_width), np.float32)
        self._embedding.read(tokens, states)
        if self.graph.embedding_scale != 1:
            states[:, : self.graph.width] *= self.graph.embedding_scale
        return states

    def forward(self, tokens: Sequence[int], position: int, logits: Floats, watch: Watch | None = None) -> None:
        """Run tokens that follow the first `position` cached ones. Fill `logits` for the last."""
        count, unread = len(tokens), len(tokens) - len(logits)
        graph = self.graph
        with self._begin(graph.layers, self.embed(tokens), position) as run:
            _sweep(run, graph.layers, graph.remembering, count, count if self.observer else len(logits), watch)
            for some in _batches(0, count, run.head_batch) if self.observer else ():
                if self.observer:  # until it has seen enough
                    self.observer(run.download(run.final(some)))
            for some in _batches(unread, count, run.head_batch):
                states, output = run.final(some), logits[some.start - unread : some.stop - unread]
                run.logits(states, output)
                if self._exact_rows:
                    rescore(self._exact_rows, inputs := run.download(states), output)
                    if self.head_inputs is not None:
                        self.head_inputs += list(inputs.copy())
        for row in logits if graph.logit_cap else ():
            row[:] = self._capped(row)

    def refine(self, row: int, logits: Floats, among: NDArray[np.intp]) -> None:
        """As `Engine.refine`."""
        if self._exact_rows and self.head_inputs:
            exact = logits.copy()
            rescore(self._exact_rows, self.head_inputs[row][None], exact[None], among)
            changed = exact != logits
            logits[changed] = self._capped(exact[changed])

    def run(self, layers: Sequence[Layer], states: Floats, position: int, watch: Watch | None = None) -> None:
        """Run `states` through altered copies of the graph's layers, for their taps and the rows that they leave.

        A bounded state is left as it was.
        """
        snapshot = self.bounded.snapshot(position) if self.bounded else None
        try:
            with self._begin(layers, states, position) as run:
                _sweep(run, layers, len(layers), len(states), 0, watch)
        finally:
            if self.bounded and snapshot:
                self.bounded.restore(snapshot)

    def close(self) -> None:
        self.resources.close()
        self.bounded = None

    def _capped(self, logits: Floats) -> Floats:
        cap = np.float32(self.graph.logit_cap)
        return np.tanh(logits / cap) * cap if cap else logits

    def _begin(self, layers: Sequence[Layer], states: Floats, position: int) -> AbstractContextManager[Pass]:
        self.cache.reserve(position, len(states))
        if self.bounded:
            self.bounded.advance(position, len(states))
        return self.start(layers, states, position)


def longest_pass(graph: Graph) -> int | None:
    """A window that later layers read must hold all of a pass, and per-layer embeddings are wide."""
    return LONGEST_SHARED_PASS if graph.shares_rows or graph.layer_embedding else None


def _sweep(run: Pass, layers: Sequence[Layer], remembering: int, count: int, wanted: int, watch: Watch | None) -> None:
    """A layer takes all the tokens before the next starts, and its experts follow, so what is streamed is read once.

    Only the last `wanted` tokens go further than the first `remembering` layers.
    """
    depth, report = len(layers) if wanted else remembering, watch or (lambda share: None)
    with closing(run.runs(watched=watch is not None)) as runs:
        for some in runs:
            if some.start >= depth:
                break
            first = count - wanted if some.stop >= remembering else 0
            for tokens in _batches(0, count, run.batch):
                if some.start >= remembering and tokens.stop <= first:
                    continue
                report((some.start + tokens.start / count) / depth)
                run.run(some, tokens, max(tokens.stop - max(tokens.start, first), 0))
            if layers[some[-1]].experts and first < count:
                run.add_experts(some[-1], first, partial(report, some.stop / depth))


def _batches(first: int, end: int, size: int) -> list[range]:
    return [range(start, min(start + size, end)) for start in range(first, end, size)]
