"""RestoreKV's one pass: the adapter's tokens read the whole cache, with LoRA on, and leave their rows after it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from edge_rag.runtime.backends.base import Backend
from edge_rag.runtime.graph import Floats, GatedLinear, Host, Layer, Linear, Op, Site, Value, layer_group
from edge_rag.runtime.kv.adapter import Adapter


def append_restore_rows(backend: Backend, adapter: Adapter, position: int) -> None:
    """Write a row for each restore token after those of the first `position` tokens, in every head."""
    layers = [replace(layer, ops=tuple(_with_lora(layer, adapter))) for layer in backend.graph.layers]
    backend.run(layers, adapter.embeddings * backend.graph.embedding_scale, position)


def _with_lora(layer: Layer, adapter: Adapter) -> Iterator[Op]:
    """The adapter's share of each product is worked out on the host: it is small, and there are only a few tokens."""
    for op in layer.ops:
        if not isinstance(op, Linear | GatedLinear):
            yield op
            continue
        products = op.outputs if isinstance(op, Linear) else (*op.outputs, Value(-1, op.outputs[0].width))
        yield Linear(op.inputs, products, op.weights)
        yield Host((*op.inputs, *products), op.outputs, (), partial(_adapted, adapter, op))


def _adapted(adapter: Adapter, op: Op, site: Site, inputs: Floats, *products: Floats) -> list[Floats]:
    changes = (adapter.change(f"{layer_group(site.index)}.{weight}", inputs) for weight in op.weights)
    results = [rows if change is None else rows + change for rows, change in zip(products, changes, strict=True)]
    if isinstance(op, GatedLinear):
        gates, ups = results
        return [gates * (1 + np.tanh(gates / 2)) / 2 * ups]
    return results
