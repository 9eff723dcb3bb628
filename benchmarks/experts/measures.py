"""Mixtures of experts: what is read within a budget, speed beside llama.cpp, and a plan for DeepSeek-V3.

    python -m benchmarks.experts [--quick] granite    (downloads 2.7 GB)
    python -m benchmarks.experts [--quick] budget     (writes 18 GB and deletes it; 3 GB if quick)
    python -m benchmarks.experts [--quick] resident   (writes 3 GB and deletes it)
    python -m benchmarks.experts deepseek             (arithmetic only)

Only Granite's weights and routing are real. `granite` and `budget` need Linux, to count the disk's own bytes.
"""

import statistics
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter, perf_counter_ns
from typing import Any

import numpy as np

from benchmarks.engine.runners import OURS, PEER_SETTINGS, our_engine, peer_engines
from benchmarks.experts import real, shapes
from benchmarks.harness import ResultsLog, command_line
from benchmarks.peers import llama_cpp_peer
from edge_rag import Model
from edge_rag.runtime import machine, memory

PROMPT_TOKENS = 256
FEW_LAYERS = 8


def main() -> None:
    parser = command_line(__doc__, quick="fewer layers or rounds")
    parser.add_argument("part", choices=("granite", "budget", "resident", "deepseek"))
    arguments = parser.parse_args()
    if arguments.part == "deepseek":
        return shapes.plan_deepseek_v3()
    log = ResultsLog(f"experts_{arguments.part}", arguments.fresh)
    return {"granite": real.granite, "budget": budget, "resident": resident}[arguments.part](log, arguments.quick)


@contextmanager
def qwen_file(layers: int) -> Iterator[Path]:
    """One that is there already is used, and left."""
    path = llama_cpp_peer.cache_folder() / f"Qwen3-30B-A3B-shape-{layers}-layers.gguf"
    if path.exists():
        yield path
        return
    path = path.with_suffix(".temporary.gguf")
    try:
        shapes.write_qwen3_30b_shape(path, layers)
        yield path
    finally:
        path.unlink(missing_ok=True)


def budget(log: ResultsLog, quick: bool) -> None:
    layers, size = (FEW_LAYERS, "1400MB") if quick else (shapes.QWEN_LAYERS, "4GB")

    def measure() -> dict[str, Any]:
        with qwen_file(layers) as path, ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
            return fresh_process.submit(_within_budget, path, size).result()

    result = log.measure(f"{layers} layers within {size}", measure)
    print(f"Random weights, {layers} layers, --memory {size}: peak {result['peak'] / 1e9:.2f} GB")
    print(f"The cache holds {result['cached_share']:.1%} of the experts.")
    for name, run in result["runs"].items():
        read, missed, disk = (run[key] / run["tokens"] / 1e6 for key in ("read", "missed_bytes", "disk"))
        print(
            f"{name}: {run['tokens'] / run['ns'] * 1e9:.2f} tokens/s; {run['missed'] / run['routed']:.1%} missed, "
            f"{missed:.1f} MB a token; read {read:.1f} MB, {read / missed:.4f}x; the system counts {disk:.1f} MB, "
            f"{disk / missed:.4f}x"
        )


def _within_budget(path: Path, size: str) -> dict[str, Any]:
    """The tokens are random too, since a random model's own would repeat, and so would its routes."""
    random = np.random.default_rng(0)
    with Model(path, memory=size, pack=False, head="dense", kv_store=False, with_library=False) as model:
        engine: Any = model.session.loaded.engine
        plan: Any
        experts, source, plan = (
            engine.backend.experts,
            engine.backend.weights.source,
            model.session.loaded.placement.plan,
        )

        def totals() -> Counter[str]:
            disk = int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])
            return Counter(dict(asdict(experts.counts), read=source.bytes_read, disk=disk, ns=perf_counter_ns()))

        def run(passes: int, tokens: int) -> Counter[str]:
            before = totals()
            for _ in range(passes):
                engine.extend(random.integers(100_000, size=tokens).tolist())
            return totals() - before + Counter(tokens=passes * tokens)

        run(1, 1)  # the layers are read during the first pass
        runs = {"prompt": run(1, PROMPT_TOKENS)}
        run(8, 1)
        runs["decode"] = run(96, 1)
        return {
            "runs": {name: dict.fromkeys(asdict(experts.counts), 0) | dict(each) for name, each in runs.items()},
            "cached_share": plan.memory.expert_bytes / (plan.memory.expert_bytes + plan.disk.expert_bytes),
            "peak": memory.peak_bytes(),
        }


def resident(log: ResultsLog, quick: bool) -> None:
    rounds = 2 if quick else 4
    speeds = log.measure(f"{FEW_LAYERS} layers, {rounds} rounds", partial(_beside_llama_cpp, rounds))
    for measure, by_engine in speeds.items():
        medians = {name: statistics.median(each) for name, each in by_engine.items()}
        best = max(medians[name] for name in PEER_SETTINGS)
        print(f"{measure}: {medians[OURS]:.1f} tokens/s, llama.cpp {best:.1f}: {medians[OURS] / best:.2f}x")


def _beside_llama_cpp(rounds: int) -> dict[str, dict[str, list[float]]]:
    threads, tokens = machine.default_threads(), np.random.default_rng(0).integers(100_000, size=PROMPT_TOKENS + 24)
    passes = {"prefill": [tokens[:PROMPT_TOKENS].tolist()], "decode": tokens[PROMPT_TOKENS:, None].tolist()}
    speeds: dict[str, dict[str, list[float]]] = {measure: {} for measure in passes}
    with qwen_file(FEW_LAYERS) as path, peer_engines(path, 512, threads, list(PEER_SETTINGS)) as peers:
        engines = {OURS: our_engine(path, 512, threads, pack=False), **peers}
        for turn in range(1 + rounds):  # the first brings the weights in
            for name, engine in engines.items():
                engine.truncate(0)
                for measure, pieces in passes.items():
                    start = perf_counter()
                    for piece in pieces:
                        engine.extend(piece)
                    if turn:
                        speeds[measure].setdefault(name, []).append(sum(map(len, pieces)) / (perf_counter() - start))
    return speeds


if __name__ == "__main__":
    main()
