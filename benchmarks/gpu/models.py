"""Models of real shapes whose random weights are made in memory, about as fast as it can be filled."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.families import graph_of
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.layout import Layout, group_of
from edge_rag.runtime.weights.sources import Bytes, Read, Source

_POOL_ROWS = 256  # that a matrix repeats

_QWEN3_8B: dict[str, object] = {"model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "head_dim": 128}
_QWEN3_8B |= {"intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_70B = _QWEN3_8B | {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192, "num_hidden_layers": 80}
_LLAMA_70B |= {"intermediate_size": 28_672, "num_attention_heads": 64, "max_position_embeddings": 32_768}
_TINY = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 256)
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# As config.json would give them.
SHAPES = {
    "8B": _QWEN3_8B,
    "70B": _LLAMA_70B,
    "tiny 8B": _QWEN3_8B | _TINY | {"num_hidden_layers": 1},
    "tiny 70B": _LLAMA_70B | _TINY | {"num_hidden_layers": 4},
}


def checkpoint_of(settings: Mapping[str, object]) -> Checkpoint:
    """About as Q4_K_M: six bits for the head, and for the values and down projections of half the layers."""

    def kind(name: str, shape: tuple[int, ...]) -> str:
        if len(shape) == 1:
            return "F32"
        sensitive = name.endswith(("attn_v.weight", "ffn_down.weight")) and int(name.split(".")[1]) % 2
        return "Q6_K" if sensitive or name == "output.weight" else "Q4_K"

    path, graph = Path("random"), graph_of(settings)
    tensors = {name: StoredTensor(path, 0, TENSOR_TYPES[kind(name, shape)], shape) for name, shape in graph.tensors()}
    return Checkpoint("random", "gguf", (path,), graph, tensors, "", Settings(path, {}))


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
