"""Compares a device with the CPU on small random models: `python -m edge_rag.runtime.self_check DEVICE`.

Between them they take a prompt, single tokens, uneven eviction, the compressed head, latent attention, experts
and streaming through the device, with 4-, 5-, 6- and 8-bit weights.
"""

import math
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.layout import expected_shapes
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.config import Latent, Mixture, ModelConfig
from edge_rag.runtime.devices import Device, DeviceFull, DevicePlan, Unsupported, package_of
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.head.fit import fit
from edge_rag.runtime.kv.cache import span
from edge_rag.runtime.machine import start_machine
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor
from edge_rag.runtime.weights.disk import PAGE

PASSED = "The device agrees with the CPU."
# Of a token's logits, as a share of their size. Rounding the activations, as the CPU does, gives up to 0.06.
MOST_ERROR = 0.12
FULL_STATUS = 75  # the exit status when the device had no room for the check
_LATER_TOKENS = 24  # of a context, after the prompt

_DENSE = ModelConfig(
    architecture="qwen3",
    vocabulary=256,
    width=256,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=64,
    feed_forward=256,
    max_context=2048,
    norm_epsilon=1e-6,
    rope_frequencies=tuple(1000 ** (-pair / 32) for pair in range(32)),
    rope_magnitude=1.0,
    rope_pairs_neighbours=False,
    attention_bias=True,
    qk_norm=True,
    tied_head=False,
)
# On a card, only sizes like a real model's reach cuBLAS, unsplit attention and the loops over columns and cached rows.
_LARGE = replace(
    _DENSE,
    heads=2,
    kv_heads=1,
    head_size=128,
    feed_forward=4352,
    rope_frequencies=tuple(1000 ** (-pair / 64) for pair in range(64)),
)
# Every expert is used, so that rounding cannot change the choice.
_SPARSE = replace(
    _DENSE,
    architecture="deepseek2",
    kv_heads=1,
    rope_pairs_neighbours=True,
    attention_bias=False,
    qk_norm=False,
    mixture=Mixture(layers=(1,), experts=4, used=4, feed_forward=64),
    latent=Latent(rank=64, query_rank=0, key_size=32, value_size=32, score_scale=96**-0.5),
)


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
    dense, sparse = random_model(folder / "dense", _DENSE), random_model(folder / "sparse", _SPARSE)
    trials = [
        _Trial("a dense model", dense, "q4"),
        _Trial("a compressed head", dense, "q4", compressed_head=True),
        _Trial("experts", sparse, "q8"),
        _Trial("streamed weights", sparse, "q8", streamed=True),
    ]
    if large:
        trials.append(_Trial("a long prompt", random_model(folder / "large", _LARGE), "q4", prompt=1100))
    for trial in trials:
        expected = dict(_results(package_of("cpu"), replace(trial, streamed=False)))
        for what, found in dict(_results(device, trial)).items():
            errors = np.linalg.norm(found - expected[what], axis=1) / np.linalg.norm(expected[what], axis=1)
            if not errors.max() <= MOST_ERROR:
                raise ModelFault(f"with {trial.name}, logits for {what} differ from the CPU's by {errors.max():.0%}")


def least_plan(device: Device, checkpoint: Checkpoint, quantize: str, context: int) -> tuple[int, DevicePlan]:
    """The least `gpu_memory` that a tiny model runs in, and the plan for that and the least of the host's memory."""

    def plan(gpu_memory: int) -> DevicePlan:
        return device.planner(
            checkpoint, quantize=quantize, kv_type="f16", threads=1, head_bytes=None, draft=None, gpu_memory=gpu_memory
        ).smallest(context)

    def is_enough(gpu_memory: int) -> bool:
        with suppress(Unsupported):
            return bool(plan(gpu_memory))
        return False

    least = PAGE * bisect_left(range(0, 1 << 32, PAGE), True, lo=1, key=is_enough)
    return least, plan(least)


def _results(device: Device, trial: _Trial) -> Iterator[tuple[str, NDArray[np.float32]]]:
    checkpoint, config, random = trial.checkpoint, trial.checkpoint.config, np.random.default_rng(0)
    tokens, head = random.integers(config.vocabulary, size=trial.prompt + 6).tolist(), None
    context = trial.prompt + _LATER_TOKENS
    if trial.compressed_head:
        machine = start_machine(1)
        with closing(exact_rows(checkpoint, machine)) as rows:
            factors = fit(rows, random.standard_normal((512, config.width), np.float32), machine)
        head = ArcWeights(factors, checkpoint, rescoring=False)
    plan = least_plan(device, checkpoint, trial.quantize, context)[1] if trial.streamed else None
    folder = checkpoint.files[0].parent
    engine = device.load_engine(
        checkpoint, folder, context=context, plan=plan, threads=1, quantize=trial.quantize, head=head
    )
    with closing(engine):
        yield "a prompt", engine.extend(tokens[: trial.prompt], 4)
        yield "single tokens", np.vstack([engine.extend([token]) for token in tokens[trial.prompt : -3]])
        if not (config.latent or head):
            cache, count = engine.kv_backend.cache, len(engine.tokens)
            cache.evict([span(0, count)[:: 2 + each] for each in range(cache.count)], count, 0)
            yield "a compressed cache", np.vstack([engine.extend([token]) for token in tokens[-3:]])


def random_model(path: Path, config: ModelConfig) -> Checkpoint:
    random, tensors = np.random.default_rng(0), {}
    with path.open("wb") as file:
        for name, shape in expected_shapes(config):
            values = random.standard_normal(shape, np.float32)
            tensors[name] = StoredTensor(path, file.tell(), TENSOR_TYPES["F32"], shape)
            file.write((1 + values / 5 if "norm" in name else values / math.sqrt(shape[-1])).tobytes())
    return Checkpoint(path.name, "safetensors", (path,), config, tensors, path.name, Settings(path, {}))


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
