"""What this machine offers the kernels: instruction sets, threads and speed."""

import math
import os
import time

import numpy as np
from numpy.typing import NDArray

from edge_rag.kernels_cpu import _engine
from edge_rag.kernels_cpu.cpus import usable_cores
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.weights.memory import allocate, allocate_rows

SUSTAINED_SHARE = 0.6  # of the probe's rate, reached by a whole model; measured with SmolLM2-1.7B on AVX2 and AVX-512
THREAD_BYTES = 600_000  # a stack, a scratch and a batch's sums
NO_CACHE = np.empty(0, np.int32)  # the lengths, for steps without a KV cache


def kernel_levels() -> list[str]:
    """The instruction sets that run here, best first."""
    return [name for name, _ in _engine.levels()]


def selected_kernels() -> str:
    forced = os.environ.get("EDGE_RAG_KERNELS", "").strip().lower()
    if not forced:
        return next(name for name, automatic in _engine.levels() if automatic)
    if forced not in kernel_levels():
        choices = ", ".join(kernel_levels())
        raise ModelFault(
            f"EDGE_RAG_KERNELS is {forced!r}, which does not run here. Unset it, or choose from {choices}."
        )
    return forced


def start_machine(threads: int | None = None) -> _engine.Machine:
    try:
        return _engine.Machine(selected_kernels(), threads or default_threads())
    except (RuntimeError, ValueError) as error:
        raise ModelFault(
            f"Cannot start the kernels: {error}. Try fewer --threads, or unset EDGE_RAG_KERNELS."
        ) from error


def default_threads() -> int:
    """One for each core that the process may use: a core's second thread only contends for its multipliers."""
    return usable_cores()


def multiply(
    machine: _engine.Machine,
    action: _engine.Action,
    weights: list[_engine.Weight],
    *buffers: NDArray[np.float32],
    setting: int = 0,
) -> None:
    """Run one product now. `buffers` are its input and its outputs."""
    step = _engine.step([_engine.operation(action, buffers, range(len(weights)), setting=setting)], weights)
    machine.run((step,), len(buffers[0]), NO_CACHE, len(buffers[0]))


def prefill_operations_per_second(threads: int | None = None) -> float:
    """The best rate of a 4-bit product over a tenth of a second."""
    rows, columns, tokens = 2048, 1024, 64
    machine = start_machine(threads)
    weight = _engine.matrix("Q4_K", rows, columns, allocate(_engine.packed_bytes("Q4_K", rows, columns)))
    buffers = [allocate_rows(tokens, columns), allocate_rows(tokens, rows)]
    best, deadline = math.inf, time.perf_counter() + 0.1
    while math.isinf(best) or time.perf_counter() < deadline:
        start = time.perf_counter()
        multiply(machine, _engine.Action.LINEAR, [weight], *buffers)
        best = min(best, time.perf_counter() - start)
    return 2 * rows * columns * tokens / best
