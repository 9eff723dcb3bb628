"""What the back end takes beside the weights, in bytes. The planner and the allocations share these."""

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.cpu import backend as cpu_backend
from edge_rag.runtime.backends.cpu.head import HEAD_BATCH
from edge_rag.runtime.backends.cuda.kernels.sizes import ALIGNMENT, workspace_bytes
from edge_rag.runtime.backends.cuda.overflow_speed import MOST_CPU_TOKENS
from edge_rag.runtime.config import ModelConfig

# Allowances, which no card has yet confirmed.
CONTEXT_BYTES = 700_000_000  # on the card: CUDA's context, code and graphs, and the allocator's rounding
LIBRARY_BYTES = 1_200_000_000  # on the host: torch, Triton's compiler and the driver
HEADROOM_BYTES = 400_000_000  # of the card's free memory, which is left for what the context has yet to take

_ARRAYS = 64  # at most, in one layer


def kv_parts(config: ModelConfig, kv_type: str) -> list[int]:
    """A row's bytes in each of the cache's arrays: keys, values and, with 8 bits, the scales of each."""
    return (
        [config.head_size, config.value_size, 4, 4]
        if kv_type == "q8"
        else [2 * config.head_size, 2 * config.value_size]
    )


def kv_bytes(config: ModelConfig, context: int, kv_type: str) -> int:
    """With one layer to spare, since a layer's rows move when some are evicted."""
    return (config.layers + 1) * config.kv_heads * context * sum(kv_parts(config, kv_type))


def row_bytes(config: ModelConfig, batch: int) -> int:
    """For the results of one layer's operations, or of the head's."""
    row = 5 * config.width + 2 * (config.heads + config.kv_heads) * config.head_size + config.feed_forward
    if latent := config.latent:
        row += 2 * (latent.rank + latent.query_rank)
        row += config.heads * (2 * latent.rank + latent.key_size + latent.value_size)
    if mixture := config.mixture:
        row += 2 * (mixture.experts + mixture.used) + mixture.shared_feed_forward
    scores = config.heads * batch  # of a chunk, which is no longer than its repetition
    return 4 * (batch * row + scores + HEAD_BATCH * config.vocabulary) + _ARRAYS * ALIGNMENT


def scratch_bytes(config: ModelConfig, batch: int) -> int:
    rotations, table = 4 * batch * config.head_size, 12 * config.layers * config.kv_heads
    offsets = 8 * (config.layers + 1) * config.mixture.experts if config.mixture else 0
    return row_bytes(config, batch) + workspace_bytes(config, batch) + rotations + table + offsets


def host_scratch_bytes(config: ModelConfig, batch: int, context: int) -> int:
    """A pass's states, the CPU's own buffers for the overflow, and the scores by which rows are evicted."""
    scores = 16 * config.layers * config.kv_heads * context
    return 12 * batch * config.width + cpu_backend.scratch_bytes(config, 2 * MOST_CPU_TOKENS) + scores


def expert_groups(config: ModelConfig, layer: int) -> list[str]:
    assert config.mixture
    return [architecture.expert_prefix(layer, each).removesuffix(".") for each in range(config.mixture.experts)]
