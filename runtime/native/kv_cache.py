"""The CPU back end's keys and values."""

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.native.memory import allocate


def kv_bytes(config: ModelConfig, context: int, kv_type: str) -> int:
    return config.layers * _engine.kv_bytes(kv_type, config.kv_heads, config.head_size, context)


class CpuKvCache:
    def __init__(self, config: ModelConfig, context: int, kv_type: str) -> None:
        shape = (kv_type, config.kv_heads, config.head_size, context)
        self.layers = [_engine.kv_cache(*shape, allocate(_engine.kv_bytes(*shape))) for _ in range(config.layers)]
        self._heads = (config.layers, config.kv_heads)

    def lengths(self, position: int) -> NDArray[np.int32]:
        """The rows that each layer's heads hold for the first `position` tokens."""
        return np.full(self._heads, position, np.int32)
