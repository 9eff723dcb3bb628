"""`edge-rag generate` under a range of budgets, and a streamed decode beside the bare disk."""

import json
import os
import statistics
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from benchmarks.engine.runners import home_folder, packed_folder
from benchmarks.harness import ResultsLog, evict
from benchmarks.shared.inside import planned
from benchmarks.shared.models import model_file
from edge_rag.runtime.backends.cpu import load_engine
from edge_rag.runtime.estimate import disk_bytes_per_second
from edge_rag.runtime.weights.pack_file import packed_path

BUDGETS_MB = (500, 750, 1000, 1250, 1500, 1750, 2100)
CONTEXT = 256
PROMPT = "Once upon a time, in a small town by the sea,"
# It fills the batch's buffers, and with its answer the KV cache, so the peak is as high as the plan allows.
LONG_PROMPT = " ".join(f"{number} sheep" for number in range(100, 148))


def generate(model: Path, prompt: str, tokens: int, *options: str) -> dict[str, Any]:
    """The real command's statistics, from a process of its own."""
    command = [sys.executable, "-m", "edge_rag", "generate", prompt, "--raw", "--json", "--model", str(model)]
    command += ["--max-tokens", str(tokens), "--no-speculate", "--no-kv-store", "--head", "dense", *options]
    environment = os.environ | {"EDGE_RAG_HOME": str(home_folder())}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    stats: dict[str, Any] = json.loads(done.stdout)["stats"]
    return stats


def budgets(log: ResultsLog, quick: bool, plot: Path | None) -> None:
    model, rows = model_file("Q8_0"), []
    print("|Budget, MB|Peak, MB|Pinned layers|Read for a token, MB|Prompt, tokens/s|Decode, tokens/s|")
    for budget in BUDGETS_MB[::3] if quick else BUDGETS_MB:
        _, plan = planned(model, memory=f"{budget}MB", context=CONTEXT)
        options = ("--memory", f"{budget}MB", "--context", str(CONTEXT))
        stats = log.measure(str(budget), partial(generate, model, LONG_PROMPT, CONTEXT, *options))
        peak, speed = stats["peak_memory_bytes"] / 1e6, stats["decode_tokens_per_s"]
        rows.append((budget, peak, speed))
        figures = f"{len(plan.memory.layers)}|{plan.disk.layer_bytes / 1e6:,.0f}|{stats['prefill_tokens_per_s']:.0f}"
        print(f"|{budget:,}|{peak:,.0f}{' OVER' * (peak > budget)}|{figures}|{speed:.1f}|")
    if plot:
        _draw(rows, plot)


def _draw(rows: list[tuple[int, float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([row[0] for row in rows], [row[2] for row in rows], "o-")
    axes.set(xlabel="--memory, MB", ylabel="Decode, tokens a second", title="SmolLM2-1.7B Q8_0", ylim=(0, None))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def disk_share(log: ResultsLog, quick: bool) -> None:
    """The limit is the streamed bytes at the best rate of bare direct reads, taken just before and after."""
    for budget in (500, 1000):
        rounds = log.measure(str(budget), partial(_disk_rounds, budget, 2 if quick else 5))
        shares = [ours / disk for ours, disk in rounds]
        ours, disk = (statistics.median(column) / 1e9 for column in zip(*rounds, strict=True))
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"{budget} MB: {ours:.2f} GB/s of the disk's {disk:.2f}; {statistics.median(shares):.0%} ({spread})")


def _disk_rounds(budget: int, rounds: int) -> list[tuple[float, float]]:
    setup, plan = planned(model_file("Q8_0"), memory=f"{budget}MB", context=CONTEXT)
    folder, results = packed_folder(), []
    with closing(load_engine(setup.checkpoint, folder, context=CONTEXT, plan=plan)) as engine:
        evict(pack := packed_path(setup.checkpoint, folder))
        readers = max((1, 2, 4, 8), key=lambda count: disk_bytes_per_second(pack, 0.5, count))
        for _ in range(rounds):
            before = disk_bytes_per_second(pack, 0.7, readers)
            engine.extend([1])  # what was read ahead during the pause is not counted
            start = perf_counter()
            for token in range(4):
                engine.extend([token])
            ours = 4 * plan.disk.layer_bytes / (perf_counter() - start)
            sleep(0.2)  # the readers finish
            results.append((ours, (before + disk_bytes_per_second(pack, 0.7, readers)) / 2))
    return results
