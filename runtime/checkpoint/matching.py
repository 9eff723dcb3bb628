"""Has a family build a checkpoint's graph, and holds the tensors that were found against it."""

from pathlib import Path

from edge_rag.runtime.checkpoint.settings import damaged, quoted, unsupported
from edge_rag.runtime.checkpoint.splitting import Tensors, split_tensors
from edge_rag.runtime.families.config import Config, Family
from edge_rag.runtime.families.rope import DIVISORS
from edge_rag.runtime.graph import Graph
from edge_rag.runtime.tensors import BYTES


def drop_draft_layers(config: Config) -> None:
    drafts = range(config.layers, config.layers + config.draft_layers)
    for name in [name for name in config.tensors if _layer_of(name) in drafts]:
        del config.tensors[name]


def graph_and_tensors(path: Path, family: Family, config: Config) -> tuple[Graph, Tensors]:
    """Exactly the tensors that the graph calls for. One that we would ignore changes the results."""
    found, tensors = config.tensors, {}
    present = set(map(_layer_of, found))
    for index in range(config.layers):  # first, since a damaged file may claim more than could be built
        if index not in present:
            raise damaged(path, f"the tensors of layer {index} are missing")
    graph = family.build(config)
    if family.split:
        family.split(config)
    split_tensors(graph, found)
    for name, shape in graph.tensors():
        if name not in found:
            raise damaged(path, f"the tensor {name} is missing")
        tensor = tensors[name] = found[name]
        if tensor.shape != shape:
            raise damaged(path, f"the tensor {name} has the shape {tensor.shape}, but its settings call for {shape}")
        if tensor.type is BYTES:
            raise unsupported(
                path, f"the tensor type {quoted(BYTES.name)}", "Use the unquantized model, or a GGUF file."
            )
        if len(shape) == 1 and tensor.type.block_values > 1:
            raise unsupported(path, f"the type {tensor.type.name} for the vector {name}")
    for name in found:
        if name not in tensors and not (config.is_gguf and name == DIVISORS):
            raise unsupported(path, f"the tensor {quoted(name)}")
    return graph, tensors


def _layer_of(name: str) -> int:
    kind, index, *_ = *name.split(".", 2), ""
    return int(index) if kind == "blk" and index.isdecimal() and len(index) < 10 else -1
