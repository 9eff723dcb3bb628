"""What planning and loading have in common on every device."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.base import Embedding
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import Unsupported, UnsupportedModel
from edge_rag.runtime.graph import EMBEDDING, LAYER_EMBEDDING, Bias, Floats, Gate, Graph, HeadLinear, Norm
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.machine import THREAD_BYTES, start_machine
from edge_rag.runtime.plan import LARGEST_DIMENSION, Plan, Planner
from edge_rag.runtime.weights.layout import Layout, fixed_groups, plan_layout
from edge_rag.runtime.weights.pack_file import DamagedPack, Pack, open_pack, packed_path
from edge_rag.runtime.weights.readers import READERS
from edge_rag.runtime.weights.rows import TensorRows
from edge_rag.runtime.weights.sources import GgufSource, PackSource, Source, staging_bytes

Loaded = TypeVar("Loaded")

MXFP4 = "weights in MXFP4"  # which a back end claims as it does an operation


@dataclass(frozen=True)
class Planning:
    checkpoint: Checkpoint
    quantize: str = "q4"
    kv_type: str = "f16"
    threads: int = 1
    head_bytes: int | None = None  # of a compressed head; the checkpoint's own is then never loaded
    draft: Planner | None = None  # of a model that runs on the CPU
    gpu_memory: int | None = None

    @property
    def thread_bytes(self) -> int:
        """Of those that compute, and of those that read a GGUF file as it is."""
        staging = (READERS + 1) * staging_bytes(self.checkpoint) if self.checkpoint.format == "gguf" else 0
        return self.threads * THREAD_BYTES + staging


@dataclass(frozen=True)
class Loading:
    checkpoint: Checkpoint
    cache_folder: Path
    context: int
    plan: Plan | None = None  # one of the device's planner's; with none, nothing is left on the disk
    threads: int | None = None
    quantize: str = "q4"
    kv_type: str = "f16"
    pack: bool = True  # without, no copy is made of a GGUF file
    head: ArcWeights | None = None
    states_only: bool = False  # on the CPU: no head is loaded, for an engine that is never asked for logits
    progress: Callable[[int, int], None] | None = None  # counts bytes, only if the weights have to be packed
    resources: ExitStack = field(default_factory=ExitStack)  # what has been opened, until the back end takes it over

    def __post_init__(self) -> None:
        check_shape(self.checkpoint)

    @property
    def graph(self) -> Graph:
        return self.checkpoint.graph

    @property
    def fixed_groups(self) -> list[str]:
        return fixed_groups(self.graph, dense_head=not (self.head or self.states_only))

    @cached_property
    def machine(self) -> _engine.Machine:
        return start_machine(self.threads)

    def tables(self) -> tuple[Embedding, TensorRows | None]:
        """The embedding's rows and, if a compressed head's best logits are computed again, the exact head's."""
        keep = self.resources.enter_context
        tensors = (self.checkpoint.tensors.get(name) for name in (EMBEDDING, LAYER_EMBEDDING))
        embedding = _SideBySide([keep(closing(TensorRows(each, self.machine))) for each in tensors if each])
        rescoring = self.head and self.head.rescoring
        return embedding, keep(closing(exact_rows(self.checkpoint, self.machine))) if rescoring else None

    def source(self, layout: Layout, packed: Pack | None) -> Source:
        return PackSource(layout, packed) if packed else GgufSource(layout, self.checkpoint)

    def packed(self) -> tuple[Layout, Pack | None]:
        """The CPU kernels' pack, which is made if need be. None for a GGUF file that is read as it is."""
        checkpoint = self.checkpoint
        layout, path = plan_layout(checkpoint, self.quantize), packed_path(checkpoint, self.cache_folder, self.quantize)
        packed = open_pack(path, checkpoint, layout)
        if packed is None and (self.pack or checkpoint.format != "gguf"):
            from edge_rag.runtime.weights import packing

            packed = packing.pack(path, checkpoint, layout, self.machine, self.progress)
        return layout, packed


@dataclass(frozen=True)
class _SideBySide:
    """An `Embedding`."""

    tables: list[TensorRows]

    def read(self, rows: Sequence[int], output: Floats) -> None:
        for table in self.tables:
            table.read(rows, output[:, : table.shape[1]])
            output = output[:, table.shape[1] :]


def again_if_damaged(load: Callable[[], Loaded]) -> Loaded:
    """A damaged pack has been deleted. The second try is outside the handler, which would keep the first's memory."""
    with suppress(DamagedPack):
        return load()
    return load()


def lacked(checkpoint: Checkpoint, claimed: Collection[str]) -> list[str]:
    """The names of what a model needs besides."""
    mxfp4 = MXFP4 not in claimed and any(tensor.type.name == "MXFP4" for tensor in checkpoint.tensors.values())
    return checkpoint.graph.lacking(claimed) + [MXFP4] * mxfp4


def check_operations(checkpoint: Checkpoint, device: str, claimed: Collection[str]) -> None:
    if lacking := ", ".join(lacked(checkpoint, claimed)):
        message = f"{checkpoint.name} needs what the {device} back end lacks: {lacking}."
        if device == "CPU":
            raise UnsupportedModel(f"{message} Use another model.", lacking)
        raise Unsupported(f"{message} Use --device cpu.")


def check_shape(checkpoint: Checkpoint) -> None:
    graph, runs = checkpoint.graph, set()
    heads = {size for op in graph.attentions for size in (op.state.key_size, op.state.value_size)}
    for state in graph.delta_states:
        heads |= {state.key_size, state.value_size}
        if state.value_size % 32 or state.taps > 8 or state.value_heads > 4096:
            feature = f"{state.value_heads} recurrent heads of size {state.value_size} with {state.taps} taps"
            raise UnsupportedModel(f"{checkpoint.name} has {feature}, which the kernels lack. Use another model.")
    for layer in graph.layers:
        shapes = dict(layer.weights)
        runs |= {op.outputs[0].width for op in layer.ops if isinstance(op, Bias | Gate)}
        runs |= {layer.experts.moe.feed_forward} if layer.experts and layer.experts.moe.biases else set()
        runs |= {shapes[op.weights[0]][0] for op in layer.ops if isinstance(op, Norm)}
        runs |= {op.outputs[0].width // op.heads for op in layer.ops if isinstance(op, HeadLinear)}
    largest = max(max(tensor.shape) for tensor in checkpoint.tensors.values())
    largest = max(largest, 2 * graph.window, graph.embedded_width)
    odd = [size for size in heads | runs if size % 16] + [size for size in heads if size > 512]
    if odd or largest > LARGEST_DIMENSION:
        raise UnsupportedModel(
            f"{checkpoint.name} has a width, head or latent of {min(odd, default=largest)}. The kernels need multiples "
            f"of 16, heads and latents of at most 512 and no dimension above {LARGEST_DIMENSION}. Use another model."
        )
