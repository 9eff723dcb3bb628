"""Opens the card, and loads a model. If the card proves fuller than it seemed, it plans again."""

import math
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
import triton

from edge_rag.runtime import architecture, estimate, machine
from edge_rag.runtime.backends.cpu import check_limits
from edge_rag.runtime.backends.cpu.loading import from_pack
from edge_rag.runtime.backends.cuda import driver
from edge_rag.runtime.backends.cuda.backend import CudaBackend
from edge_rag.runtime.backends.cuda.card import Card
from edge_rag.runtime.backends.cuda.faults import CardFull
from edge_rag.runtime.backends.cuda.overflow_speed import Speeds, most_tokens_for_cpu
from edge_rag.runtime.backends.cuda.plan import CudaPlan
from edge_rag.runtime.backends.cuda.planning import card_room, planner
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.devices import DevicePlan, Unavailable, Unsupported
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.weights.layout import Layout
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.pack_file import Pack
from edge_rag.runtime.weights.rows import TensorRows
from edge_rag.runtime.weights.sources import GgufSource, PackSource

REPLANS = 3
RETREAT = 0.85  # of a plan that did not fit, for the next


def open_card() -> Card:
    if driver.emulation:
        return Card(driver.emulation, 0)
    index = driver.best_card().index
    if not torch.cuda.is_available():
        raise Unavailable(
            f"torch {torch.__version__} cannot use this GPU. Install a CUDA build of torch that suits the driver, "
            "or use --device cpu."
        )
    try:
        triton.runtime.driver.active.utils  # noqa: B018 - the first use builds Triton's link to the driver
    except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(
            "Triton cannot build its link to the driver. Install a C compiler and Python's headers (on Debian and "
            "Ubuntu, build-essential and python3-dev), or use --device cpu."
        ) from error
    return Card(torch.cuda, index)


def bus_bytes_per_second(size: int = 64 << 20) -> float:
    """The best of a few copies from pinned memory."""
    with closing(open_card()) as card, card.active():
        source, target, best = allocate(size, large_pages=True), card.allocate(size), math.inf
        card.pin(source)
        for _ in range(4):
            start = time.perf_counter()
            card.send(target, source)
            card.finish()
            best = min(best, time.perf_counter() - start)
    return size / best


@cache
def measured_speeds(threads: int) -> Speeds:
    operations = machine.SUSTAINED_SHARE * machine.prefill_operations_per_second(threads)
    return Speeds(bus_bytes_per_second(), estimate.memory_bytes_per_second(threads), operations)


def with_cpu(plan: CudaPlan, config: ModelConfig, layout: Layout, threads: int) -> CudaPlan:
    if plan.cpu_chosen or not plan.overflows:
        return plan
    layer_tokens, expert_tokens = most_tokens_for_cpu(config, layout, measured_speeds(threads))
    return replace(plan, cpu_layer_tokens=layer_tokens, cpu_expert_tokens=expert_tokens, cpu_chosen=True)


def load_engine(
    checkpoint: Checkpoint,
    cache_folder: Path,
    *,
    context: int,
    plan: DevicePlan | None = None,
    threads: int | None = None,
    quantize: str = "q4",
    kv_type: str = "f16",
    pack: bool = True,
    head: ArcWeights | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> NativeEngine:
    check_limits(checkpoint, context, kv_type)
    config, threads = checkpoint.config, threads or machine.default_threads()
    kernels, factors = machine.start_machine(threads), head.take() if head else None
    planner_for = partial(
        planner,
        checkpoint,
        quantize=quantize,
        kv_type=kv_type,
        threads=threads,
        head_bytes=factors.memory.nbytes if factors else None,
    )
    first = plan or planner_for(card_room(None), draft_bytes=lambda _: 0).within(1 << 62, context)
    assert isinstance(first, CudaPlan)

    def replanned(failed: CudaPlan) -> CudaPlan | None:
        room = min(int(RETREAT * failed.card_bytes), card_room(None))
        with suppress(Unsupported):
            return planner_for(room, draft_bytes=lambda _: failed.draft_bytes).within(failed.host_room, context)
        return None

    with ExitStack() as files:
        embedding = files.enter_context(closing(TensorRows(checkpoint.tensors[architecture.EMBEDDING], kernels)))
        rows = files.enter_context(closing(exact_rows(checkpoint, kernels))) if head and head.rescoring else None

        def load(plan: CudaPlan, layout: Layout, packed: Pack | None) -> CudaBackend:
            plan = with_cpu(plan, config, layout, threads)
            source = PackSource(layout, packed) if packed else GgufSource(layout, checkpoint)
            return CudaBackend(
                config, plan, open_card(), source, embedding, kernels, kv_type=kv_type, factors=factors, exact_rows=rows
            )

        def attempt(plan: CudaPlan, replans: int) -> CudaBackend:
            with suppress(CardFull):
                return from_pack(
                    partial(load, plan),
                    checkpoint,
                    cache_folder,
                    kernels,
                    quantize=quantize,
                    pack=pack,
                    progress=progress,
                )
            if replans and (smaller := replanned(plan)):
                backend = attempt(smaller, replans - 1)
                backend.replanned = backend.plan
                return backend
            raise CardFull

        backend = attempt(first, REPLANS)
        backend.resources.enter_context(files.pop_all())
    return engine_on(backend)


def engine_on(backend: CudaBackend) -> NativeEngine:
    engine = NativeEngine(backend.config, backend, backend.plan.context, backend.cache)
    engine.batch = backend.plan.batch
    return engine
