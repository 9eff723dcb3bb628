"""Writes a GGUF file of any size with random weights, about as fast as the disk takes it."""

import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers import llama_cpp_peer

Type = gguf.GGMLQuantizationType
Settings = dict[str, object]
Tensors = Mapping[str, tuple[tuple[int, ...], Type]]  # each one's shape in NumPy's order, and its type

_POOL_BLOCKS = 100_003  # a prime, so that rows which repeat its blocks still differ


def write_random_gguf(
    path: Path, architecture: str, settings: Mapping[str, object], tensors: Tensors, vocabulary: str
) -> None:
    """`settings` lack the architecture's prefix. `vocabulary` names one of llama.cpp's, such as "llama-bpe"."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, value_type)
    for key, field in gguf.GGUFReader(
        llama_cpp_peer.source_folder() / "models" / f"ggml-vocab-{vocabulary}.gguf"
    ).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)

    blocks = {name: math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0] for name, (shape, kind) in tensors.items()}
    sizes = {name: blocks[name] * gguf.GGML_QUANT_SIZES[kind][1] for name, (_, kind) in tensors.items()}
    if (free := shutil.disk_usage(path.parent).free) < sum(sizes.values()) + 2e9:
        raise SystemExit(f"{path} needs {sum(sizes.values()) / 1e9:.0f} GB, and only {free / 1e9:.0f} GB are free.")
    for name, (shape, kind) in tensors.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    random = np.random.default_rng(0)
    pools = {kind: _random_blocks(random, kind) for kind in dict.fromkeys(kind for _, kind in tensors.values())}
    with path.open("ab") as file:
        for name, (shape, kind) in tensors.items():
            file.write(bytes(-file.tell() % writer.data_alignment))
            if len(shape) == 1:  # a recurrent state must decay
                file.write(np.full(shape, -1 if name.endswith("ssm_a") else name.endswith("weight"), np.float32).data)
                continue
            left = blocks[name]
            while left:
                run = pools[kind][random.integers(_POOL_BLOCKS // 2) :][:left]
                file.write(run.data)
                left -= len(run)
        file.flush()
        os.fsync(file.fileno())


def _random_blocks(random: np.random.Generator, kind: Type) -> NDArray[np.uint8]:
    """Any bytes make a valid block if its F16 scales are sound. These give weights of about 0.02, centred on 0."""
    if kind in (Type.F32, Type.F16):
        return random.normal(0, 0.02, (_POOL_BLOCKS, 1)).astype("<f4" if kind == Type.F32 else "<f2").view(np.uint8)
    blocks = random.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Type.MXFP4:  # whose scale is an exponent
        blocks[:, 0] = 120
        return blocks
    scales = {Type.Q4_0: [4e-3], Type.Q8_0: [3e-4], Type.Q4_K: [8e-5, 6e-4], Type.Q6_K: [1.6e-5]}[kind]
    place = slice(-2, None) if kind == Type.Q6_K else slice(2 * len(scales))
    blocks[:, place] = np.array(scales, "<f2").view(np.uint8)
    return blocks
