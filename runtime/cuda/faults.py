"""What the CUDA back end raises, besides the runtime's own faults."""

from edge_rag.runtime.errors import ModelFault


class CardFull(ModelFault):
    def __init__(self) -> None:
        super().__init__(
            "The GPU ran out of memory. Close other programs that use it, lower --gpu-memory so that more is left "
            "free, lower --context, or use --device cpu."
        )
