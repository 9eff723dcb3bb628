"""The time for one token's logits from each head, taking turns; the time of a fit; the bytes at Qwen3-8B's shape.

    python -m benchmarks.head_speed [--quick] [--fresh] [--threads N] [SHAPE ...]

The packed weights are random, which the time does not depend on. Rescoring reads a real file: SmolLM2's BF16
checkpoints, and for Qwen3-4B's shape a Q4_K_M file, whose head is Q6_K. Cold rows need Linux.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import ResultsLog, command_line, evict
from benchmarks.shared.models import QWEN_SHAPE, checkpoint_folder, model_file
from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.checkpoint import Checkpoint, open_checkpoint
from edge_rag.runtime.head import factors
from edge_rag.runtime.head.arc_head import ArcHead, exact_rows
from edge_rag.runtime.head.check import check
from edge_rag.runtime.head.dense import DenseHead, Head
from edge_rag.runtime.head.fit import fit
from edge_rag.runtime.head.gathering import ENOUGH, HELD_OUT
from edge_rag.runtime.machine import default_threads, start_machine
from edge_rag.runtime.weights.memory import allocate

SHAPES = ("135M", "360M", "1.7B", "Qwen3-4B")
COLD = "`arc`, cold rows"


def checkpoint_of(shape: str) -> Checkpoint:
    if shape == "Qwen3-4B":
        return open_checkpoint(model_file("Q4_K_M", QWEN_SHAPE))
    return open_checkpoint(checkpoint_folder(f"SmolLM2-{shape}-Instruct"))


def random_factors(vocabulary: int, width: int, random: np.random.Generator) -> factors.Factors:
    made = factors.Factors(vocabulary, width, allocate(factors.resident_bytes(vocabulary, width), large_pages=True))
    made.panels.view(np.uint64)[:] = random.integers(0, 2**64, made.panels.size // 8, np.uint64)
    made.panels.reshape(-1, made.panels.size // (vocabulary // 16))[:, :64].view(np.float32)[:] = 0.001
    made.projection.view(np.float16)[:] = 0.001
    made.scales[:] = 1
    return made


def time_heads(shape: str, threads: int, rounds: int) -> dict[str, float]:
    """Median milliseconds."""
    checkpoint, machine, random = checkpoint_of(shape), start_machine(threads), np.random.default_rng(0)
    graph = checkpoint.graph
    table = checkpoint.tensors[graph.head_weight]
    heads: dict[str, Head] = {}
    for kind in ("BF16", "Q8_0", "Q4_0") if graph.width % 256 else ("BF16", "Q8_0", "Q6_K", "Q4_0"):
        packed = allocate(_engine.packed_bytes(kind, graph.vocabulary, graph.width), large_pages=True)
        packed.fill(0x3C)  # an ordinary number in every type
        heads[kind] = DenseHead(
            _engine.matrix(kind, graph.vocabulary, graph.width, packed), graph.vocabulary, graph.width, machine
        )
    # Each has factors of its own, or one would find the last one's in the CPU's cache.
    for name in ("`arc-pure`", "`arc`", *([COLD] if sys.platform == "linux" else [])):
        rows = None if name == "`arc-pure`" else exact_rows(checkpoint, machine)
        heads[name] = ArcHead(random_factors(graph.vocabulary, graph.width, random), machine, rows)

    output = np.empty((1, graph.vocabulary), np.float32)
    times: dict[str, list[float]] = {name: [] for name in heads}
    for _ in range(rounds):
        state = random.standard_normal((1, graph.width), np.float32)
        heads["`arc`"].logits(state, output)  # brings its rows into the system's cache
        for name, head in heads.items():
            if name == COLD:
                evict(table.path, table.offset, table.rows * table.row_bytes)
                heads["Q4_0"].logits(state, output)  # wakes the threads, as the layers would have
            times[name].append(_milliseconds(partial(head.logits, state, output)))
    return {name: statistics.median(each) for name, each in times.items()}


def time_fit(shape: str, threads: int) -> float:
    """Seconds for the fit that follows ordinary use, with its check."""
    checkpoint, machine = checkpoint_of(shape), start_machine(threads)
    states = np.random.default_rng(0).standard_normal((ENOUGH, checkpoint.graph.width), np.float32)
    rows, start = exact_rows(checkpoint, machine), time.perf_counter()
    check(ArcHead(fit(rows, states[:-HELD_OUT], machine, threads), machine, rows), rows, states[-HELD_OUT:])
    return time.perf_counter() - start


def _milliseconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = command_line(__doc__, quick="1.7B alone")
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_intermixed_args()
    log = ResultsLog("head-speed", options.fresh)
    for shape in options.shapes or (["1.7B"] if options.quick else SHAPES):
        times = log.measure(f"{shape} {options.threads}", partial(time_heads, shape, options.threads, options.rounds))
        print(f"\n{shape}\n\n|Head|ms|Times as fast as BF16|As Q6_K|\n|---|---|---|---|")
        for name, taken in times.items():
            against = f"{times['Q6_K'] / taken:.2f}" if "Q6_K" in times else ""
            print(f"|{name}|{taken:.2f}|{times['BF16'] / taken:.2f}|{against}|", flush=True)
        seconds = log.measure(f"{shape} {options.threads} fit", partial(time_fit, shape, options.threads))
        print(f"\nThe fit and its check take {seconds:.1f} s.", flush=True)
    vocabulary, width = 151936, 4096
    size = factors.resident_bytes(vocabulary, width)
    print(f"\nAt Qwen3-8B's shape: {size / 1e6:.1f} MB, {size / (2 * vocabulary * width):.2%} of BF16.")


if __name__ == "__main__":
    main()
