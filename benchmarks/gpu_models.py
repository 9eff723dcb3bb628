"""Models of real shapes whose random weights are made in memory, about as fast as it can be filled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.layout import expected_shapes
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.layout import Layout, group_of, plan_layout
from edge_rag.runtime.weights.sources import Bytes, Read, Source

_POOL_ROWS = 256  # that a matrix repeats

_QWEN3_8B = ModelConfig(
    architecture="qwen3",
    vocabulary=151_936,
    width=4096,
    layers=36,
    heads=32,
    kv_heads=8,
    head_size=128,
    feed_forward=12_288,
    max_context=32_768,
    norm_epsilon=1e-6,
    rope_frequencies=tuple(1e6 ** (-pair / 64) for pair in range(64)),
    rope_magnitude=1.0,
    rope_pairs_neighbours=False,
    attention_bias=False,
    qk_norm=True,
    tied_head=False,
)
_LLAMA = replace(_QWEN3_8B, architecture="llama", rope_pairs_neighbours=True, qk_norm=False)
_TINY = {"vocabulary": 256, "width": 256, "heads": 2, "kv_heads": 1, "feed_forward": 256}
SHAPES = {
    "8B": _QWEN3_8B,
    "70B": replace(_LLAMA, vocabulary=128_256, width=8192, layers=80, heads=64, feed_forward=28_672),
    "tiny 8B": replace(_QWEN3_8B, layers=1, **_TINY),  # type: ignore[arg-type]
    "tiny 70B": replace(_LLAMA, layers=4, **_TINY),  # type: ignore[arg-type]
}


def layout_of(config: ModelConfig) -> Layout:
    """About as Q4_K_M: six bits for the head, and for the values and down projections of half the layers."""

    def kind(name: str, shape: tuple[int, ...]) -> str:
        if len(shape) == 1:
            return "F32"
        sensitive = name.endswith(("attn_v.weight", "ffn_down.weight")) and int(name.split(".")[1]) % 2
        return "Q6_K" if sensitive or name == "output.weight" else "Q4_K"

    path = Path("random")
    tensors = {
        name: StoredTensor(path, 0, TENSOR_TYPES[kind(name, shape)], shape) for name, shape in expected_shapes(config)
    }
    return plan_layout(Checkpoint("random", "gguf", (path,), config, tensors, "", Settings(path, {})), "none")


class RandomSource(Source):
    def __init__(self, layout: Layout, machine: _engine.Machine) -> None:
        super().__init__(layout, [])
        self._pools = {
            (kind, columns): _packed_rows(kind, columns, machine)
            for kind, columns in {(each.type, each.shape[1]) for each in layout.values() if len(each.shape) == 2}
        }

    def reads(self, group: str, buffer: Bytes) -> Iterator[Read]:
        for name, tensor in self.layout.items():
            if group_of(name) == group:
                place = buffer[tensor.offset - self.extents[group].start :][: tensor.size]
                if len(tensor.shape) == 1:
                    yield partial(place.view(np.float32).fill, 1)
                else:
                    yield partial(_repeat, self._pools[tensor.type, tensor.shape[1]], place)


class RandomEmbedding:
    def __init__(self, width: int) -> None:
        self._rows = np.random.default_rng(0).standard_normal((_POOL_ROWS, width), np.float32)

    def read(self, rows: Sequence[int], output: NDArray[np.float32]) -> None:
        self._rows.take(rows, axis=0, out=output, mode="wrap")


def _packed_rows(kind: str, columns: int, machine: _engine.Machine) -> Bytes:
    values = np.random.default_rng(columns).standard_normal((_POOL_ROWS, columns), np.float32) * columns**-0.5
    packed = np.empty(_engine.packed_bytes(kind, _POOL_ROWS, columns), np.uint8)
    machine.pack("F32", kind, columns, values.view(np.uint8), packed)
    return packed


def _repeat(pool: Bytes, place: Bytes) -> None:
    whole = len(place) - len(place) % len(pool)
    place[:whole].reshape(-1, len(pool))[:] = pool
    place[whole:] = pool[: len(place) - whole]
