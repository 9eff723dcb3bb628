"""Every call that needs a real card: memory, streams, events, pinned pages and graphs."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.errors import TritonError

from edge_rag.runtime.errors import DeviceFull, ModelFault

Event = torch.cuda.Event
Stream = torch.cuda.Stream


class Card:
    """Kernels run in order on `compute`, and weights arrive on `copies`. Use it inside `active`, one thread at a time.

    `cuda` is `torch.cuda`, or `driver.emulation`.
    """

    def __init__(self, cuda: Any, index: int) -> None:
        self.cuda = cuda
        self.all_pinned = True
        self._index = index
        self._memory: dict[int, Tensor] = {}
        self._pinned: list[NDArray[np.uint8]] = []
        # Pages must not be unmapped while the driver holds them, even if nobody closes this.
        self._unpin = weakref.finalize(self, _unpin, cuda, self._pinned)
        self._unpin.atexit = False
        with _translated():
            self.compute: Stream = cuda.Stream(index)
            self.copies: Stream = cuda.Stream(index)
            self.capability: tuple[int, int] = cuda.get_device_capability(index)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Triton launches on the calling thread's current device and stream."""
        with _translated(), self.cuda.device(self._index), self.cuda.stream(self.compute):
            yield

    def allocate(self, size: int) -> Tensor:
        """Bytes of any value."""
        memory = torch.empty(size, dtype=torch.uint8, device=f"cuda:{self._index}")
        self._memory[id(memory)] = memory
        return memory

    def free(self, memory: Tensor) -> None:
        """Give it back to the driver now, whatever views of it a traceback still holds."""
        self.finish()
        del self._memory[id(memory)]
        memory.untyped_storage().resize_(0)
        self.cuda.empty_cache()

    def pin(self, pages: NDArray[np.uint8]) -> None:
        """Until `close`. Torch's own pinned memory would round each size up to a power of two, and keep it.

        Pages that the system refuses to pin are still copied rightly, but slowly.
        """
        if int(self.cuda.cudart().cudaHostRegister(pages.ctypes.data, pages.nbytes, 0)) == 0:
            self._pinned.append(pages)
            return
        self.all_pinned = False
        with suppress(RuntimeError):  # the refusal is reported once more, by torch's next kernel
            torch.ones(1, device=f"cuda:{self._index}")

    def upload(self, target: Tensor, source: NDArray[Any]) -> None:
        """It waits for the kernels."""
        target.copy_(torch.from_numpy(np.require(source, requirements=["C", "W"])))

    def send(self, target: Tensor, source: NDArray[np.uint8]) -> None:
        """On `copies`. `source` must stay as it is until they have got past this."""
        with self.cuda.stream(self.copies):
            target.copy_(torch.from_numpy(source), non_blocking=True)

    def download(self, source: Tensor, target: NDArray[Any]) -> None:
        """It waits for the kernels."""
        with _translated():  # this is where a kernel's failure shows
            torch.from_numpy(target).copy_(source)

    def gather(self, target: Tensor, source: Tensor, rows: Tensor) -> None:
        torch.index_select(source, 0, rows, out=target)

    def finish(self) -> None:
        self.copies.synchronize()
        self.compute.synchronize()

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """What replays the kernels that `launch` starts, which do not run now. They must have been compiled."""
        graph = self.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")  # the program's other threads may use the card
        try:
            launch()
        except BaseException:
            with suppress(RuntimeError):  # it would only say that the capture was spoilt
                graph.capture_end()
            raise
        graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def close(self) -> None:
        with suppress(ModelFault), self.active():  # a card that has failed refuses everything
            self.finish()
            for memory in list(self._memory.values()):
                self.free(memory)
            self._unpin()
        self._memory.clear()


def _unpin(cuda: Any, pinned: list[NDArray[np.uint8]]) -> None:
    while pinned:
        cuda.cudart().cudaHostUnregister(pinned[-1].ctypes.data)
        pinned.pop()


@contextmanager
def _translated() -> Iterator[None]:
    """Torch and Triton report the driver's errors as RuntimeErrors that name CUDA."""
    try:
        yield
    except (RuntimeError, TritonError) as error:
        if isinstance(error, RuntimeError) and "CUDA" not in str(error):
            raise
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):  # the second is cuBLAS's
            raise DeviceFull(
                "The GPU ran out of memory. Close other programs that use it, lower --gpu-memory so that more is left "
                "free, lower --context, or use --device cpu."
            ) from error
        cause = str(error).partition("\n")[0].rstrip(".:")
        raise ModelFault(f"The GPU failed: {cause}. Run again, or use --device cpu.") from error
