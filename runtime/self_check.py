"""Compares a device with the CPU on small random models: `python -m edge_rag.runtime.self_check DEVICE`.

Between them they take a prompt, single tokens, uneven eviction, the compressed head, MLA, MoE, Gemma's
windows and streaming through the device, with 4-, 5-, 6- and 8-bit weights.
"""

import math
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.devices import Device, package_of
from edge_rag.runtime.errors import DeviceFull, ModelFault, Unsupported
from edge_rag.runtime.families import graph_of
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.head.fit import fit
from edge_rag.runtime.kv.cache import span
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.plan import Plan
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.disk import PAGE

PASSED = "The device agrees with the CPU."
# Of a token's logits, as a share of their size. Rounding the activations, as the CPU does, gives up to 0.06.
MOST_ERROR = 0.12
FULL_STATUS = 75  # the exit status when the device had no room for the check
_LATER_TOKENS = 24  # of a context, after the prompt

_DENSE = {"model_type": "qwen3", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "rope_theta": 1000}
_DENSE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# On a card, only sizes like a real model's reach cuBLAS, unsplit attention and the loops over columns and cached rows.
_LARGE = _DENSE | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "intermediate_size": 4352}
# Every expert is used, so that rounding cannot change the choice.
_SPARSE = _DENSE | {"model_type": "deepseek_v2", "first_k_dense_replace": 1, "n_shared_experts": 0}
_SPARSE |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_SPARSE |= {"kv_lora_rank": 64, "q_lora_rank": 0, "qk_nope_head_dim": 32, "v_head_dim": 32}
# All of Gemma 4 at once: windows, shared rows, per-layer embeddings and experts beside a dense network.
_GEMMA = _DENSE | {"model_type": "gemma4_text", "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
_GEMMA |= {"global_head_dim": 32, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA |= {"sliding_window": 12, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}
_GEMMA |= {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class _Trial:
    name: str
    checkpoint: Checkpoint
    quantize: str
    compressed_head: bool = False
    streamed: bool = False
    prompt: int = 40  # tokens


def check(device: Device, folder: Path, large: bool = False) -> None:
    """Raises ModelFault, or whatever the device does. `folder` is for the models. `large` is too slow to emulate."""
    dense, sparse = (
        random_model(folder / "dense", _DENSE | {"attention_bias": True}),
        random_model(folder / "sparse", _SPARSE),
    )
    trials = [
        _Trial("a dense model", dense, "q4"),
        _Trial("a compressed head", dense, "q4", compressed_head=True),
        _Trial("experts", sparse, "q8"),
        _Trial("streamed weights", sparse, "q8", streamed=True),
        _Trial("Gemma's operations", random_model(folder / "gemma", _GEMMA), "q8"),
    ]
    if large:
        trials.append(
            _Trial(
                "a long prompt", random_model(folder / "large", _LARGE | {"attention_bias": True}), "q4", prompt=1100
            )
        )
    for trial in trials:
        expected = dict(_results(package_of("cpu"), replace(trial, streamed=False)))
        for what, found in dict(_results(device, trial)).items():
            errors = np.linalg.norm(found - expected[what], axis=1) / np.linalg.norm(expected[what], axis=1)
            if not errors.max() <= MOST_ERROR:
                raise ModelFault(f"with {trial.name}, logits for {what} differ from the CPU's by {errors.max():.0%}")


def least_plan(device: Device, checkpoint: Checkpoint, quantize: str, context: int) -> tuple[int, Plan]:
    """The least `gpu_memory` that a tiny model runs in, and the plan for that and the least of the host's memory."""

    def plan(gpu_memory: int) -> Plan:
        return device.planner(checkpoint, quantize=quantize, gpu_memory=gpu_memory).smallest(context)

    def is_enough(gpu_memory: int) -> bool:
        with suppress(Unsupported):
            return bool(plan(gpu_memory))
        return False

    least = PAGE * bisect_left(range(0, 1 << 32, PAGE), True, lo=1, key=is_enough)
    return least, plan(least)


def _results(device: Device, trial: _Trial) -> Iterator[tuple[str, NDArray[np.float32]]]:
    checkpoint, graph, random = trial.checkpoint, trial.checkpoint.graph, np.random.default_rng(0)
    tokens, head = random.integers(graph.vocabulary, size=trial.prompt + 6).tolist(), None
    context = trial.prompt + _LATER_TOKENS
    if trial.compressed_head:
        machine = start_machine(1)
        with closing(exact_rows(checkpoint, machine)) as rows:
            factors = fit(rows, random.standard_normal((512, graph.width), np.float32), machine)
        head = ArcWeights(factors, checkpoint, rescoring=False)
    plan = least_plan(device, checkpoint, trial.quantize, context)[1] if trial.streamed else None
    folder = checkpoint.files[0].parent
    engine = device.load_engine(
        checkpoint, folder, context=context, plan=plan, threads=1, quantize=trial.quantize, head=head
    )
    with closing(engine):
        yield "a prompt", engine.extend(tokens[: trial.prompt], 4)
        yield "single tokens", np.vstack([engine.extend([token]) for token in tokens[trial.prompt : -3]])
        if not (graph.mla or head):
            cache, count = engine.backend.cache, len(engine.tokens)
            cache.evict([span(0, count)[:: 2 + each] for each in range(cache.count)], count, 0)
            yield "a compressed cache", np.vstack([engine.extend([token]) for token in tokens[-3:]])


def random_model(path: Path, settings: Mapping[str, object]) -> Checkpoint:
    """Of the shape that a config.json with these settings describes."""
    graph, random, tensors = graph_of(settings), np.random.default_rng(0), {}
    with path.open("wb") as file:
        for name, shape in graph.tensors():
            noise = random.standard_normal(shape, np.float32)
            tensors[name] = StoredTensor(path, file.tell(), TENSOR_TYPES["F32"], shape)
            values = 1 + noise / 5 if "norm" in name else noise / math.sqrt(shape[-1])
            if name.endswith("attn_q_norm.weight") and graph.attentions[0].scale == 1:
                values /= shape[-1]  # or attention would be so sharp as to magnify all rounding
            file.write(values.tobytes())
    return Checkpoint(path.name, "safetensors", (path,), graph, tensors, path.name, Settings(path, {}))


def main(device: str) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            package = package_of(device)
            check(package, Path(folder), large=device == "cuda" and package.probe().automatic)
        except DeviceFull:
            sys.exit(FULL_STATUS)
        except ModelFault as fault:
            sys.exit(str(fault))
    print(PASSED)


if __name__ == "__main__":
    main(sys.argv[1])
