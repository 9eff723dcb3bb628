"""The CPU, on our own kernels: a `Device`."""

from pathlib import Path
from typing import Any

from edge_rag.runtime.backends import loading
from edge_rag.runtime.backends.cpu.backend import CpuBackend, scratch_bytes
from edge_rag.runtime.backends.cpu.kv_cache import kv_bytes
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.graph import COMMON_OPERATIONS
from edge_rag.runtime.plan import Costs, Planner
from edge_rag.runtime.weights.layout import plan_layout
from edge_rag.runtime.weights.memory import LARGE_PAGE

OPERATIONS = COMMON_OPERATIONS | {
    *("delta_rule", "gate with silu", "gate with sigmoid", "attend with query_rope"),
    *("attend with sinks", "experts with biases", "experts with clamped", loading.MXFP4),
}


def check_shape(checkpoint: Checkpoint) -> None:
    """Raises UnsupportedModel unless the kernels can run it."""
    loading.check_operations(checkpoint, "CPU", OPERATIONS)
    loading.check_shape(checkpoint)


def planner(checkpoint: Checkpoint, **options: Any) -> Planner:
    job, graph = loading.Planning(checkpoint, **options), checkpoint.graph
    fixed = job.thread_bytes + 4 * LARGE_PAGE  # a map takes in whole large pages at the edges of what is used
    costs = Costs(
        plan_layout(checkpoint, job.quantize),
        job.head_bytes,
        kv_bytes=lambda context: kv_bytes(graph, context, job.kv_type),
        scratch_bytes=lambda context, tokens: scratch_bytes(graph, tokens) + fixed,
    )
    return Planner(graph, costs, job.draft)


def load_engine(checkpoint: Checkpoint, cache_folder: Path, **options: Any) -> NativeEngine:
    loading.check_operations(checkpoint, "CPU", OPERATIONS)
    with (job := loading.Loading(checkpoint, cache_folder, **options)).resources:
        return NativeEngine(CpuBackend(job))
