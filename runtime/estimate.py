"""The speed to expect of a plan, from short measurements of this machine."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime import machine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.plan import PROMPT_TOKENS, Plan
from edge_rag.runtime.weights.disk import DiskFile, whole_pages
from edge_rag.runtime.weights.layout import group_of, is_expert
from edge_rag.runtime.weights.memory import allocate
from edge_rag.runtime.weights.pack_file import CHECKED_BYTES
from edge_rag.runtime.weights.readers import READERS


@dataclass(frozen=True)
class Estimate:
    decode_tokens_per_s: float  # without speculation
    prefill_tokens_per_s: float  # on a prompt of PROMPT_TOKENS
    disk_bytes_per_s: float | None  # None if nothing is streamed


def estimate(checkpoint: Checkpoint, plan: Plan, threads: int) -> Estimate:
    """Reading and computing overlap, so the slower sets the pace. Routing is taken to be even: its worst case."""
    disk = None if plan.resident else disk_bytes_per_second(checkpoint.files[-1])
    routed = moe.used / moe.experts if (moe := checkpoint.graph.moe) else 0.0
    streamed, absent = plan.disk.layer_bytes, plan.disk.expert_bytes
    parameters = sum(
        math.prod(tensor.shape) * (routed if is_expert(group_of(name)) else 1)
        for name, tensor in checkpoint.tensors.items()
        if name.startswith("blk.")
    )
    operations = machine.SUSTAINED_SHARE * machine.prefill_operations_per_second(threads)
    weights = plan.head_bytes + plan.memory.layer_bytes + streamed
    weights += int(routed * (plan.memory.expert_bytes + absent))
    # The head, and a token's products, take time even when the weights come at once.
    step = max(weights / memory_bytes_per_second(threads), 2 * parameters / operations)
    prompt = 2 * parameters * PROMPT_TOKENS / operations * checkpoint.graph.remembering / len(checkpoint.graph.layers)
    if disk:
        step = max(step, streamed / disk) + routed * absent / disk
        prompt = max(prompt, (streamed + absent) / disk)
    return Estimate(1 / step, PROMPT_TOKENS / prompt, disk)


def memory_bytes_per_second(threads: int) -> float:
    kernels, block, best = machine.start_machine(threads), allocate(128 << 20, large_pages=True), math.inf
    block.fill(1)
    for _ in range(5):
        start = time.perf_counter()
        kernels.read_memory(block, 4)
        best = min(best, time.perf_counter() - start)
    return len(block) / best


def disk_bytes_per_second(path: Path, seconds: float = 0.5, readers: int = READERS) -> float:
    """Reads like the pager's, with nothing else to do. They fall anywhere in the file, as its start may be cached."""
    with closing(DiskFile(path)) as file, ThreadPoolExecutor(readers) as pool:
        file.bypass_cache()
        size = min(CHECKED_BYTES, file.size)
        buffers = [allocate(whole_pages(size), large_pages=True) for _ in range(readers)]
        for buffer in buffers:
            buffer.fill(0)
        start = time.perf_counter()

        def read_for_a_while(buffer: NDArray[np.uint8]) -> int:
            count = 0
            while not count or time.perf_counter() < start + seconds:
                file.read(random.randrange(file.size // size) * size, buffer, size)
                count += 1
            return count * size

        return sum(pool.map(read_for_a_while, buffers)) / (time.perf_counter() - start)
