"""The measurements of `benchmarks.gpu`. Each runs in a process of its own, and saves its results as they arrive."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from benchmarks.gpu.models import SHAPES, RandomEmbedding, RandomSource, checkpoint_of
from benchmarks.harness import ResultsLog
from edge_rag.runtime.backends import cuda
from edge_rag.runtime.backends.cuda import loading
from edge_rag.runtime.backends.cuda.backend import CudaBackend
from edge_rag.runtime.backends.cuda.overflow_speed import most_tokens_for_cpu
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.machine import default_threads, start_machine
from edge_rag.runtime.plan import Plan
from edge_rag.runtime.weights.layout import plan_layout


@dataclass(frozen=True)
class Scale:
    prefix: str = ""
    device: str = "cuda"
    prompt: int = 2048
    opening: int = 128  # tokens before those that are decoded
    decoded: int = 64
    streamed: int = 4
    rounds: int = 3
    probe_bytes: int = 1 << 30


TINY = Scale("tiny ", "cpu", prompt=24, opening=2, decoded=1, streamed=1, rounds=1, probe_bytes=1 << 20)


def bandwidth(log: ResultsLog, scale: Scale) -> None:
    """The card's own memory counts the bytes that a copy reads and those that it writes."""
    log.measure("card", lambda: cuda.probe().identity)
    source, target = torch.zeros((2, scale.probe_bytes), dtype=torch.uint8, device=scale.device)
    seconds = _median_seconds(lambda: [target.copy_(source) for _ in range(10)], scale)
    log.measure("memory_bytes_per_s", lambda: 20 * scale.probe_bytes / seconds)
    log.measure("bus_bytes_per_s", lambda: loading.bus_bytes_per_second(scale.probe_bytes))


def peer(log: ResultsLog, scale: Scale, key: str) -> None:
    """Transformers in BF16, with its default attention and cache."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = SHAPES[f"{scale.prefix}8B"]
    config = AutoConfig.for_model(**shape)  # type: ignore[arg-type]
    with torch.device(scale.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    cache = None

    @torch.inference_mode()
    def extend(tokens: list[int], afresh: bool) -> int:
        nonlocal cache
        inputs = torch.tensor([tokens], device=scale.device)
        result = model(inputs, past_key_values=None if afresh else cache, use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        return int(result.logits[0, -1].argmax())

    log.measure(key, lambda: _rates(extend, scale))


def resident(log: ResultsLog, scale: Scale, key: str, budget: int) -> None:
    checkpoint = checkpoint_of(SHAPES[f"{scale.prefix}8B"])
    plan = _plan(checkpoint, budget, scale.prompt + scale.decoded)
    with closing(_engine(checkpoint, plan)) as engine:

        def extend(tokens: list[int], afresh: bool) -> int:
            if afresh:
                engine.truncate(0)
            return int(engine.extend(tokens).argmax())

        rates = _rates(extend, scale)
        weights = sum(tier.weight_bytes for tier in (plan.gpu, plan.memory) if tier) + plan.head_bytes
        log.measure(key, lambda: rates | {"weight_bytes": weights} | _memory(plan))


def streamed(log: ResultsLog, scale: Scale, key: str, budget: int) -> None:
    """With all the overflow crossing the bus, and then with the CPU multiplying by it."""
    checkpoint = checkpoint_of(SHAPES[f"{scale.prefix}70B"])
    if scale is TINY:
        budget = _plan(checkpoint, budget, 256).bytes_in("gpu") - 1
    plan = _plan(checkpoint, budget, 256 if scale is TINY else 2048)
    if not plan.resident:
        needed = plan.memory.weight_bytes + plan.disk.weight_bytes
        sys.exit(f"This needs {needed / 1e9:.0f} GB of free memory on the host.")
    speeds = loading.measured_speeds(default_threads())
    chosen, _ = most_tokens_for_cpu(checkpoint.graph, plan_layout(checkpoint, "none"), speeds)
    with closing(_engine(checkpoint, plan)) as engine:
        backend = engine.backend
        assert isinstance(backend, CudaBackend)

        def rate(cpu_tokens: int) -> dict[str, Any]:
            backend.cpu_layer_tokens = cpu_tokens
            watch = None if cpu_tokens else lambda share: None  # generation watches a pass that streams
            seconds = _median_seconds(
                lambda: [engine.extend([1], 1, watch) for _ in range(scale.streamed)], replace(scale, rounds=1)
            )
            facts = {"streamed_bytes": plan.memory.weight_bytes, "pinned": backend.card.all_pinned}
            return {"decode": scale.streamed / seconds, "planner_chose_cpu": chosen > 0} | facts | _memory(plan)

        log.measure(key, lambda: rate(0))
        log.measure(f"{key}, CPU", lambda: rate(1))


def compile_kernels(scale: Scale, model: str) -> None:
    """Loading two layers leaves the kernels for them all in Triton's cache."""
    checkpoint = checkpoint_of(SHAPES[scale.prefix + model] | {"num_hidden_layers": 2})
    _engine(checkpoint, _plan(checkpoint, None, scale.prompt)).close()


def _plan(checkpoint: Checkpoint, budget: int | None, context: int) -> Plan:
    planner = cuda.planner(checkpoint, gpu_memory=budget)
    return planner.within(int(0.9 * psutil.virtual_memory().available), context) or planner.smallest(context)


def _engine(checkpoint: Checkpoint, plan: Plan) -> NativeEngine:
    graph, machine = checkpoint.graph, start_machine()
    source = RandomSource(plan_layout(checkpoint, "none"), machine)
    return NativeEngine(CudaBackend(graph, plan, loading.open_card(), source, RandomEmbedding(graph.width), machine))


def _rates(extend: Callable[[list[int], bool], int], scale: Scale) -> dict[str, float]:
    """Tokens a second. `extend` gives the likeliest next token, so each call waits for the card."""
    prompt = [index % 256 for index in range(scale.prompt)]
    prefill = _median_seconds(lambda: extend(prompt, True), scale)
    token = extend(prompt[: scale.opening], True)

    def decode() -> None:
        nonlocal token
        for _ in range(scale.decoded):
            token = extend([token], False)

    return {"prefill": scale.prompt / prefill, "decode": scale.decoded / _median_seconds(decode, scale)}


def _median_seconds(work: Callable[[], object], scale: Scale) -> float:
    """After one round that is not timed."""
    times = []
    for _ in range(1 + scale.rounds):
        start = time.perf_counter()
        work()
        if scale.device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _memory(plan: Plan) -> dict[str, int]:
    """What is taken, beside what was planned. The card's figure includes any other program's."""
    with closing(card := loading.open_card()):
        free, total = card.cuda.mem_get_info(0)
    return {
        "layers_on_card": len(plan.gpu.layers) if plan.gpu else 0,
        "card_bytes": total - free,
        "card_bytes_planned": plan.bytes_in("gpu"),
        "host_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "host_bytes_planned": plan.total_bytes,
    }


def run(log: ResultsLog, key: str, tiny: bool) -> None:
    """`key` is one of gpu.py's steps."""
    scale = TINY if tiny else Scale()
    if key == "bus_bytes_per_s":
        bandwidth(log, scale)
    elif key.startswith("compile"):
        compile_kernels(scale, key.split()[1])
    elif key.startswith("transformers"):
        peer(log, scale, key)
    else:
        model, _, gigabytes, _ = key.split()
        (resident if model == "8B" else streamed)(log, scale, key, int(gigabytes) * 10**9)
