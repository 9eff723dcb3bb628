"""What the back end can run, and the bytes that it takes beside the weights.

The planner and the allocations share these. It imports no torch, whose memory a plan for the CPU would not allow for.
"""

from typing import Any

from edge_rag.runtime.backends.cpu.backend import scratch_bytes as cpu_scratch_bytes
from edge_rag.runtime.backends.cuda import driver
from edge_rag.runtime.backends.cuda.kernels.sizes import ALIGNMENT, workspace_bytes
from edge_rag.runtime.backends.cuda.overflow_speed import MOST_CPU_TOKENS
from edge_rag.runtime.backends.loading import Planning, check_operations
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import Unsupported
from edge_rag.runtime.graph import COMMON_OPERATIONS, Graph
from edge_rag.runtime.head.dense import HEAD_BATCH
from edge_rag.runtime.kv.bounded import LONGEST_SHARED_PASS, parted_ring_bytes, ring_rows, snapshot_rows
from edge_rag.runtime.kv.cache import kv_part_bytes
from edge_rag.runtime.plan import Costs, Gpu, Planner
from edge_rag.runtime.weights.disk import whole_pages
from edge_rag.runtime.weights.layout import experts_alike, plan_layout

OPERATIONS = COMMON_OPERATIONS

# Allowances, which no card has yet confirmed.
CONTEXT_BYTES = 700_000_000  # on the card: CUDA's context, code and graphs, and the allocator's rounding
LIBRARY_BYTES = 1_200_000_000  # on the host: torch, Triton's compiler and the driver
HEADROOM_BYTES = 400_000_000  # of the card's free memory, which is left for what the context has yet to take

_ARRAYS = 64  # at most, in one layer


def planner(checkpoint: Checkpoint, **options: Any) -> Planner:
    check_operations(checkpoint, "CUDA", OPERATIONS)
    job, graph = Planning(checkpoint, **options), checkpoint.graph
    if not experts_alike(layout := plan_layout(checkpoint, job.quantize)):
        raise Unsupported("This model's experts are stored in different types. Use --quantize q4 or --device cpu.")
    fixed = job.thread_bytes + (job.head_bytes or 0)  # a compressed head is on the host until all is loaded
    fixed += parted_ring_bytes(graph, snapshot_rows(graph), job.kv_type)
    rings = parted_ring_bytes(graph, ring_rows(graph, LONGEST_SHARED_PASS), job.kv_type)

    def host_scratch_bytes(context: int, batch: int) -> int:
        """A pass's states, the CPU's own buffers for the overflow, and the scores by which rows are evicted."""
        scores = 16 * len(graph.layers) * graph.kv.heads * context
        states = 12 * pass_tokens(graph, batch) * graph.embedded_width
        return states + cpu_scratch_bytes(graph, 2 * MOST_CPU_TOKENS) + scores + fixed

    # With one layer to spare, since a layer's rows move when some are evicted.
    token_bytes = (len(graph.full_layers) + 1) * graph.kv.heads * sum(kv_part_bytes(graph.kv, job.kv_type))
    costs = Costs(
        layout,
        job.head_bytes and whole_pages(job.head_bytes),
        kv_bytes=lambda context: context * token_bytes + rings,
        scratch_bytes=lambda context, batch: _scratch_bytes(graph, pass_tokens(graph, batch)),
        gpu=Gpu(card_room(job.gpu_memory), CONTEXT_BYTES, LIBRARY_BYTES, host_scratch_bytes),
    )
    return Planner(graph, costs, job.draft)


def card_room(gpu_memory: int | None) -> int:
    """What tensors may take."""
    free = driver.emulation.mem_get_info(0)[0] if driver.emulation else driver.free_bytes(driver.best_card().index)
    free -= HEADROOM_BYTES
    return free if gpu_memory is None else min(free, gpu_memory - CONTEXT_BYTES)


def pass_tokens(graph: Graph, batch: int) -> int:
    """The most in a pass, for a plan's `batch`. A ring must hold them all, besides its window."""
    return min(batch, LONGEST_SHARED_PASS) if graph.window else batch


def row_bytes(graph: Graph, batch: int) -> int:
    """For the results of one layer's operations, or of the head's."""
    row = graph.layer_floats + (graph.moe.experts + 2 * graph.moe.used if graph.moe else 0)
    scores = graph.heads * batch  # of a chunk, which is no longer than its repetition
    return 4 * (batch * row + scores + HEAD_BATCH * graph.vocabulary) + _ARRAYS * ALIGNMENT


def _scratch_bytes(graph: Graph, batch: int) -> int:
    rotations = 4 * batch * sum(rope.size for rope in graph.ropes)
    embedded = 4 * batch * graph.embedded_width * bool(graph.layer_embedding)
    table = 12 * sum(op.state.heads for op in graph.attentions)
    offsets = 8 * (len(graph.layers) + 1) * graph.moe.experts if graph.moe else 0
    return row_bytes(graph, batch) + workspace_bytes(graph, batch) + rotations + embedded + table + offsets
