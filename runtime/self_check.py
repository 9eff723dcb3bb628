"""Compares a device with the CPU on two tiny random models: `python -m edge_rag.runtime.self_check DEVICE`.

Between them they take a prompt, single tokens, uneven eviction, the compressed head, latent attention and experts
through the device's kernels, with 4-, 5-, 6- and 8-bit weights.
"""

import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.layout import expected_shapes
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.config import Latent, Mixture, ModelConfig
from edge_rag.runtime.devices import Device, Unsupported, package_of
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.head.arc_head import ArcWeights, exact_rows
from edge_rag.runtime.head.fit import fit
from edge_rag.runtime.native.kv_cache import span
from edge_rag.runtime.native.machine import start_machine
from edge_rag.runtime.tensors import TENSOR_TYPES, StoredTensor

PASSED = "The device agrees with the CPU."
# Of a token's logits, as a share of their size. Rounding the activations, as the CPU does, gives up to 0.06.
MOST_ERROR = 0.12
_PROMPT, _CONTEXT = 40, 64

_DENSE = ModelConfig(
    architecture="qwen3",
    vocabulary=256,
    width=256,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=64,
    feed_forward=256,
    max_context=_CONTEXT,
    norm_epsilon=1e-6,
    rope_frequencies=tuple(1000 ** (-pair / 32) for pair in range(32)),
    rope_magnitude=1.0,
    rope_pairs_neighbours=False,
    attention_bias=True,
    qk_norm=True,
    tied_head=False,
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


def check(device: Device, folder: Path) -> None:
    """Raises ModelFault, or whatever the device does. `folder` is for the models."""
    dense, sparse = random_model(folder / "dense", _DENSE), random_model(folder / "sparse", _SPARSE)
    _compare(device, dense, "q4", compressed_head=False)
    for checkpoint, quantize, compressed_head in (dense, "q4", True), (sparse, "q8", False):
        try:
            _compare(device, checkpoint, quantize, compressed_head)
        except Unsupported:  # it will refuse the user's as well
            continue


def _compare(device: Device, checkpoint: Checkpoint, quantize: str, compressed_head: bool) -> None:
    expected, found = (
        dict(_results(each, checkpoint, quantize, compressed_head)) for each in (package_of("cpu"), device)
    )
    for what, logits in expected.items():
        error = float((np.linalg.norm(found[what] - logits, axis=1) / np.linalg.norm(logits, axis=1)).max())
        if not error <= MOST_ERROR:
            model = "a compressed head" if compressed_head else f"a {checkpoint.name} model"
            raise ModelFault(f"with {model}, its logits for {what} differ from the CPU's by {error:.0%}")


def _results(
    device: Device, checkpoint: Checkpoint, quantize: str, compressed_head: bool
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    random, config = np.random.default_rng(0), checkpoint.config
    tokens, head = random.integers(config.vocabulary, size=_PROMPT + 6).tolist(), None
    if compressed_head:
        machine = start_machine(1)
        with closing(exact_rows(checkpoint, machine)) as rows:
            factors = fit(rows, random.standard_normal((512, config.width), np.float32), machine)
        head = ArcWeights(factors, checkpoint, rescoring=False)
    folder = checkpoint.files[0].parent
    engine = device.load_engine(checkpoint, folder, context=_CONTEXT, threads=1, quantize=quantize, head=head)
    with closing(engine):
        yield "a prompt", engine.extend(tokens[:_PROMPT], 4)
        yield "single tokens", np.vstack([engine.extend([token]) for token in tokens[_PROMPT:-3]])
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
            check(package_of(device), Path(folder))
        except ModelFault as fault:
            sys.exit(str(fault))
    print(PASSED)


if __name__ == "__main__":
    main(sys.argv[1])
