"""Which type each tensor is packed in, and where it lies in the packed file."""

import re
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.graph import LAYER_EMBEDDING, ROUTER, Graph
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.disk import PAGE, whole_pages

LINE = 64
ROW_MULTIPLE = 64  # the kernels pad a matrix to this, so only a tensor's last piece may have fewer

# These lose the most to rounding, so `q4` gives them five bits.
SENSITIVE = (
    "attn_v.weight",
    "attn_kv_a.weight",
    "attn_k_rope.weight",
    "attn_v_b.weight",
    "ffn_down.weight",
    "ffn_down_shexp.weight",
    "attn_qkv.weight",
    "ssm_out.weight",
    "per_layer_model_proj.weight",
)
# These are small, and are never rounded: that would send tokens to other experts, or change how long a state lasts.
EXACT = (ROUTER, "ffn_gate_inp_shexp.weight", "ssm_alpha.weight", "ssm_beta.weight")


@dataclass(frozen=True)
class PackedTensor:
    type: str  # vectors are plain F32
    shape: tuple[int, ...]
    offset: int
    size: int


Layout = dict[str, PackedTensor]

_planned: WeakKeyDictionary[Checkpoint, dict[str, Layout]] = WeakKeyDictionary()


def effective_quantization(checkpoint: Checkpoint, quantize: str) -> str:
    """A GGUF file keeps the types that it has."""
    return quantize if checkpoint.format == "safetensors" else "none"


def plan_layout(checkpoint: Checkpoint, quantize: str) -> Layout:
    """The tensors in the order that a token meets them, after a page of header. Each group starts on a page.

    It is worked out once for a checkpoint, and shared: do not change it.
    """
    known, quantize = _planned.setdefault(checkpoint, {}), effective_quantization(checkpoint, quantize)
    if quantize not in known:
        known[quantize] = _lay_out(checkpoint, quantize)
    return known[quantize]


def _lay_out(checkpoint: Checkpoint, quantize: str) -> Layout:
    layout: Layout = {}
    offset, previous_group = PAGE, ""
    for name, tensor in checkpoint.tensors.items():
        if name == LAYER_EMBEDDING:
            continue
        group = group_of(name)
        offset += -offset % (LINE if group == previous_group else PAGE)
        if len(tensor.shape) == 1:
            kind, size = "F32", 4 * tensor.shape[0]
        else:
            kind = _packed_type(name, tensor, quantize, is_head=name == checkpoint.graph.head_weight)
            size = _engine.packed_bytes(kind, *tensor.shape)
        layout[name] = PackedTensor(kind, tensor.shape, offset, size)
        offset, previous_group = offset + size, group
    return layout


def group_of(name: str) -> str:
    """Tensors are read a group at a time: a layer ("blk.3"), an expert ("blk.3.exp.7"), the head and so on."""
    return name.rsplit(".", 2)[0]


def fixed_groups(graph: Graph, dense_head: bool) -> list[str]:
    """Those that every pass uses after the layers."""
    return [group_of(name) for name in (*dict(graph.final.weights), *[graph.head_weight] * dense_head)]


def is_expert(group: str) -> bool:
    return ".exp." in group


def group_extents(layout: Layout) -> dict[str, range]:
    """Each group's bytes in the packed file."""
    extents: dict[str, range] = {}
    for name, tensor in layout.items():
        group = group_of(name)
        extents[group] = range(extents[group].start if group in extents else tensor.offset, tensor.offset + tensor.size)
    return extents


def group_sizes(layout: Layout) -> dict[str, int]:
    """What each takes in memory."""
    return {group: whole_pages(len(extent)) for group, extent in group_extents(layout).items()}


def experts_alike(layout: Layout) -> bool:
    """Whether all of each layer's experts are in the types of its first."""
    return all(tensor.type == layout[re.sub(r"\.exp\.\d+", ".exp.0", name)].type for name, tensor in layout.items())


def file_size(layout: Layout) -> int:
    return max(tensor.offset + tensor.size for tensor in layout.values())


def _packed_type(name: str, tensor: StoredTensor, quantize: str, is_head: bool) -> str:
    if quantize == "none" or name.endswith(EXACT) or tensor.type.block_values > 1:
        choices = []
    elif quantize == "q8":
        choices = ["Q8_0"]
    elif is_head:
        choices = ["Q6_K", "Q8_0"]
    else:
        choices = ["Q5_K" if name.endswith(SENSITIVE) else "Q4_K", "Q5_0"]
    return next((kind for kind in choices if tensor.shape[1] % TENSOR_TYPES[kind].block_values == 0), tensor.type.name)
