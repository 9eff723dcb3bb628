"""Real models' sizes: the workspace that they are promised, and offsets that 32 bits cannot hold."""

import numpy as np
import pytest

from benchmarks.experts.shapes import DEEPSEEK_V3
from benchmarks.gpu.models import SHAPES
from edge_rag.runtime.backends.cuda.kernels.sizes import workspace_bytes
from edge_rag.runtime.backends.cuda.kernels.tiles import TABLE
from edge_rag.runtime.families import graph_of
from edge_rag.runtime.weights.layout import PackedTensor
from tests.kernels_cpu.harness import random_rows

pytestmark = pytest.mark.slow

TINY = {"vocab_size": 300, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "70B": SHAPES["70B"],
    "tiny": SHAPES["70B"] | TINY | {"intermediate_size": 96},
    "mixture": SHAPES["8B"] | {"model_type": "qwen3_moe", "hidden_size": 2048},
    "latent": DEEPSEEK_V3,
}


@pytest.mark.parametrize("capability", TABLE)
@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_the_promised_workspace_is_enough_and_grids_are_legal(kernels, monkeypatch, settings, capability):
    from triton.runtime.jit import KernelInterface

    from tests.runtime.cuda.kernels.compiling import empty, layer_cache, matrix, torch

    grids = []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda _, grid: lambda *a, **k: grids.append(grid))
    monkeypatch.setattr(kernels.launching, "capability", lambda: capability)
    graph = graph_of(settings)
    width, heads, attended, kv = graph.width, graph.heads, graph.heads * graph.kv.value_size, graph.kv
    cache = layer_cache(kv.heads, kv.key_size, kv.value_size, torch.float16)
    for tokens in (1, 8, 9, 32, 100, 2048):
        workspace, x = empty(workspace_bytes(graph, tokens), dtype=torch.uint8), empty(tokens, width)
        shapes = {shape for layer in graph.layers for _, shape in layer.weights if len(shape) == 2}
        for rows, columns in [*shapes, (graph.vocabulary, width)]:
            operands = empty(tokens, columns), [matrix("Q8_0", rows, columns)], [empty(tokens, rows)]
            kernels.products.linear(*operands, workspace)
        head = matrix("ARC", graph.vocabulary, width + 32), matrix("F16", 32, width), empty(width + 32)
        kernels.products.arc_logits(x, *head, empty(tokens, graph.vocabulary), workspace)
        queries = empty(tokens, heads * kv.key_size)
        kernels.attention.attend(queries, cache, empty(tokens, attended), 1.0, workspace)
        kernels.scoring.score(queries, cache, 1.0, empty(tokens), 4, 9, 0, empty(heads, 9), workspace)
        if mixture := graph.moe:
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
