"""Cuts the tensors that files keep fused or stacked into the plain matrices of a graph.

A tensor that is absent is passed over: what is then missing is named when they are matched.
"""

from dataclasses import replace
from itertools import accumulate

from edge_rag.runtime.checkpoint import views
from edge_rag.runtime.checkpoint.settings import damaged, quoted
from edge_rag.runtime.graph import Graph, Moe, Shape, expert_group, layer_group
from edge_rag.runtime.tensors import StoredTensor

Tensors = dict[str, StoredTensor]

_FUSED = {
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "ffn_gate_up_shexp.weight": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
}


def split_tensors(graph: Graph, tensors: Tensors) -> None:
    for index, layer in enumerate(graph.layers):
        prefix = f"{layer_group(index)}."
        shapes = {prefix + name: shape for name, shape in layer.weights}
        for name, parts in _FUSED.items():
            _split_fused(tensors, prefix + name, [prefix + part for part in parts], shapes)
        if layer.experts:
            _split_experts(tensors, index, layer.experts.moe, graph.width)


def take(tensors: Tensors, name: str, *shapes: Shape) -> StoredTensor | None:
    tensor = tensors.pop(name, None)
    if tensor and tensor.shape not in shapes:
        reason = f"the tensor {quoted(name)} has the shape {tensor.shape}, but its settings call for {shapes[0]}"
        raise damaged(tensor.path, reason)
    return tensor


def put(tensors: Tensors, name: str, tensor: StoredTensor) -> None:
    if tensors.setdefault(name, tensor) is not tensor:
        raise damaged(tensor.path, f"the tensor {quoted(name)} occurs twice")


def cut(tensors: Tensors, name: str, parts: dict[str, int], columns: int) -> None:
    """A matrix into parts with so many rows each."""
    if whole := take(tensors, name, (sum(parts.values()), columns)):
        for (part, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True):
            put(tensors, part, views.row_range(whole, end - rows, rows))


def cut_gate_and_up(tensors: Tensors, layers: int, inner: int, width: int) -> None:
    """For files that keep both under the name of the second."""
    for group in map(layer_group, range(layers)):
        cut(tensors, f"{group}.ffn_up.weight", {f"{group}.ffn_{part}.weight": inner for part in ("gate", "up")}, width)


def shift_norms(tensors: Tensors, but: str | None = None) -> None:
    """For families whose safetensors have each norm's weight less 1."""
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and not (but and name.endswith(but)):
            tensors[name] = views.computed(tensor, lambda weights: weights + 1)


def _split_fused(tensors: Tensors, name: str, parts: list[str], shapes: dict[str, Shape]) -> None:
    """The parts' rows lie one after another."""
    if name not in tensors or not tensors[name].verbatim or not all(part in shapes for part in parts):
        return
    fused = take(tensors, name, (sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:]))
    assert fused
    offset, stride = fused.offset, fused.rows * fused.row_bytes // fused.shape[0]
    for part in parts:
        put(tensors, part, replace(fused, offset=offset, shape=shapes[part]))
        offset += shapes[part][0] * stride


def _split_experts(tensors: Tensors, layer: int, moe: Moe, width: int) -> None:
    inner = moe.feed_forward
    for parts, rows, columns in (
        (["gate", "up"], inner, width),
        (["gate"], inner, width),
        (["up"], inner, width),
        (["down"], width, inner),
    ):
        name = f"{layer_group(layer)}.ffn_{'_'.join(parts)}_exps.weight"
        if stack := take(tensors, name, (moe.experts, len(parts) * rows, columns)):
            for index in range(moe.experts * len(parts)):
                expert, part = divmod(index, len(parts))
                matrix = views.row_range(stack, index * rows, rows)
                put(tensors, f"{expert_group(layer, expert)}.ffn_{parts[part]}.weight", matrix)
        if (
            moe.biases
            and len(parts) == 1
            and (stack := take(tensors, name.replace("weight", "bias"), (moe.experts, rows)))
        ):
            for expert in range(moe.experts):
                bias = replace(views.row_range(stack, expert, 1), shape=(rows,))
                put(tensors, f"{expert_group(layer, expert)}.ffn_{parts[0]}.bias", bias)
