"""What a device's package gives: `backends.cpu`, `backends.cuda` and `backends.mlx`.

Importing one loads no heavy library.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from edge_rag.runtime.errors import ModelFault

if TYPE_CHECKING:
    from edge_rag.runtime.backends.engine import NativeEngine
    from edge_rag.runtime.checkpoint import Checkpoint
    from edge_rag.runtime.head.arc_head import ArcWeights
    from edge_rag.runtime.plan import Planner


class Unavailable(ModelFault):
    """A device that this machine lacks, or cannot use."""


class Unsupported(ModelFault):
    """A model, an option or a budget that a device cannot serve, although the CPU might."""


class DeviceFull(ModelFault):
    """Too little of a device's own memory is free. Another time there may be enough."""


@dataclass(frozen=True)
class Found:
    description: str  # for people: the card, and its memory or capability
    identity: str  # the card, and the versions of its driver and libraries
    automatic: bool = True  # False for an emulation, which runs only if it is asked for
    memory_bytes: int | None = None  # of its own, apart from the host's


@dataclass(frozen=True)
class Part:
    label: str
    bytes: int
    place: Literal["memory", "gpu", "disk"] = "memory"


class DevicePlan(Protocol):
    @property
    def context(self) -> int: ...

    @property
    def total_bytes(self) -> int:
        """Of the host's memory."""

    @property
    def resident(self) -> bool:
        """Whether tokens can be run without reading weights from the disk."""

    @property
    def spare_kv_bytes(self) -> int | None:
        """How far the KV cache may grow on a card. None if it is in the host's memory, and may have what is spare."""

    def parts(self) -> list[Part]: ...


class DevicePlanner(Protocol):
    @property
    def longest_context(self) -> int: ...

    def smallest(self, context: int | None = None) -> DevicePlan:
        """The plan that takes the least of the host's memory."""

    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> DevicePlan | None:
        """The fastest plan that fits `room` bytes of the host's memory. Without a `context`, one is chosen too."""


class Device(Protocol):
    def probe(self) -> Found:
        """Or raise Unavailable. Where the hardware is absent, it imports nothing heavy. The CPU is never asked."""

    def planner(
        self,
        checkpoint: "Checkpoint",
        *,
        quantize: str,
        kv_type: str,
        threads: int,
        head_bytes: int | None,
        draft: "Planner | None",
        gpu_memory: int | None,
    ) -> DevicePlanner:
        """It and its methods may raise Unsupported. `head_bytes` is a compressed head's. A `draft` runs on the CPU."""

    def load_engine(
        self,
        checkpoint: "Checkpoint",
        cache_folder: Path,
        *,
        context: int,
        plan: Any = None,
        threads: int | None = None,
        quantize: str = "q4",
        kv_type: str = "f16",
        pack: bool = True,
        head: "ArcWeights | None" = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> "NativeEngine":
        """On a `KvBackend`. The `plan` is one of its planner's; with none, everything is resident."""


def package_of(device: str) -> Device:
    return cast(Device, import_module(f"edge_rag.runtime.backends.{device}"))
