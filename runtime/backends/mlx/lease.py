"""One model's share of what MLX keeps for the whole process: a stream, and the limits on memory."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import mlx.core as mx

from edge_rag.runtime.errors import ModelFault

_DEVICE_FAILURES = ("[metal", "[malloc")
_PROCESS = os.getpid()


class Lease:
    """`size` is all that the model may hold in MLX's arrays, or None for no limit.

    MLX's ordinary streams belong to the thread that made them, while a model passes from thread to thread. So each has
    a stream that any one thread may use. MLX never frees those, which is why they are handed on.
    """

    _lock: ClassVar = threading.RLock()
    _idle_streams: ClassVar[list[mx.Stream]] = []
    _sizes: ClassVar[dict[int, int | None]] = {}
    _limits_before: ClassVar[list[int]] = []

    def __init__(self, size: int | None) -> None:
        with self._lock:
            idle = self._idle_streams
            self._stream = (
                idle.pop() if idle else mx.new_thread_unsafe_stream(mx.gpu if mx.metal.is_available() else mx.cpu)
            )
            if not self._sizes:
                self._limits_before[:] = mx.set_cache_limit(0), mx.get_memory_limit(), _wire(0)
            self._sizes[id(self)] = self._planned = size
            self._set_limits()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Every MLX operation is made inside this. Nothing is still running after it, even if it fails."""
        if os.getpid() != _PROCESS:
            raise ModelFault("MLX does not work in a forked process. Start it with spawn, or use --device cpu.")
        try:
            with mx.stream(self._stream):
                try:
                    yield
                finally:
                    mx.synchronize(self._stream)
        except RuntimeError as error:
            if not str(error).lower().startswith(_DEVICE_FAILURES):
                raise
            raise ModelFault(
                f"MLX failed: {error} Close other programs, lower --memory, or use --device cpu."
            ) from error

    def widen(self, extra: int) -> None:
        """Allow so much more than was planned."""
        if self._planned is not None and self._sizes[id(self)] != self._planned + extra:
            with self._lock:
                self._sizes[id(self)] = self._planned + extra
                self._set_limits()

    def close(self) -> None:
        with self._lock:
            if id(self) in self._sizes:
                del self._sizes[id(self)]
                self._idle_streams.append(self._stream)
                self._set_limits()
                mx.clear_cache()

    def _set_limits(self) -> None:
        """Above the memory limit, MLX waits for work in flight before it allocates more. It refuses nothing.

        On Metal it also frees its cached buffers to stay under that limit. Elsewhere it is left no cache.
        """
        cache, memory, wired = self._limits_before
        sizes = [size for size in self._sizes.values() if size is not None]
        mx.set_cache_limit(0 if self._sizes and not mx.metal.is_available() else cache)
        mx.set_memory_limit(sum(sizes) if sizes and len(sizes) == len(self._sizes) else memory)
        _wire(max(sum(sizes), wired))


def _wire(size: int) -> int:
    """Keep so much in memory between tokens, or macOS may page the weights out. Gives the earlier limit."""
    if not mx.metal.is_available():
        return 0
    return int(mx.set_wired_limit(min(size, int(mx.device_info()["max_recommended_working_set_size"]))))
