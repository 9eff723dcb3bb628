"""NVIDIA cards, with torch for memory and streams and our kernels in Triton. See `Device`."""

from typing import TYPE_CHECKING, Any

from edge_rag.runtime.devices import Found, Unavailable

if TYPE_CHECKING:
    from pathlib import Path

    from edge_rag.runtime.backends.cuda.plan import CudaPlanner
    from edge_rag.runtime.backends.engine import NativeEngine
    from edge_rag.runtime.checkpoint import Checkpoint
    from edge_rag.runtime.plan import Planner


def probe() -> Found:
    from edge_rag.runtime.backends.cuda import driver

    card = None if driver.emulation else driver.best_card()
    from importlib.metadata import version  # slow to import, and most machines never get this far

    libraries = f"torch {version('torch')}, triton {version('triton')}"
    if not card:
        return Found("Triton's interpreter, in place of a GPU", f"interpreter, {libraries}", automatic=False)
    if version("torch").endswith("+cpu"):
        raise Unavailable(f"This torch is built for the CPU alone. Install a CUDA build of it to use the {card.name}.")
    description = "{}, {:.1f} GB, compute capability {}.{}".format(card.name, card.memory_bytes / 1e9, *card.capability)
    return Found(description, f"{description}, driver {card.driver}, {libraries}", memory_bytes=card.memory_bytes)


def planner(
    checkpoint: "Checkpoint", *, draft: "Planner | None" = None, gpu_memory: int | None = None, **options: Any
) -> "CudaPlanner":
    from edge_rag.runtime.backends.cuda import planning

    def draft_bytes(context: int) -> int:
        return draft.resident(context).total_bytes if draft else 0

    return planning.planner(checkpoint, planning.card_room(gpu_memory), draft_bytes=draft_bytes, **options)


def load_engine(checkpoint: "Checkpoint", cache_folder: "Path", **options: Any) -> "NativeEngine":
    from edge_rag.runtime.backends.cuda import loading

    return loading.load_engine(checkpoint, cache_folder, **options)
