"""What a model returns, whole or a piece at a time."""

from collections.abc import AsyncIterator, Callable, Generator
from threading import Event
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from edge_rag.errors import EdgeRagError, translated
from edge_rag.runtime import Generation

if TYPE_CHECKING:
    from concurrent.futures import Executor


Result = TypeVar("Result", bound=Generation, covariant=True)
Value = TypeVar("Value")


class Stream(Generic[Result]):
    """Pieces of text, which are made as they are read. Read it with `for`, or with `async for`."""

    def __init__(self, pieces: Generator[str, None, Result], cancelled: Event) -> None:
        self._pieces = pieces
        self._cancelled = cancelled
        self._result: Result | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        with translated():
            try:
                return next(self._pieces)
            except StopIteration as end:
                self._result = self._result or end.value
        raise StopIteration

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

    async def __aiter__(self) -> AsyncIterator[str]:
        """The pieces are made on a thread of the stream's own. Leaving the loop early cancels the stream."""
        from concurrent.futures import ThreadPoolExecutor

        worker = ThreadPoolExecutor(1, "edge-rag-stream")
        try:
            while (piece := await in_thread(lambda: next(self, None), self._cancelled, worker)) is not None:
                yield piece
        except GeneratorExit:
            self.cancel()
            raise
        finally:
            worker.shutdown(wait=False)

    async def aresult(self) -> Result:
        """As `result`, without blocking the event loop."""
        async for _ in self:
            pass
        return self.result()


async def in_thread(work: Callable[[], Value], cancelled: Event, worker: "Executor | None" = None) -> Value:
    """If the task is cancelled, so is the work. It is waited for, so that the caller may then close what it uses."""
    import asyncio

    running = asyncio.get_running_loop().run_in_executor(worker, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.gather(running, return_exceptions=True)
        raise


def finished(pieces: Generator[str, None, Result]) -> Result:
    """What a run returns, once all of its pieces have been read."""
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            whole: Result = end.value
            return whole
