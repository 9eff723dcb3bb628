"""Real models' sizes: the workspace that they are promised, and offsets that 32 bits cannot hold."""

from dataclasses import replace

import numpy as np
import pytest

from edge_rag.runtime.backends.cuda.kernels.sizes import workspace_bytes
from edge_rag.runtime.backends.cuda.kernels.tiles import TABLE
from edge_rag.runtime.config import Latent, Mixture, ModelConfig
from edge_rag.runtime.weights.layout import PackedTensor
from tests.kernels_cpu.harness import random_rows

pytestmark = pytest.mark.slow

DENSE = ModelConfig("llama", 151936, 8192, 1, 64, 8, 128, 28672, 4096, 1e-6, (), 1.0, True, False, False, False)
MODELS = {
    "70B": DENSE,
    "tiny": replace(DENSE, vocabulary=300, width=64, heads=4, kv_heads=2, head_size=16, feed_forward=96),
    "mixture": replace(DENSE, width=2048, heads=32, feed_forward=768, mixture=Mixture((0,), 128, 8, 768)),
    "latent": replace(
        DENSE,
        width=7168,
        heads=128,
        kv_heads=1,
        head_size=64,
        mixture=Mixture((0,), 256, 8, 2048, 2048),
        latent=Latent(512, 1536, 128, 128, 0.1),
    ),
}


@pytest.mark.parametrize("capability", TABLE)
@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_the_promised_workspace_is_enough_and_grids_are_legal(kernels, monkeypatch, config, capability):
    from triton.runtime.jit import KernelInterface

    from tests.runtime.cuda.kernels.compiling import empty, layer_cache, matrix, torch

    grids = []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda _, grid: lambda *a, **k: grids.append(grid))
    monkeypatch.setattr(kernels.launching, "capability", lambda: capability)
    width, heads, attended = config.width, config.heads, config.heads * config.value_size
    cache = layer_cache(config.kv_heads, config.head_size, config.value_size, torch.float16)
    for tokens in (1, 8, 9, 32, 100, 2048):
        workspace, x = empty(workspace_bytes(config, tokens), dtype=torch.uint8), empty(tokens, width)
        shapes = [(config.feed_forward, width), (width, config.feed_forward), (width, attended)]
        for rows, columns in [*shapes, (config.vocabulary, width)]:
            operands = empty(tokens, columns), [matrix("Q8_0", rows, columns)], [empty(tokens, rows)]
            kernels.products.linear(*operands, workspace)
        head = matrix("ARC", config.vocabulary, width + 32), matrix("F16", 32, width), empty(width + 32)
        kernels.products.arc_logits(x, *head, empty(tokens, config.vocabulary), workspace)
        queries = empty(tokens, heads * config.head_size)
        kernels.attention.attend(queries, cache, empty(tokens, attended), 1.0, workspace)
        kernels.scoring.score(queries, cache, empty(tokens), 4, 9, 0, empty(heads, 9), workspace)
        if mixture := config.mixture:
            up, down = (PackedTensor("Q8_0", (mixture.feed_forward, width)[::order], 0, 0) for order in (1, -1))
            experts = kernels.experts.Experts(workspace, empty(mixture.experts), up, up, down)
            kernels.experts.add_experts(x, x, *[empty(tokens, mixture.used)] * 2, experts, workspace)
    assert all(min(grid) > 0 and max(grid[1:], default=0) < 1 << 16 for grid in grids)


def test_the_last_rows_of_a_huge_matrix(kernels):
    source, weights = random_rows(np.random.default_rng(0), "F16", 64, 8192)
    last = kernels.put(kernels.packed("F16", source, 8192))
    data = last.new_empty(2 * 151936 * 8192)
    data[-len(last) :] = last
    output = kernels.blank(3, 8192)
    kernels.products.unpack(kernels.formats.Matrix("F16", 151936, 8192, data), 151933, output)
    np.testing.assert_array_equal(kernels.get(output), weights[-3:])


def test_a_head_far_into_a_huge_pool(kernels):
    start, size = 1 << 24, 128
    pool = kernels.put(np.zeros(1, np.float16)).new_empty(start + 1, size)
    cache = kernels.cache.LayerCache(pool, pool, *kernels.put(np.array([[start], [0]], np.int32)))
    row = np.arange(size)[None] / 8
    queries, output, unturned = kernels.rows(row), kernels.blank(1, size), kernels.rows(row < size / 16)
    kernels.cache.rotate_and_append(queries, kernels.rows(row), kernels.rows(row), unturned, True, cache)
    kernels.attention.attend(queries, cache, output, 0.01, kernels.workspace())
    np.testing.assert_array_equal(pool[start:].cpu().numpy(), row)
    np.testing.assert_allclose(kernels.get(output), row, rtol=1e-6)
