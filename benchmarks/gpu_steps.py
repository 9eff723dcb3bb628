"""The measurements of benchmarks/gpu.py. Each runs in a process of its own, and saves its results as they arrive."""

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

from benchmarks.gpu_models import SHAPES, RandomEmbedding, RandomSource, layout_of
from benchmarks.results_log import ResultsLog
from edge_rag.runtime.backends import cuda
from edge_rag.runtime.backends.cuda import loading, planning, sizes
from edge_rag.runtime.backends.cuda.backend import CudaBackend
from edge_rag.runtime.backends.cuda.plan import CudaPlan, CudaPlanner, Tier
from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.machine import default_threads, start_machine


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
    from transformers import AutoModelForCausalLM, Qwen3Config

    shape = SHAPES[f"{scale.prefix}8B"]
    config = Qwen3Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.feed_forward,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
    )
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
    config = SHAPES[f"{scale.prefix}8B"]
    plan = _plan(config, planning.card_room(budget), scale.prompt + scale.decoded)
    with closing(_engine(config, plan)) as engine:

        def extend(tokens: list[int], afresh: bool) -> int:
            if afresh:
                engine.truncate(0)
            return int(engine.extend(tokens).argmax())

        rates = _rates(extend, scale)
        weights = plan.card_weight_bytes + plan.ram_bytes + plan.head_bytes
        log.measure(key, lambda: rates | {"weight_bytes": weights} | _memory(plan))


def streamed(log: ResultsLog, scale: Scale, key: str, budget: int) -> None:
    """With all the overflow crossing the bus, and then with the CPU multiplying by it."""
    config, room = SHAPES[f"{scale.prefix}70B"], planning.card_room(budget)
    if scale is TINY:
        room = _plan(config, room, 256).card_bytes - 1
    plan = _plan(config, room, 256 if scale is TINY else 2048)
    if not plan.resident:
        sys.exit(f"This needs {(plan.ram_bytes + plan.disk_bytes) / 1e9:.0f} GB of free memory on the host.")
    with closing(_engine(config, plan)) as engine:
        backend = engine.backend
        assert isinstance(backend, CudaBackend)

        def rate(cpu_tokens: int) -> dict[str, Any]:
            backend.plan = replace(plan, cpu_layer_tokens=cpu_tokens)
            watch = None if cpu_tokens else lambda share: None  # generation watches a pass that streams
            seconds = _median_seconds(
                lambda: [engine.extend([1], 1, watch) for _ in range(scale.streamed)], replace(scale, rounds=1)
            )
            facts = {"streamed_bytes": plan.ram_bytes, "pinned": backend.card.all_pinned}
            return (
                {"decode": scale.streamed / seconds, "planner_chose_cpu": plan.cpu_layer_tokens > 0}
                | facts
                | _memory(plan)
            )

        log.measure(key, lambda: rate(0))
        log.measure(f"{key}, CPU", lambda: rate(1))


def compile_kernels(scale: Scale, model: str) -> None:
    """Loading two layers leaves the kernels for them all in Triton's cache."""
    config = replace(SHAPES[scale.prefix + model], layers=2)
    _engine(config, _plan(config, planning.card_room(None), scale.prompt)).close()


def _plan(config: ModelConfig, room: int, context: int) -> CudaPlan:
    planner = CudaPlanner(config, layout := layout_of(config), room)
    plan = planner.within(int(0.9 * psutil.virtual_memory().available), context) or planner.smallest(context)
    return loading.with_cpu(plan, config, layout, default_threads())


def _engine(config: ModelConfig, plan: CudaPlan) -> NativeEngine:
    machine = start_machine()
    source = RandomSource(layout_of(config), machine)
    return loading.engine_on(
        CudaBackend(config, plan, loading.open_card(), source, RandomEmbedding(config.width), machine)
    )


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


def _memory(plan: CudaPlan) -> dict[str, int]:
    """What is taken, beside what was planned. The card's figure includes any other program's."""
    with closing(card := loading.open_card()):
        free, total = card.cuda.mem_get_info(0)
    return {
        "layers_on_card": plan.layers.count(Tier.CARD),
        "card_bytes": total - free,
        "card_bytes_planned": plan.card_bytes + sizes.CONTEXT_BYTES,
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
