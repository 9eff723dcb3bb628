"""Carries out a plan on MLX."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import mlx.core as mx
import numpy as np

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.mlx.backend import MlxBackend
from edge_rag.runtime.backends.mlx.experts import Experts
from edge_rag.runtime.backends.mlx.head import ArcProduct
from edge_rag.runtime.backends.mlx.kv_cache import MlxKvCache
from edge_rag.runtime.backends.mlx.layer import Shared
from edge_rag.runtime.backends.mlx.layout import mlx_layout, mlx_path
from edge_rag.runtime.backends.mlx.lease import Lease
from edge_rag.runtime.backends.mlx.plan import CPU_BUILD_BYTES, METAL_BYTES, Hardware, device_bytes
from edge_rag.runtime.backends.mlx.weights import MlxWeights
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.devices import Unsupported
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.plan import Plan
from edge_rag.runtime.weights.layout import group_of
from edge_rag.runtime.weights.pack_file import DamagedPack, open_pack
from edge_rag.runtime.weights.rows import TensorRows
from edge_rag.runtime.weights.sources import PackSource


def hardware() -> Hardware:
    """MLX's CPU build computes float16 about seven times as slowly as float32."""
    if mx.metal.is_available():
        return Hardware("float16", METAL_BYTES, int(mx.device_info()["max_recommended_working_set_size"]))
    return Hardware("float32", CPU_BUILD_BYTES)


def load_backend(
    checkpoint: Checkpoint,
    cache_folder: Path,
    *,
    context: int,
    plan: Plan | None,
    threads: int | None,
    quantize: str,
    kv_type: str,
    pack: bool,
    head: ArcWeights | None,
    progress: Callable[[int, int], None] | None,
) -> MlxBackend:
    config, found, machine = checkpoint.config, hardware(), start_machine(1)
    layout = mlx_layout(checkpoint, quantize, found.precision)
    path = mlx_path(checkpoint, cache_folder, quantize, found.precision)
    dense = architecture.head_weight(config)
    fixed = [group_of(name) for name in (architecture.FINAL_NORM, *([] if head else [dense]))]

    def read_weights() -> tuple[MlxWeights, Experts | None]:
        if not (packed := open_pack(path, checkpoint, layout)):
            if not pack and checkpoint.format == "gguf":
                raise Unsupported(
                    f"MLX needs its own copy of {checkpoint.name}. Leave out --no-pack, or use --device cpu."
                )
            from edge_rag.runtime.backends.mlx.conversion import convert

            packed = convert(path, checkpoint, layout, start_machine(threads), progress)
        with ExitStack() as undo:
            source = undo.enter_context(closing(PackSource(layout, packed)))
            weights = undo.enter_context(closing(MlxWeights(source, config.layers, fixed, plan.slots if plan else ())))
            experts = Experts(config, weights, plan.expert_bytes if plan else None) if config.mixture else None
            if not weights.streams:
                list(weights.sweep())
            undo.pop_all()
        return weights, experts

    with ExitStack() as undo:
        lease = undo.enter_context(closing(Lease(device_bytes(checkpoint, plan, found) if plan else None)))
        with lease.working():
            arc = ArcProduct(head.take(), found.precision, machine) if head else None
            weights, experts = _again_if_damaged(read_weights)
            undo.callback(weights.close)
            with np.errstate(divide="ignore"):
                periods = mx.array((1 / np.array(config.rope_frequencies)).astype(np.float32))
        embedding = undo.enter_context(closing(TensorRows(checkpoint.tensors[architecture.EMBEDDING], machine)))
        exact = exact_rows(checkpoint, machine) if head and head.rescoring else None
        shared = Shared(config, getattr(mx, found.precision), weights.views, periods, experts)
        cache = MlxKvCache(config, context, kv_type, lease)
        undo.pop_all()
    return MlxBackend(lease, shared, weights, cache, embedding, arc or weights.views[dense], exact)


def _again_if_damaged(read: Callable[[], tuple[MlxWeights, Experts | None]]) -> tuple[MlxWeights, Experts | None]:
    """A damaged file has been deleted. The second try is outside the handler, which would keep the first's memory."""
    with suppress(DamagedPack):
        return read()
    return read()
