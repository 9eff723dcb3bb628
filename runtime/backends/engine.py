"""The native engine: one sequence of tokens on a back end."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.base import Backend, KvBackend
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from edge_rag.runtime.kv.cache import KvCache

# Large enough that unpacking the weights costs little, small enough that the buffers do too.
BATCH = 256


class NativeEngine:
    """See `Engine`."""

    name = "native"

    def __init__(self, config: ModelConfig, backend: Backend, context: int, cache: KvCache | None = None) -> None:
        """With a `cache`, the backend's, its first tokens may be compressed."""
        self._context = context
        self._cache = cache
        self.kernels = backend.kernels
        self.streams = backend.streams
        # Every pass reads the streamed layers again, and each expert serves only a small share of its tokens.
        self.batch = context if self.streams or config.mixture else BATCH
        self._vocabulary = config.vocabulary
        self._backend: Backend | None = backend
        self._tokens: list[int] = []

    @property
    def context(self) -> int:
        return self._cache.longest if self._cache else self._context

    @property
    def tokens(self) -> Sequence[int]:
        return self._tokens

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise ModelFault("This model has been closed. Open it again to use it.")
        return self._backend

    @property
    def kv_backend(self) -> KvBackend:
        if not isinstance(backend := self.backend, KvBackend):
            raise ModelFault("This back end cannot store or compress its KV cache. Use another device.")
        return backend

    def extend(self, tokens: Sequence[int], logits: int = 1, watch: Watch | None = None) -> NDArray[np.float32]:
        backend, tokens = self.backend, list(tokens)
        if not 0 <= logits <= len(tokens):
            raise ValueError(f"Cannot give logits for {logits} of {len(tokens)} tokens.")
        if (length := len(self._tokens) + len(tokens)) > self.context:
            raise ContextOverflow(f"{length} tokens do not fit a context of {self.context}. Raise --context.")
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise ModelFault("The tokenizer gave a token that the weights lack. Take both from the same model.")

        result = np.empty((logits, self._vocabulary), np.float32)
        unread = len(tokens) - logits
        for start in range(0, len(tokens), self.batch):
            piece = tokens[start : start + self.batch]
            rows = result[max(start - unread, 0) : max(start + len(piece) - unread, 0)]
            backend.forward(piece, len(self._tokens), rows, part_of(watch, start, len(piece), len(tokens)))
            self._tokens += piece
        if not np.isfinite(result).all():
            raise ModelFault("The model's weights are damaged: they give no numbers. Download or copy it again.")
        return result

    def truncate(self, length: int) -> None:
        if self._cache and length < self._cache.base:  # compressed tokens stay or go together
            self._cache.clear()
            length = 0
        del self._tokens[max(length, 0) :]

    def assume(self, tokens: Sequence[int]) -> None:
        """The cache now holds these tokens and no others: their rows were put there from outside."""
        self._tokens = list(tokens)

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        self._backend = self._cache = None


def part_of(watch: Watch | None, start: int, count: int, total: int) -> Watch | None:
    return (lambda share: watch((start + share * count) / total)) if watch else None
