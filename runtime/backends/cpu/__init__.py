"""Our own engine: a checkpoint is packed once, then run on the CPU kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from edge_rag.runtime import architecture
from edge_rag.runtime.backends.cpu.backend import CpuBackend
from edge_rag.runtime.backends.cpu.head import DenseHead, HeadMaker
from edge_rag.runtime.backends.cpu.kv_cache import CpuKvCache
from edge_rag.runtime.backends.cpu.loading import load_experts, load_weights
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.errors import ModelFault, UnsupportedModel
from edge_rag.runtime.machine import selected_kernels, start_machine
from edge_rag.runtime.plan import LARGEST_DIMENSION, Plan, Planner
from edge_rag.runtime.weights.rows import TensorRows

__all__ = ["check_limits", "check_shape", "load_engine", "planner"]

KV_TYPES = ("f16", "q8")


def planner(checkpoint: Checkpoint, *, gpu_memory: int | None = None, **options: Any) -> Planner:
    return Planner(checkpoint, **options)


def load_engine(
    checkpoint: Checkpoint,
    cache_folder: Path,
    *,
    context: int,
    plan: Plan | None = None,
    threads: int | None = None,
    quantize: str = "q4",
    kv_type: str = "f16",
    pack: bool = True,
    head: HeadMaker | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> NativeEngine:
    """With no `plan`, everything is resident. With a `head`, the checkpoint's own is never loaded.

    `progress` counts bytes, and is called only if the weights have to be packed.
    """
    check_limits(checkpoint, context, kv_type)
    config, machine = checkpoint.config, start_machine(threads)
    cache = CpuKvCache(config, context, kv_type, machine)
    weights = load_weights(
        checkpoint, cache_folder, machine, plan, quantize=quantize, dense_head=not head, pack=pack, progress=progress
    )
    embedding = TensorRows(checkpoint.tensors[architecture.EMBEDDING], machine)
    output = head(machine) if head else DenseHead(config, weights[architecture.head_weight(config)], machine)
    experts = load_experts(config, weights, machine, plan)
    backend = CpuBackend(config, weights, embedding, output, cache, machine, selected_kernels(), experts)
    return NativeEngine(config, backend, context, cache)


def check_shape(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    largest = max(max(tensor.shape) for tensor in checkpoint.tensors.values())
    if config.width % 16 or config.head_size % 16 or config.head_size > 512 or largest > LARGEST_DIMENSION:
        raise UnsupportedModel(
            f"{checkpoint.name} has a width of {config.width} and heads of {config.head_size}. The kernels need "
            f"multiples of 16, heads of at most 512 and no dimension above {LARGEST_DIMENSION}. Use another model."
        )
    if (latent := config.latent) and (
        latent.rank % 16 or latent.rank > 512 or latent.query_rank % 16 or latent.value_size % 16
    ):
        raise UnsupportedModel(
            f"{checkpoint.name} has latents of {latent.rank}, query latents of {latent.query_rank} and values of "
            f"{latent.value_size}. The kernels need multiples of 16, and latents of at most 512. Use another model."
        )


def check_limits(checkpoint: Checkpoint, context: int, kv_type: str) -> None:
    if kv_type not in KV_TYPES:
        raise ModelFault(f"There is no KV cache type {kv_type!r}. Choose from {', '.join(KV_TYPES)}.")
    if not 1 <= context <= LARGEST_DIMENSION:
        raise ModelFault(f"A context of {context} tokens is out of range. Choose from 1 to {LARGEST_DIMENSION}.")
    check_shape(checkpoint)
