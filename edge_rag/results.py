"""What a model returns, whole or a piece at a time."""

from collections.abc import Generator
from dataclasses import dataclass
from threading import Event
from typing import Generic, Self, TypeVar

from edge_rag.errors import EdgeRagError


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    restored_tokens: int  # the prompt's tokens that were already in the KV cache
    generated_tokens: int
    first_token_s: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    peak_memory_bytes: int  # of the whole process
    model: str
    engine: str
    kernels: str


@dataclass(frozen=True)
class Generation:
    text: str
    stats: Stats
    stop_reason: str  # "stop" (the model finished), "length", "context" or "cancelled"
    notices: tuple[str, ...]  # a sentence for each thing that was left out or cut short


Result = TypeVar("Result", bound=Generation, covariant=True)


class Stream(Generic[Result]):
    """Pieces of text, which are made as they are read."""

    def __init__(self, pieces: Generator[str, None, Result], cancelled: Event) -> None:
        self._pieces = pieces
        self._cancelled = cancelled
        self._result: Result | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._result = self._result or end.value
            raise StopIteration from None

    def cancel(self) -> None:
        """End the stream at the next token, or the next piece of the prompt. Any thread may call this."""
        self._cancelled.set()

    def result(self) -> Result:
        """Read to the end, and return the whole."""
        for _ in self:
            pass
        if self._result is None:
            raise EdgeRagError("This stream ended with an error, so it has no result. Start another.")
        return self._result
