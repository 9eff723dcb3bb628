"""Where packed weights come from when they are not mapped: the packed file, or the GGUF file itself."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.tensors import StoredTensor, widened
from edge_rag.runtime.weights.disk import PAGE, DiskFile, whole_pages
from edge_rag.runtime.weights.layout import ROW_MULTIPLE, Layout, group_extents, group_of
from edge_rag.runtime.weights.memory import LARGE_PAGE, allocate
from edge_rag.runtime.weights.pack_file import Pack, pieces

Bytes = NDArray[np.uint8]
Read = Callable[[], None]

STAGED_BYTES = 2 * LARGE_PAGE - PAGE  # of a GGUF file at a time; a read may start up to a page early


class Source:
    """A group is a layer, an expert or another run of tensors: see `group_of`. Any thread may read."""

    def __init__(self, layout: Layout, files: list[DiskFile]) -> None:
        self.layout = layout
        self.extents = group_extents(layout)
        self.bytes_read = 0
        self._files = files
        self._count_lock = threading.Lock()
        for file in files:
            file.bypass_cache()

    def reads(self, group: str, buffer: Bytes) -> Iterator[Read]:
        """Reads that together put a group at the start of `buffer`, which is whole pages. They may run in any order."""
        raise NotImplementedError

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _count(self, size: int) -> None:
        with self._count_lock:
            self.bytes_read += size


class PackSource(Source):
    def __init__(self, layout: Layout, pack: Pack) -> None:
        super().__init__(layout, [pack.file])
        self._pack = pack

    def reads(self, group: str, buffer: Bytes) -> Iterator[Read]:
        extent = self.extents[group]
        for piece in pieces(extent):
            yield partial(self._read, piece, buffer[piece.start - extent.start :][: whole_pages(len(piece))])

    def _read(self, piece: range, place: Bytes) -> None:
        self._pack.file.read(piece.start, place, len(piece))
        self._pack.check(piece, place)
        self._count(len(piece))


class GgufSource(Source):
    """Each reading thread stages some rows, and rearranges them as the kernels want them."""

    def __init__(self, layout: Layout, checkpoint: Checkpoint) -> None:
        self._by_path = {path: DiskFile(path) for path in checkpoint.files}
        super().__init__(layout, list(self._by_path.values()))
        self._tensors = checkpoint.tensors
        self._staging_bytes = staging_bytes(checkpoint)
        self._threads = threading.local()
        self._names: dict[str, list[str]] = {}
        for name in layout:
            self._names.setdefault(group_of(name), []).append(name)

    def reads(self, group: str, buffer: Bytes) -> Iterator[Read]:
        for name in self._names[group]:
            tensor, packed = self._tensors[name], self.layout[name]
            place = buffer[packed.offset - self.extents[group].start :][: packed.size]
            if len(tensor.shape) == 1:
                yield partial(self._read_vector, tensor, place)
                continue
            step = max(STAGED_BYTES // tensor.row_bytes // ROW_MULTIPLE, 1) * ROW_MULTIPLE
            step_bytes = _engine.packed_bytes(packed.type, step, tensor.shape[1])
            for index, start in enumerate(range(0, tensor.rows, step)):
                rows = range(tensor.rows)[start : start + step]
                yield partial(self._read_rows, tensor, rows, packed.type, place[index * step_bytes :][:step_bytes])

    def _read_rows(self, tensor: StoredTensor, rows: range, kind: str, place: Bytes) -> None:
        stored = self._staged(tensor, rows)
        self._threads.machine.pack(tensor.type.name, kind, tensor.shape[-1], stored, place)

    def _read_vector(self, tensor: StoredTensor, place: Bytes) -> None:
        place.view(np.float32)[:] = widened(tensor.type.name, self._staged(tensor, range(1)))[0]

    def _staged(self, tensor: StoredTensor, rows: range) -> Bytes:
        own = self._threads
        if not hasattr(own, "staging"):
            own.staging, own.machine = allocate(self._staging_bytes, large_pages=True), start_machine(1)
        if not tensor.verbatim:
            self._count(len(rows) * tensor.row_bytes)
            return tensor.read_rows(rows.start, rows.stop)
        offset, size = tensor.offset + rows.start * tensor.row_bytes, len(rows) * tensor.row_bytes
        lead = offset % PAGE
        staging: Bytes = own.staging[: whole_pages(lead + size)]
        self._by_path[tensor.path].read(offset - lead, staging, lead + size)
        self._count(size)
        stored = staging[lead : lead + size].reshape(len(rows), tensor.row_bytes)
        return stored.copy() if lead % 4 else stored  # the kernels want whole words


def staging_bytes(checkpoint: Checkpoint) -> int:
    """What each thread that reads a GGUF file holds."""
    widest = max(tensor.row_bytes for tensor in checkpoint.tensors.values())
    return whole_pages(max(STAGED_BYTES, ROW_MULTIPLE * widest) + PAGE)
