"""What a device's package gives: `backends.cpu`, `backends.cuda` and `backends.mlx`.

Importing one loads no heavy library.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from edge_rag.runtime.backends.engine import NativeEngine
    from edge_rag.runtime.checkpoint import Checkpoint
    from edge_rag.runtime.plan import Part, Planner


@dataclass(frozen=True)
class Found:
    description: str  # for people: the card, and its memory or capability
    identity: str  # the card, and the versions of its driver and libraries
    automatic: bool = True  # False for an emulation, which runs only if it is asked for
    memory_bytes: int | None = None  # of its own, apart from the host's


class DevicePlan(Protocol):
    """What `plan.Plan` and llama.cpp's plan have in common."""

    @property
    def context(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...
    @property
    def resident(self) -> bool: ...
    @property
    def spare_kv_bytes(self) -> int | None: ...
    def parts(self) -> "list[Part]": ...


class DevicePlanner(Protocol):
    """And their planners: see `plan.Planner`."""

    def smallest(self, context: int | None = None) -> DevicePlan: ...
    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> DevicePlan | None: ...


class Device(Protocol):
    def probe(self) -> Found:
        """Or raise Unavailable. Where the hardware is absent, it imports nothing heavy. The CPU is never asked."""

    def planner(self, checkpoint: "Checkpoint", **options: Any) -> "Planner":
        """For the options, see `backends.loading.Planning`. It and its methods may raise Unsupported."""

    def load_engine(self, checkpoint: "Checkpoint", cache_folder: Path, **options: Any) -> "NativeEngine":
        """For the options, see `backends.loading.Loading`."""


def package_of(device: str) -> Device:
    return cast(Device, import_module(f"edge_rag.runtime.backends.{device}"))
