"""The header of one safetensors file: 8 bytes of length, then JSON that places each tensor in what follows."""

from pathlib import Path

from edge_rag.runtime.checkpoint.fp8 import FP8
from edge_rag.runtime.checkpoint.layout import check_extents
from edge_rag.runtime.checkpoint.settings import (
    LARGEST_HEADER,
    Settings,
    damaged,
    quoted,
    require_file,
    truncated,
    unsupported,
)
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.tensors import BYTES, TENSOR_TYPES, StoredTensor

_TYPES = {FP8.name: FP8, BYTES.name: BYTES} | {name: TENSOR_TYPES[name] for name in ("F32", "F16", "BF16")}


def read_header(path: Path) -> tuple[dict[str, StoredTensor], bytes]:
    """The tensors under their own names, and the header's bytes."""
    with require_file(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > LARGEST_HEADER or file.peek(1)[:1] != b"{":
            raise ModelFault(f"{path} is not a safetensors file (perhaps a Git LFS pointer). Download it again.")
        if 8 + length > path.stat().st_size:
            raise truncated(path)
        data = file.read(length)
    header = Settings.parse(path, data)
    tensors = {
        name: _stored(name, header.section(name), 8 + length) for name in header.values if name != "__metadata__"
    }
    check_extents(path, tensors.values())
    return tensors, data


def _stored(name: str, entry: Settings, data_start: int) -> StoredTensor:
    kind, shape, extent = entry.get("dtype", str), entry.get("shape", list), entry.get("data_offsets", list)
    if kind not in _TYPES:
        raise unsupported(entry.path, f"the tensor type {quoted(kind)}", "Use the unquantized model, or a GGUF file.")
    numbers_are_sound = all(type(number) is int and 0 <= number < 2**63 for number in shape + extent)
    if numbers_are_sound and len(extent) == 2 and len(shape) <= 8:
        tensor = StoredTensor(entry.path, data_start + extent[0], _TYPES[kind], tuple(shape) or (1,))
        if tensor.rows * tensor.row_bytes == extent[1] - extent[0]:
            return tensor
    raise damaged(entry.path, f"the shape of {quoted(name)} does not match its place in the file")
