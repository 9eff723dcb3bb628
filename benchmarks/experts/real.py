"""Granite's real MoE with all, half and a quarter of its experts in memory, beside llama.cpp with as many. Linux only.

llama.cpp maps the file and has no budget, and only a container could bound the page cache. So between its tokens,
with the clock stopped, all but the most recently used experts are dropped from that cache.
"""

import ctypes
import mmap
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.engine.runners import home_folder, our_engine, peer_engines
from benchmarks.harness import ResultsLog
from benchmarks.shared.inside import planned
from benchmarks.shared.models import model_file
from edge_rag import Model
from edge_rag.runtime import machine, memory
from edge_rag.runtime.backends.cpu.experts import route
from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.graph import EXPERT_MATRICES, expert_group
from edge_rag.runtime.text import ChatTemplate, Message, load_tokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT, TOKENS = 512, 64
QUESTIONS = (
    "Explain how a tenant can end a lease, and what happens to the deposit.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Warum ist der Himmel blau? Erkläre es ausführlich.",
)


def granite(log: ResultsLog, quick: bool) -> None:
    os.environ["EDGE_RAG_HOME"] = str(home_folder())
    path, questions = model_file("Q4_K_M", MODEL), QUESTIONS[: 1 if quick else None]
    setup, whole = planned(path, context=CONTEXT)
    passes, runs = _routed_passes(path, questions), dict[float, list[tuple[Any, Any]]]()
    for turn in range(1 if quick else 3):
        for share in 1, 0.5, 0.25:
            held = int(share * whole.memory.expert_bytes)
            budget = setup.process_bytes + whole.total_bytes - whole.memory.expert_bytes + held
            key = f"{len(questions)} questions, {share} of the experts, round {turn}"
            ours = log.measure(key, partial(_in_new_process, _ours, path, budget, questions))
            theirs = log.measure(f"{key}, llama.cpp", partial(_in_new_process, _theirs, path, held, passes))
            runs.setdefault(share, []).append((ours, theirs))
    for share, pairs in runs.items():
        ours, theirs = pairs[0]
        same = all(each["texts"] == runs[1][0][0]["texts"] for each, _ in pairs)
        peak = max(each["peak"] for each, _ in pairs)
        print(f"{share:.0%} of the experts: peak {peak / 1e6:.0f} of {ours['budget'] / 1e6:.0f} MB; same text: {same}")
        print(
            f"  {ours['missed']:.1%} missed; {ours['read'] / 1e6:.1f} MB a token, llama.cpp {theirs['read'] / 1e6:.1f}"
        )
        speeds = [(each["speed"], other["speed"], each["speed"] / other["speed"]) for each, other in pairs]
        for name, figures in zip(("edge-rag", "llama.cpp", "ratio"), zip(*speeds, strict=True), strict=True):
            print(f"  {name}: {statistics.median(figures):.2f} ({min(figures):.2f}-{max(figures):.2f})")


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _disk_bytes() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def _routed_passes(path: Path, questions: tuple[str, ...]) -> list[tuple[list[int], list[str]]]:
    """The tokens of each pass of a resident run, with the experts that they use. A prompt starts a new sequence."""
    checkpoint, passes = open_checkpoint(path), list[tuple[list[int], list[str]]]()
    engine: Any = our_engine(path, CONTEXT, machine.default_threads())
    tokenizer, add = load_tokenizer(checkpoint), engine.backend.experts.add

    def noting(layer: int, states: Any, inputs: Any, logits: Any, pause: Any) -> None:
        used = route(checkpoint.graph.moe_layers[layer], logits, None).experts
        passes[-1][1].extend(expert_group(layer, each) for each in used)
        add(layer, states, inputs, logits, pause)

    engine.backend.experts.add = noting
    with closing(engine):
        for question in questions:
            engine.truncate(0)
            tokens = ChatTemplate(tokenizer).encode([Message("user", question)])
            for _ in range(TOKENS):
                passes.append((tokens, []))
                tokens = [int(engine.extend(tokens).argmax())]
    return passes


def _ours(path: Path, budget: int, questions: tuple[str, ...]) -> dict[str, Any]:
    """Only the passes of single tokens are counted."""
    options: dict[str, Any] = {"head": "dense", "kv_store": False, "with_library": False, "speculate": False}
    with Model(path, memory=budget, context=CONTEXT, device="cpu", **options) as model:
        engine: Any = model.session.loaded.engine
        extend, counts, totals = engine.extend, getattr(engine.backend.experts, "counts", None), [0.0] * 5

        def now() -> list[float]:
            return [_disk_bytes(), perf_counter(), counts.missed if counts else 0, counts.routed if counts else 0, 0]

        def timed(tokens: list[int], *more: Any, **named: Any) -> Any:
            before, logits = now(), extend(tokens, *more, **named)
            if len(tokens) == 1:
                totals[:] = (total + end - start for total, start, end in zip(totals, before, now(), strict=True))
                totals[-1] += 1
            return logits

        engine.extend = timed
        texts = [model.generate(question, max_tokens=TOKENS).text for question in questions]
    read, seconds, missed, routed, tokens = totals
    found = {"speed": tokens / seconds, "read": read / tokens, "missed": missed / (routed or 1)}
    return found | {"texts": texts, "peak": memory.peak_bytes(), "budget": budget}


def _theirs(path: Path, held: int, passes: list[tuple[list[int], list[str]]]) -> dict[str, float]:
    extents: dict[str, list[range]] = {}
    for name, tensor in open_checkpoint(path).tensors.items():
        if ".exp." in name and name.endswith(EXPERT_MATRICES):
            extent = range(tensor.offset, tensor.offset + tensor.rows * tensor.row_bytes)
            extents.setdefault(name.rsplit(".", 2)[0], []).append(extent)
    threads, recent, seconds, read, count = machine.default_threads(), dict.fromkeys(extents), 0.0, 0, 0
    # Its repacking would copy the weights, so it can be used only where they all fit.
    with peer_engines(path, CONTEXT, threads, ["llama.cpp"], held >= _size(extents, recent)) as peers:
        for tokens, used in passes:
            if len(tokens) > 1:
                peers["llama.cpp"].truncate(0)
            before, start = _disk_bytes(), perf_counter()
            peers["llama.cpp"].extend(tokens)
            if len(tokens) == 1:
                seconds, read, count = seconds + perf_counter() - start, read + _disk_bytes() - before, count + 1
            for group in used:
                recent[group] = recent.pop(group, None)
            excess = _size(extents, recent) - held
            while excess > 0:
                del recent[oldest := next(iter(recent))]
                excess -= sum(map(len, extents[oldest]))
            _drop(path, [extent for group, own in extents.items() if group not in recent for extent in own])
    return {"speed": count / seconds, "read": read / count}


def _size(extents: dict[str, list[range]], groups: dict[str, None]) -> int:
    return sum(len(extent) for group in groups for extent in extents[group])


def _drop(path: Path, extents: list[range]) -> None:
    """From this process's map of the file, and then from the page cache."""
    runs: list[range] = []
    for extent in sorted(extents, key=lambda each: each.start):
        joined = runs and runs[-1].stop == extent.start
        runs.append(range(runs.pop().start if joined else extent.start, extent.stop))
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(path.name)]
    with path.open("rb") as file:
        for run in runs:
            first, end = run.start + -run.start % mmap.PAGESIZE, run.stop - run.stop % mmap.PAGESIZE
            address = int(maps[0][0].partition("-")[0], 16) - int(maps[0][2], 16) + first
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)
            os.posix_fadvise(file.fileno(), first, end - first, os.POSIX_FADV_DONTNEED)
