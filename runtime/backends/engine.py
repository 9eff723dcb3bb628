"""The native engine: one sequence of tokens on a back end."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.base import Backend
from edge_rag.runtime.engine import Watch
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from edge_rag.runtime.kv.cache import KvCache


class NativeEngine:
    """An `Engine` whose first tokens may be compressed."""

    name = "native"

    def __init__(self, backend: Backend) -> None:
        self.kernels = backend.kernels
        self.streams = backend.streams
        self.batch = backend.batch or backend.cache.budget
        self._vocabulary = backend.graph.vocabulary
        self._cache: KvCache | None = backend.cache
        self._context = backend.cache.budget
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
        backend.head_inputs = []
        for start in range(0, len(tokens), self.batch):
            piece = tokens[start : start + self.batch]
            rows = result[max(start - unread, 0) : max(start + len(piece) - unread, 0)]
            backend.forward(piece, len(self._tokens), rows, part_of(watch, start, len(piece), len(tokens)))
            self._tokens += piece
        if not np.isfinite(result).all():
            raise ModelFault("The model's weights are damaged: they give no numbers. Download or copy it again.")
        return result

    def refine(self, row: int, logits: NDArray[np.float32], among: NDArray[np.intp]) -> None:
        self.backend.refine(row, logits, among)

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
