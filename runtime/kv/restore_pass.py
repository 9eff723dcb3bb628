"""RestoreKV's one pass: the adapter's tokens read the whole cache, with LoRA on, and leave their rows after it."""

from contextlib import closing
from typing import Any

import numpy as np

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.base import Altered, KvBackend, Layer
from edge_rag.runtime.kv.adapter import Adapter


class _Adapted(Altered):
    """The adapter's share is worked out on the host: it is small, and there are only a few tokens."""

    def __init__(self, layer: Layer[Any], index: int, adapter: Adapter) -> None:
        super().__init__(layer)
        self._prefix, self._adapter = architecture.layer_prefix(index), adapter

    def linear(self, x: Any, *weights: str) -> list[Any]:
        layer = self._layer
        inputs, outputs = layer.download(x), layer.linear(x, *weights)
        for index, weight in enumerate(weights):
            if (change := self._adapter.change(self._prefix + weight, inputs)) is not None:
                outputs[index] = layer.upload(layer.download(outputs[index]) + change)
        return outputs

    def gated_linear(self, x: Any, gate: str, up: str) -> Any:
        gates, ups = map(self._layer.download, self.linear(x, gate, up))
        return self._layer.upload(gates * (1 + np.tanh(gates / 2)) / 2 * ups)


def append_restore_rows(backend: KvBackend, adapter: Adapter, position: int) -> None:
    """Write a row for each restore token after those of the first `position` tokens, in every head."""
    count, x = len(adapter.embeddings), None
    backend.cache.reserve(position, count)
    with closing(backend.layers(position, count)) as layers:
        for index, layer in enumerate(layers):
            x = layer.upload(adapter.embeddings) if x is None else x
            x = architecture.layer(_Adapted(layer, index, adapter), backend.config, x)
