"""What the CUDA back end raises, besides the runtime's own faults."""

from edge_rag.runtime.devices import DeviceFull, Unsupported


class CardTooSmall(DeviceFull, Unsupported):
    """No plan fits."""


class CardFull(DeviceFull):
    def __init__(self) -> None:
        super().__init__(
            "The GPU ran out of memory. Close other programs that use it, lower --gpu-memory so that more is left "
            "free, lower --context, or use --device cpu."
        )
