"""The memory that the kernels need beside their operands."""

from edge_rag.runtime.backends.cuda.kernels.tiles import FEW_TOKENS, SPLIT_HEADS, UNPACKED_BYTES
from edge_rag.runtime.config import ModelConfig

ALIGNMENT = 256  # of each array in a workspace
LARGEST_EXPERT_TILE, MOST_SPLITS = 128, 64  # bounds on `Tiles.expert_product.tokens` and `Tiles.splits`
_SLACK = 1 << 16  # for alignment, and padding to whole tiles


def workspace_bytes(config: ModelConfig, tokens: int) -> int:
    """Enough for any one launcher, with up to so many tokens, whatever the tiles."""
    return max(_product_bytes(config, tokens), _attention_bytes(config, tokens), _expert_bytes(config, tokens)) + _SLACK


def _product_bytes(config: ModelConfig, tokens: int) -> int:
    widths = [config.width, config.feed_forward, config.heads * config.value_size]
    if latent := config.latent:
        widths += [latent.query_rank, config.heads * max(latent.key_size, latent.value_size, config.head_size)]
    if config.mixture:
        widths.append(config.mixture.shared_feed_forward)
    widest = max(widths)
    rows = 4 * tokens * (widest + 128)  # inputs and results as float16, or the inputs of a compressed head
    return rows + (min(UNPACKED_BYTES, 2 * widest * config.width) if tokens > FEW_TOKENS else 0)


def _attention_bytes(config: ModelConfig, tokens: int) -> int:
    splits = min(tokens, FEW_TOKENS) * min(SPLIT_HEADS, MOST_SPLITS * config.heads) * (config.value_size + 1)
    return 4 * max(splits, tokens * config.heads)


def _expert_bytes(config: ModelConfig, tokens: int) -> int:
    if not (mixture := config.mixture):
        return 0
    visits = tokens * mixture.used
    order = 4 * (visits + mixture.experts * LARGEST_EXPERT_TILE)
    return order + 4 * tokens * (config.width + 1) + 4 * visits * (config.width + 2 * mixture.feed_forward + 1)
