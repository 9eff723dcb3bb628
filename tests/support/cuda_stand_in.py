"""Takes the place of `torch.cuda` in Triton's interpreter, and allows no more than a card promises.

Nothing runs until something waits for it, so a missing event gives wrong results. A graph replays the launches that
it recorded, with their arguments. Memory is limited and starts as NaNs, and neither side can touch the other's.
"""

import runpy
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction

from edge_rag.runtime.backends.cuda import driver

Work = Callable[[], object]

MEMORY_BYTES = 4 << 30
# What may be done to a tensor on the card without touching its contents.
_HARMLESS = """__get__ __getitem__ __len__ data_ptr dim element_size expand_as is_contiguous numel size split
storage_offset stride unbind untyped_storage view""".split()  # noqa: SIM905
_INTERPRET = InterpretedFunction.run


class Misuse(AssertionError):
    """On a card this would be an error, or undefined."""


class _Stream:
    def __init__(self, card: "StandIn") -> None:
        self._card = card
        self._queue: deque[Work] = deque()
        self._done = 0
        self.recording: list[Work] | None = None

    def put(self, work: Work) -> None:
        (self._queue if self.recording is None else self.recording).append(work)

    def record_event(self) -> "_Event":
        self._card.refuse_in_capture("an event")
        return _Event(self._card, partial(self._run_to, self._done + len(self._queue)))

    def wait_event(self, event: "_Event") -> None:
        self._card.refuse_in_capture("waiting for an event")
        self.put(event.synchronize)

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def _run_to(self, end: int) -> None:
        while self._done < end:
            self._done += 1
            with torch._C.DisableTorchFunction():
                self._queue.popleft()()


class _Event:
    def __init__(self, card: "StandIn", reach: Work) -> None:
        self._card, self._reach = card, reach

    def synchronize(self) -> None:
        self._card.refuse_in_capture("waiting on the host")
        self._reach()


class _Graph:
    def __init__(self, card: "StandIn") -> None:
        self._card = card
        self._work: list[Work] = []

    def capture_begin(self, capture_error_mode: str) -> None:
        self._card.refuse_in_capture("another capture")
        self._card.current.recording = self._work

    def capture_end(self) -> None:
        self._card.current.recording = None

    def replay(self) -> None:
        self._card.replays += 1
        for work in self._work:
            self._card.current.put(work)


class StandIn(TorchFunctionMode):
    """With `prompt_copies`, a copy from the host lands as early as its events allow, and not as late."""

    def __init__(self, memory_bytes: int = MEMORY_BYTES, prompt_copies: bool = False) -> None:
        self.memory_bytes = memory_bytes
        self.prompt_copies = prompt_copies
        self.pinnable = True
        self.pinned: dict[int, int] = {}  # sizes, by address
        self.launches = self.replays = self.sent_bytes = 0
        self._streams: list[_Stream] = []  # the last is the current one
        self._storages: dict[int, torch.UntypedStorage] = {}  # a freed one stays, with no bytes
        self._compiled: set[object] = set()

    @property
    def used_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    @property
    def current(self) -> _Stream:
        if not self._streams:
            raise Misuse("work on the default stream")
        return self._streams[-1]

    def refuse_in_capture(self, what: str) -> None:
        if any(stream.recording is not None for stream in self._streams):
            raise Misuse(f"{what} during a capture")

    # These have the names and arguments of torch.cuda's and the CUDA runtime's.

    def Stream(self, device: int) -> _Stream:
        return _Stream(self)

    def CUDAGraph(self) -> _Graph:
        return _Graph(self)

    def get_device_capability(self, device: int) -> tuple[int, int]:
        return 0, 0

    def mem_get_info(self, device: int) -> tuple[int, int]:
        return self.memory_bytes - self.used_bytes, self.memory_bytes

    def empty_cache(self) -> None:
        self.refuse_in_capture("freeing memory")

    def cudart(self) -> "StandIn":
        return self

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        if any(address < start + length and start < address + size for start, length in self.pinned.items()):
            raise Misuse("pinning pages twice")
        if self.pinnable:
            self.pinned[address] = size
        return 0 if self.pinnable else 2

    def cudaHostUnregister(self, address: int) -> int:
        del self.pinned[address]
        return 0

    @contextmanager
    def device(self, device: int) -> Iterator[None]:
        with self, patch.object(InterpretedFunction, "run", lambda *args, **options: self._launch(*args, **options)):
            yield

    @contextmanager
    def stream(self, stream: _Stream) -> Iterator[None]:
        self._streams.append(stream)
        try:
            yield
        finally:
            self._streams.pop()

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, options = function.__name__, kwargs or {}
        if str(options.get("device")).startswith("cuda"):
            return self._allocate(function(*args, **options | {"device": "cpu"}))
        tensors = _tensors(args, options)
        if not any(map(self._holds, tensors)):
            return function(*args, **options)
        if name == "copy_":
            return self._copy(*args, **options)
        if "out" in options:
            return self._put(partial(function, *args, **options), tensors)
        if name not in _HARMLESS or (name == "__getitem__" and len(tensors) > 1):
            raise Misuse(f"the host used {name} on the card's memory")
        return function(*args, **options)

    def _allocate(self, memory: Tensor) -> Tensor:
        self.refuse_in_capture("allocating")
        if self.used_bytes + memory.nbytes > self.memory_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if memory.dtype == torch.uint8:
            storage = memory.fill_(0xFF).untyped_storage()
            self._storages[storage._cdata] = storage
        return memory

    def _holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._storages

    def _launch(self, kernel: Any, *args: Any, **options: Any) -> None:
        if kernel not in self._compiled:
            self.refuse_in_capture("compiling a kernel")
        self._compiled.add(kernel)
        self.launches += 1
        with torch._C.DisableTorchFunction():
            self._put(partial(_INTERPRET, kernel, *args, **options), _tensors(args, options))

    def _put(self, work: Work, tensors: Sequence[Tensor]) -> None:
        if not all(map(self._holds, tensors)):
            raise Misuse("a kernel was given the host's memory")

        def run() -> None:
            if not all(tensor.untyped_storage().nbytes() for tensor in tensors):
                raise Misuse("freed memory was used")
            work()

        self.current.put(run)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
        self.refuse_in_capture("a copy")
        if (target.shape, target.dtype) != (source.shape, source.dtype) or not (
            target.is_contiguous() and source.is_contiguous()
        ):
            raise Misuse("a copy that needs a temporary")
        if not self._holds(source):
            self.sent_bytes += source.nbytes
            if not self._is_pinned(source):  # the driver stages it before it returns
                source = source.clone()
        self._put(partial(target.copy_, source), [each for each in (target, source) if self._holds(each)])
        # Only what is on another stream than the kernels can overtake them.
        if not non_blocking or (self.prompt_copies and self.current is not self._streams[0]):
            self.current.synchronize()

    def _is_pinned(self, tensor: Tensor) -> bool:
        for start, size in self.pinned.items():
            if start <= tensor.data_ptr() < start + size:
                if tensor.data_ptr() + tensor.nbytes > start + size:
                    raise Misuse("a copy that runs past its pinned pages")
                return True
        return False


def _tensors(args: Sequence[Any], options: dict[str, Any]) -> list[Tensor]:
    values = [*args, *options.values()]
    nested = [tensor for value in values if isinstance(value, tuple | list) for tensor in _tensors(value, {})]
    return [value for value in values if isinstance(value, Tensor)] + nested


def install() -> None:
    """Take the place of this machine's card. TRITON_INTERPRET must be 1 before Triton is imported."""
    driver.emulation = driver.emulation or StandIn()


if __name__ == "__main__":  # python -m tests.support.cuda_stand_in MODULE [ARGUMENTS] runs a module on it
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
