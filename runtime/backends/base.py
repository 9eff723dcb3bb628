"""What a back end gives, so that generating, storing, evicting and restoring KV and fitting a head are written once.

Whatever crosses this seam is a NumPy array in the host's memory, except the `Rows` that a `Layer` takes back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime import architecture
from edge_rag.runtime.architecture import MixtureOperations, Rows
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.devices import DevicePlan
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.kv.cache import KvCache

Floats = NDArray[np.float32]


class Backend(Protocol):
    """Runs the architecture, and holds its weights and KV cache. This much is enough to generate."""

    @property
    def kernels(self) -> str: ...

    @property
    def streams(self) -> bool: ...

    def forward(self, tokens: Sequence[int], position: int, logits: Floats, watch: Watch | None = None) -> None:
        """Run tokens that follow the first `position` cached ones. Fill `logits` for the last."""

    def close(self) -> None: ...


class Layer(MixtureOperations[Rows], Protocol[Rows]):
    """One layer's operations for some tokens, each run at once, so that others can be put between them."""

    def upload(self, rows: Floats) -> Rows:
        """A copy, which operations may overwrite."""

    def download(self, x: Rows) -> Floats: ...

    def matrix(self, weight: str, rows: range) -> Floats:
        """Some rows of one of the layer's matrices."""

    def score(
        self, queries: Rows, weights: Floats, sinks: int, window_back: int, own_back: int, scores: Floats
    ) -> None:
        """After `attend`: raise scores[head, i] to the most weighted attention that row i of the window gets.

        Where the head's cache had L rows before these tokens, token t's query shares one softmax among three runs of
        rows, and its shares are multiplied by weights[t]: the window, which starts at L - window_back; those of the
        first `sinks` that come before the window; and those from L - own_back to L + t, inclusive.
        """


@dataclass(frozen=True)
class Attention:
    """A layer has just attended for some of a rehearsal's tokens. The functions are its `Layer`'s."""

    layer: int
    tokens: range
    inputs: Floats  # the tokens' states, after the layer's first norm
    score: Callable[[Floats, int, int, int, Floats], None]  # of the tokens' queries
    matrix: Callable[[str, range], Floats]


class KvBackend(ABC):
    """A `Backend` whose cache can be stored, scored and compressed, and whose states can be gathered."""

    device: str
    kernels: str
    streams: bool
    config: ModelConfig
    cache: KvCache
    identity = ""  # whatever decides the cache's values besides the weights, `device`, `kernels` and the KV type
    replanned: DevicePlan | None = None  # what it carried out, if the plan that it was given did not fit
    observer: Callable[[Floats], None] | None = None  # `forward` shows it the head's input for every token

    @abstractmethod
    def forward(self, tokens: Sequence[int], position: int, logits: Floats, watch: Watch | None = None) -> None:
        """See `Backend`. It reserves its room in the cache, and rotates as at `position + cache.shift`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def embed(self, tokens: Sequence[int]) -> Floats: ...

    @abstractmethod
    def layers(self, position: int, count: int) -> Generator[Layer[Any], None, None]:
        """Each layer in turn, for `count` tokens after the first `position`, for which the cache has room already.

        Its weights are in place until the next is asked for. Close the generator to abandon the pass.
        """

    def rehearse(
        self, tokens: Sequence[int], position: int, see: Callable[[Attention], None], watch: Watch | None = None
    ) -> None:
        """Run tokens only to `see` their attention. Their rows are left after the first `position` tokens' own."""
        self.cache.reserve(position, len(tokens))
        x = None
        with closing(self.layers(position, len(tokens))) as layers:
            for index, layer in enumerate(layers):
                if watch:
                    watch(index / self.config.layers)
                x = layer.upload(self.embed(tokens)) if x is None else x
                x = architecture.layer(_Shown(layer, index, see), self.config, x, self.config.is_sparse(index))


class Altered:
    """A layer, except for the operations that a subclass defines."""

    def __init__(self, layer: Layer[Any]) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _Shown(Altered):
    def __init__(self, layer: Layer[Any], index: int, see: Callable[[Attention], None]) -> None:
        super().__init__(layer)
        self._index, self._see = index, see

    def norm(self, x: Any, weight: str) -> Any:
        normed = self._layer.norm(x, weight)
        if weight == architecture.ATTENTION_NORM:
            self._inputs = self._layer.download(normed)
        return normed

    def attend(self, queries: Any, keys: Any, values: Any) -> Any:
        layer, inputs = self._layer, self._inputs
        attended = layer.attend(queries, keys, values)
        self._see(Attention(self._index, range(len(inputs)), inputs, partial(layer.score, queries), layer.matrix))
        return attended
