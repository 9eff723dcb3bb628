"""Cuts the tensors that files keep fused or stacked into the plain matrices that the architectures use."""

from dataclasses import replace

from edge_rag.runtime.checkpoint import views
from edge_rag.runtime.checkpoint.settings import damaged, quoted
from edge_rag.runtime.config import Latent, Mixture, ModelConfig
from edge_rag.runtime.tensors import StoredTensor

Tensors = dict[str, StoredTensor]


def split_tensors(config: ModelConfig, tensors: Tensors) -> None:
    """A tensor that is absent is passed over: `match_tensors` names what is then missing."""
    _split_qkv(config, tensors)
    if config.latent:
        for name in [name for name in tensors if name.endswith(".attn_kv_a_mqa.weight")]:
            _split_latent(config, config.latent, tensors, name.removesuffix("attn_kv_a_mqa.weight"))
    if config.mixture:
        for layer in config.mixture.layers:
            _split_experts(config.width, config.mixture, tensors, f"blk.{layer}.")


def drop_layers(tensors: Tensors, first: int, count: int) -> None:
    """For the layers that predict further tokens (MTP), which are no part of the model's own results."""
    for name in list(tensors):
        kind, _, rest = name.partition(".")
        index = rest.partition(".")[0]
        if kind == "blk" and index.isdecimal() and len(index) < 10 and first <= int(index) < first + count:
            del tensors[name]


def _take(tensors: Tensors, name: str, *shapes: tuple[int, ...]) -> StoredTensor | None:
    tensor = tensors.pop(name, None)
    if tensor and tensor.shape not in shapes:
        reason = f"the tensor {quoted(name)} has the shape {tensor.shape}, but its settings call for {shapes[0]}"
        raise damaged(tensor.path, reason)
    return tensor


def _put(tensors: Tensors, name: str, tensor: StoredTensor) -> None:
    if tensors.setdefault(name, tensor) is not tensor:
        raise damaged(tensor.path, f"the tensor {quoted(name)} occurs twice")


def _split_qkv(config: ModelConfig, tensors: Tensors) -> None:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for name in [name for name in tensors if ".attn_qkv." in name and tensors[name].verbatim]:
        fused = tensors.pop(name)
        if fused.shape[0] != queries + 2 * keys:
            raise damaged(fused.path, f"the tensor {quoted(name)} cannot have the shape {fused.shape}")
        stride = fused.rows * fused.row_bytes // fused.shape[0]
        for letter, start, rows in ("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys):
            part = replace(fused, offset=fused.offset + start * stride, shape=(rows, *fused.shape[1:]))
            _put(tensors, name.replace("qkv", letter), part)


def _split_latent(config: ModelConfig, latent: Latent, tensors: Tensors, prefix: str) -> None:
    heads, rank, plain, rotated, value = config.heads, latent.rank, latent.key_size, config.head_size, latent.value_size

    def take(name: str, *shapes: tuple[int, ...]) -> StoredTensor | None:
        return _take(tensors, f"{prefix}{name}.weight", *shapes)

    parts = {}
    query_shape = (heads * (plain + rotated), latent.query_rank or config.width)
    if queries := take("attn_q_b" if latent.query_rank else "attn_q", query_shape):
        parts["attn_q_plain"] = views.part_of_each_head(queries, heads, 0, plain)
        parts["attn_q_rope"] = views.part_of_each_head(queries, heads, plain, rotated)
    if compressor := take("attn_kv_a_mqa", (rank + rotated, config.width)):
        parts["attn_kv_a"] = views.row_range(compressor, 0, rank)
        parts["attn_k_rope"] = views.row_range(compressor, rank, rotated)
    if expander := take("attn_kv_b", (heads * (plain + value), rank)):
        parts["attn_k_b"] = views.each_head_transposed(views.part_of_each_head(expander, heads, 0, plain), heads)
        parts["attn_v_b"] = views.part_of_each_head(expander, heads, plain, value)
    # Newer GGUF files have those two ready made, and some have both forms.
    for name, rows, columns in ("attn_k_b", rank, plain), ("attn_v_b", value, rank):
        if ready := take(name, (heads, rows, columns), (heads * rows, columns)):
            parts[name] = views.row_range(ready, 0, heads * rows)
    for name, part in parts.items():
        _put(tensors, f"{prefix}{name}.weight", part)


def _split_experts(width: int, mixture: Mixture, tensors: Tensors, prefix: str) -> None:
    inner = mixture.feed_forward
    for parts, rows, columns in (
        (["gate", "up"], inner, width),
        (["gate"], inner, width),
        (["up"], inner, width),
        (["down"], width, inner),
    ):
        name = f"{prefix}ffn_{'_'.join(parts)}_exps.weight"
        if stack := _take(tensors, name, (mixture.experts, len(parts) * rows, columns)):
            for index in range(mixture.experts * len(parts)):
                expert, part = divmod(index, len(parts))
                matrix = views.row_range(stack, index * rows, rows)
                _put(tensors, f"{prefix}exp.{expert}.ffn_{parts[part]}.weight", matrix)
