"""The memory that the kernels need beside their operands."""

from edge_rag.runtime.backends.cuda.kernels.tiles import FEW_TOKENS, SPLIT_HEADS, UNPACKED_BYTES
from edge_rag.runtime.graph import Graph

ALIGNMENT = 256  # of each array in a workspace
LARGEST_EXPERT_TILE, MOST_SPLITS = 128, 64  # bounds on `Tiles.expert_product.tokens` and `Tiles.splits`
_SLACK = 1 << 16  # for alignment, and padding to whole tiles


def workspace_bytes(graph: Graph, tokens: int) -> int:
    """Enough for any one launcher, with up to so many tokens, whatever the tiles."""
    return max(_product_bytes(graph, tokens), _attention_bytes(graph, tokens), _expert_bytes(graph, tokens)) + _SLACK


def _product_bytes(graph: Graph, tokens: int) -> int:
    rows = 4 * tokens * (graph.widest_value + 128)  # inputs and results as float16, or the inputs of a compressed head
    return rows + (min(UNPACKED_BYTES, 2 * graph.widest_value * graph.width) if tokens > FEW_TOKENS else 0)


def _attention_bytes(graph: Graph, tokens: int) -> int:
    value_size = max(op.state.value_size for op in graph.attentions)
    splits = min(tokens, FEW_TOKENS) * min(SPLIT_HEADS, MOST_SPLITS * graph.heads) * (value_size + 1)
    return 4 * max(splits, tokens * graph.heads)


def _expert_bytes(graph: Graph, tokens: int) -> int:
    if not (moe := graph.moe):
        return 0
    visits = tokens * moe.used
    order = 4 * (visits + moe.experts * LARGEST_EXPERT_TILE)
    return order + 4 * tokens * (graph.width + 1) + 4 * visits * (graph.width + 2 * moe.feed_forward + 1)
