"""Safetensors in FP8: scaled by blocks, as DeepSeek-V3 is published, or a matrix at a time, as Ministral 3 is."""

import math
from dataclasses import replace

from edge_rag.runtime.checkpoint import views
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, unsupported
from edge_rag.runtime.tensors import StoredTensor, TensorType

FP8 = TensorType("F8_E4M3", -1, 1, 1)  # GGUF has no such type, and neither have the kernels
_WHOLE = 2**31, 2**31
_REMEDY = "Use the unquantized model, or a GGUF file."


def block_shape(settings: Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if config.json does not speak of FP8."""
    scheme = settings.values.get("quantization_config")
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "fp8":
        return None
    section = settings.section("quantization_config")
    section.expect("fmt", "e4m3")
    section.expect("activation_scheme", "dynamic", "static")
    if "weight_block_size" not in section:
        return _WHOLE
    sizes = section.get("weight_block_size", list)
    if len(sizes) != 2 or not all(type(size) is int and 0 < size < 2**31 for size in sizes):
        raise section.invalid("weight_block_size")
    return sizes[0], sizes[1]


def apply_scales(tensors: dict[str, StoredTensor], block: tuple[int, int] | None) -> None:
    """Replace each FP8 matrix and its scales by one tensor of floats."""
    for name, codes in [(name, tensor) for name, tensor in tensors.items() if tensor.type is FP8]:
        if not name.startswith("blk."):  # the embedding's and the head's rows are read singly, as they lie
            raise unsupported(codes.path, f"the tensor type {FP8.name} outside its layers", _REMEDY)
        scales = tensors.pop(f"{name}_scale_inv", None)
        tensors.pop(name.removesuffix("weight") + "activation_scale", None)  # ours are never rounded to FP8
        if scales and scales.shape == (1,):
            scales = replace(scales, shape=(1, 1))
        if block is None or scales is None or scales.type is FP8 or len(codes.shape) != 2:
            feature = f"the tensor type {FP8.name} without block scales, in {quoted(name)}"
            raise unsupported(codes.path, feature, _REMEDY)
        if scales.shape != tuple(math.ceil(size / step) for size, step in zip(codes.shape, block, strict=True)):
            raise damaged(scales.path, f"the scales of {quoted(name)} do not fit its blocks")
        tensors[name] = views.block_scaled(codes, scales, block)
