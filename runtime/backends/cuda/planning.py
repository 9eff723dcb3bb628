"""Gives the planner this machine's facts. It imports no torch, whose memory a plan for the CPU would not allow for."""

from collections.abc import Callable

from edge_rag.runtime.backends.cuda import driver, sizes
from edge_rag.runtime.backends.cuda.plan import CudaPlanner
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.plan import THREAD_BYTES
from edge_rag.runtime.weights.layout import plan_layout
from edge_rag.runtime.weights.readers import READERS
from edge_rag.runtime.weights.sources import staging_bytes


def card_room(gpu_memory: int | None) -> int:
    """What tensors may take."""
    free = driver.emulation.mem_get_info(0)[0] if driver.emulation else driver.free_bytes(driver.best_card().index)
    free -= sizes.HEADROOM_BYTES
    return free if gpu_memory is None else min(free, gpu_memory - sizes.CONTEXT_BYTES)


def planner(
    checkpoint: Checkpoint,
    room: int,
    *,
    quantize: str,
    kv_type: str,
    threads: int,
    head_bytes: int | None,
    draft_bytes: Callable[[int], int],
) -> CudaPlanner:
    staging = READERS * staging_bytes(checkpoint) if checkpoint.format == "gguf" else 0
    return CudaPlanner(
        checkpoint.config,
        plan_layout(checkpoint, quantize),
        room,
        kv_type=kv_type,
        head_bytes=head_bytes,
        reading_bytes=staging + threads * THREAD_BYTES,
        draft_bytes=draft_bytes,
    )
