"""What the back end can run, and the bytes that it takes. Memory is unified, so there is one budget.

MLX itself is not imported.
"""

from dataclasses import dataclass
from typing import Any

from edge_rag.runtime.backends.base import longest_pass
from edge_rag.runtime.backends.loading import Planning, check_operations
from edge_rag.runtime.backends.mlx.layout import Precision, arc_forms, mlx_layout
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.graph import COMMON_OPERATIONS, Graph, layer_group
from edge_rag.runtime.head.dense import HEAD_BATCH
from edge_rag.runtime.kv.bounded import parted_ring_bytes, ring_rows, snapshot_rows
from edge_rag.runtime.kv.cache import kv_part_bytes
from edge_rag.runtime.plan import BATCH, GPU_BATCHES, Costs, Plan, Planner
from edge_rag.runtime.weights.disk import PAGE
from edge_rag.runtime.weights.expert_slots import OBJECT_BYTES
from edge_rag.runtime.weights.layout import group_sizes

OPERATIONS = COMMON_OPERATIONS

# MLX's libraries and the readers' threads. The first is measured. The second, with Metal's kernels, is an allowance.
CPU_BUILD_BYTES = 25_000_000
METAL_BYTES = 200_000_000
FEW_TOKENS = 8  # the most that Metal's attention kernel for decoding takes
SCORE_FLOATS = 1 << 20  # attention scores that are written out at once
_METAL_PAGE = 16 << 10  # which each array is rounded up to
_COPIES = 4  # of each value, as it is converted, scaled and rearranged


@dataclass(frozen=True)
class Hardware:
    precision: Precision
    library_bytes: int
    working_set: int | None = None  # the most that Metal should be given


def planner(checkpoint: Checkpoint, hardware: Hardware, **options: Any) -> Planner:
    check_operations(checkpoint, "MLX", OPERATIONS)
    job, graph, head_bytes = Planning(checkpoint, **options), checkpoint.graph, None
    layout, parts = mlx_layout(checkpoint, job.quantize, hardware.precision), kv_part_bytes(graph.kv, job.kv_type)
    if job.head_bytes is not None:
        forms = arc_forms(graph.vocabulary, graph.width, hardware.precision)
        head_bytes = sum(form.size for form in forms) + 4 * (forms[1].shape[1] + 1) * graph.width
    one_layer = group_sizes(layout)[layer_group(0)]
    windows = parted_ring_bytes(graph, ring_rows(graph, BATCH) + snapshot_rows(graph), job.kv_type)

    def kv_bytes(context: int) -> int:
        return len(graph.full_layers) * graph.kv.heads * (context * sum(parts) + len(parts) * _METAL_PAGE) + windows

    def scratch_bytes(context: int, tokens: int) -> int:
        running = _device_scratch_bytes(graph, context, tokens) + _host_scratch_bytes(graph, tokens)
        # A compressed head is held twice while it is rearranged, before the cache or any layer has its memory.
        return max(running, (job.head_bytes or 0) - kv_bytes(context) - one_layer) + hardware.library_bytes

    return Planner(
        graph, Costs(layout, head_bytes, kv_bytes, scratch_bytes, most_bytes=hardware.working_set), job.draft
    )


def device_bytes(graph: Graph, plan: Plan, hardware: Hardware) -> int:
    """The part of a plan that is in MLX's arrays."""
    host = _host_scratch_bytes(graph, plan.context) + hardware.library_bytes
    return plan.total_bytes - min(host, plan.scratch_bytes) - plan.draft_bytes


def _device_scratch_bytes(graph: Graph, context: int, pass_tokens: int) -> int:
    """An upper bound on MLX's other arrays. Metal keeps all of a batch's until it is done, so none counts as reused."""
    pass_tokens = min(pass_tokens, longest_pass(graph) or pass_tokens)
    row, for_pass, padding = _COPIES * graph.layer_floats, 3 * graph.width + graph.layer_embedding, 0
    if moe := graph.moe:
        row += 6 * moe.feed_forward + 4 * graph.width
        for_pass += 4 * graph.width + 10 * moe.experts
        for_pass += 2 * graph.width * max(len(layer.ending) for layer in graph.layers)
        padding = PAGE * len(graph.moe_layers) * moe.experts
    # A layer's keys and values are copied when they grow, and widened where attention is not fused.
    seen = ((op.window + BATCH if op.window else context, op.state) for op in graph.attentions)
    cached = 3 * max(rows * kv.heads * (kv.key_size + kv.value_size) for rows, kv in seen)
    scores = 4 * max(SCORE_FLOATS, graph.heads * context)
    logits = 5 * FEW_TOKENS * graph.vocabulary
    # Scoring repeats a chunk of at most a seventh of the context, after a short request.
    scored = min(GPU_BATCHES[-1], context // 7 + 64)
    work = min(BATCH, max(pass_tokens, scored)) * row + cached + scores
    return 4 * (max(work, logits) + max(pass_tokens, scored) * for_pass) + padding


def _host_scratch_bytes(graph: Graph, pass_tokens: int) -> int:
    """The logits that a caller gets, a pass's states, and the objects that name experts."""
    experts = len(graph.moe_layers) * graph.moe.experts if graph.moe else 0
    states = min(pass_tokens, longest_pass(graph) or pass_tokens) * graph.embedded_width
    return 4 * ((HEAD_BATCH + FEW_TOKENS) * graph.vocabulary + states) + OBJECT_BYTES * experts
