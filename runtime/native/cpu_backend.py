"""The CPU back end: every layer of a pass is replayed in one native call, without the GIL."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.native import architecture
from edge_rag.runtime.native.engine import BATCH
from edge_rag.runtime.native.memory import allocate, allocate_rows
from edge_rag.runtime.native.pack_file import PackedWeights
from edge_rag.runtime.native.recorder import Recorder

HEAD_BATCH = 32  # tokens whose logits are computed at once


def working_bytes(config: ModelConfig, context: int, kv_type: str) -> int:
    """An upper bound on the memory that the back end needs beside its weights."""
    cache = config.layers * _engine.kv_bytes(kv_type, config.kv_heads, config.head_size, context)
    row = 6 * config.width + 3 * (config.heads + config.kv_heads) * config.head_size + 2 * config.feed_forward
    return cache + 4 * (BATCH * row + 2 * HEAD_BATCH * config.vocabulary)


class CpuBackend:
    def __init__(
        self,
        config: ModelConfig,
        weights: PackedWeights,
        machine: _engine.Machine,
        kernels: str,
        context: int,
        kv_type: str,
    ) -> None:
        self.kernels = kernels
        self._config = config
        self._machine = machine
        self._embedding = weights[architecture.EMBEDDING]
        self._rotations = allocate_rows(BATCH, config.head_size)
        self._lengths = np.zeros(config.layers * config.kv_heads, np.int32)
        first_layer = architecture.layer_prefix(0)
        outputs = {name.removeprefix(first_layer): tensor.shape[0] for name, tensor in weights.layout.items()}

        # A layer leaves its result in its input buffer, where the next one finds it.
        self._hidden = allocate_rows(BATCH, config.width)
        recorder = Recorder(config, outputs, self._rotations)
        architecture.layer(recorder, config, self._hidden)
        shape = (kv_type, config.kv_heads, config.head_size, context)
        self._layers = tuple(
            recorder.step(weights, prefix, _engine.kv_cache(*shape, allocate(_engine.kv_bytes(*shape))))
            for prefix in map(architecture.layer_prefix, range(config.layers))
        )

        self._head_input = allocate_rows(HEAD_BATCH, config.width)
        recorder = Recorder(config, outputs, self._rotations)
        self._head_output = architecture.head(recorder, config, self._head_input)
        self._head = (recorder.step(weights, ""),)

    def forward(self, tokens: Sequence[int], position: int, logits: NDArray[np.float32]) -> None:
        count = len(tokens)
        self._machine.read_rows(self._embedding, tokens, self._hidden)
        self._rotations[:count] = architecture.rotations(self._config, position, count)
        self._lengths.fill(position)
        self._machine.run(self._layers, count, self._lengths, len(logits))

        wanted = self._hidden[count - len(logits) : count]
        for start in range(0, len(wanted), HEAD_BATCH):
            rows = wanted[start : start + HEAD_BATCH]
            self._head_input[: len(rows)] = rows
            self._machine.run(self._head, len(rows), self._lengths[:0], len(rows))
            logits[start : start + len(rows)] = self._head_output[: len(rows)]
