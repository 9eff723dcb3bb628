"""The native pager, with its slots in MLX's memory."""

from collections.abc import Sequence

from edge_rag.runtime.backends.mlx.matrices import Buffers, Weight, placed
from edge_rag.runtime.weights.disk import whole_pages
from edge_rag.runtime.weights.layout import group_of
from edge_rag.runtime.weights.pager import ReadingPager
from edge_rag.runtime.weights.readers import Slot
from edge_rag.runtime.weights.sources import Source


class MlxWeights(ReadingPager):
    """`views` has every weight but the experts. Work on a streamed layer's must finish before a sweep goes on."""

    def __init__(self, source: Source, layers: int, fixed: Sequence[str], shared: Sequence[Sequence[int]]) -> None:
        self.views: dict[str, Weight] = {}
        self._memory: dict[Slot, Buffers] = {}
        super().__init__(source, layers, fixed, shared)
        for name, tensor in source.layout.items():
            if slot := self._slot_of.get(group := group_of(name)):
                self.views[name] = self._memory[slot].weight(*placed(tensor, source.extents[group]))

    def close(self) -> None:
        super().close()
        self.views, self._memory = {}, {}

    def _slot(self, size: int) -> Slot:
        buffers = Buffers(1, whole_pages(size))
        slot = Slot(buffers.bytes[0])
        self._memory[slot] = buffers
        return slot
