"""Compiles, with no card, what the launchers would launch on one. It needs a process without TRITON_INTERPRET.

    python -m tests.runtime.cuda.kernels.compiling CAPABILITY [PATTERN]

prints a line of JSON for each kernel that the cases matching PATTERN compile. Shapes are those of real models.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime.backends.cuda.kernels import (
    attention,
    cache,
    experts,
    formats,
    products,
    routing,
    rowwise,
    scoring,
)
from edge_rag.runtime.graph import Moe
from edge_rag.runtime.weights.layout import PackedTensor


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


WORKSPACE = empty(1 << 30, dtype=torch.uint8)


def matrix(kind, rows, columns):
    return formats.Matrix(kind, rows, columns, empty(_engine.packed_bytes(kind, rows, columns), dtype=torch.uint8))


def linear(tokens, columns, *shapes, add=False):
    matrices, outputs = [matrix(*shape, columns) for shape in shapes], [empty(tokens, rows) for _, rows in shapes]
    products.linear(empty(tokens, columns), matrices, outputs, WORKSPACE, add)


def gated(tokens, activation="silu"):
    gate = matrix("Q4_K", 12288, 4096)
    products.gated_linear(empty(tokens, 4096), gate, gate, empty(tokens, 12288), WORKSPACE, activation)


def per_head(tokens):
    products.head_linear(empty(tokens, 16 * 128), matrix("Q5_0", 16 * 512, 128), empty(tokens, 16 * 512), 16, WORKSPACE)


def one_type(kind):
    linear(1, 4096, (kind, 4096))
    linear(4, 4096, (kind, 4096))
    linear(33, 4096, (kind, 4096))
    products.unpack(matrix(kind, 4096, 4096), 0, empty(4096, 4096, dtype=torch.float16))


def arc_head():
    panels, projection = matrix("ARC", 151936, 8192 + 32), matrix("F16", 32, 8192)
    products.arc_logits(empty(1, 8192), panels, projection, empty(8192 + 32), empty(1, 151936), WORKSPACE)


def rows():
    rowwise.norm(empty(1, 4096), empty(4096), empty(1, 4096), 1e-6)
    rowwise.add(empty(1, 4096), empty(1, 4096))


def layer_cache(kv_heads, size, value_size, dtype):
    pools = empty(1 << 20, size, dtype=dtype), empty(1 << 20, value_size, dtype=dtype)
    scales = [empty(1 << 20)] * 2 if dtype == torch.int8 else []
    return cache.LayerCache(*pools, empty(kv_heads, dtype=torch.int64), empty(kv_heads, dtype=torch.int32), *scales)


def attend(heads, kv_heads, size, rank=0, dtype=torch.float16, neighbours=False, counts=(1, 2048)):
    value_size = rank or size
    held = layer_cache(kv_heads, size, value_size, dtype)
    q, k, v = empty(1, heads * size), empty(1, kv_heads * size), empty(1, kv_heads * value_size)
    extras = {} if neighbours else {"biases": (q[0], k[0], v[0]), "norms": (empty(size), empty(size))}
    cache.rotate_and_append(q, k, v, empty(1, size), neighbours, held, **extras)
    cache.rotate_and_append(q, k, v, None, neighbours, held, **extras)
    for tokens in counts:
        output = empty(tokens, heads * value_size)
        attention.attend(empty(tokens, heads * size), held, output, 0.1, WORKSPACE, output if rank else None)


def gemma():
    """A windowed layer, one that shares its rows, and a global one."""
    for size, window in (256, 512), (512, 0):
        held = replace(layer_cache(2, size, size, torch.float16), window=window, ring=1280 if window else 0)
        q, kv, norms = empty(1, 8 * size), empty(1, 2 * size), (empty(size), empty(size))
        cache.rotate_and_append(q, kv, kv, empty(1, size), False, held, norms=norms)
        cache.rotate_and_append(q, None, None, empty(1, size), False, held, norms=norms)
        for tokens in 1, 768:
            attention.attend(empty(tokens, 8 * size), held, empty(tokens, 8 * size), 1.0, WORKSPACE)
    for tokens in 1, 768:
        gated(tokens, "gelu")
    rowwise.merge(empty(1, 256), None, empty(1, 256), "gelu")
    route(Moe(128, 8, 704, normalized=True, scaled=True), True)


def partial_rope():
    q, kv = empty(1, 24 * 128), empty(1, 8 * 128)
    cache.rotate_and_append(q, kv, kv, empty(1, 96), False, layer_cache(8, 128, 128, torch.float16))


def score():
    held = layer_cache(8, 128, 128, torch.float16)
    scoring.score(empty(512, 4096), held, 0.1, empty(512), 4, 2000, 0, empty(32, 500), WORKSPACE)


def route(mixture, biased=False):
    chosen, bias = empty(1, mixture.used, dtype=torch.int32), empty(mixture.experts) if biased else None
    routing.route(empty(1, mixture.experts), bias, mixture, chosen, empty(1, mixture.used))


def run_experts(tokens):
    gate, down = PackedTensor("Q4_K", (768, 2048), 0, 0), PackedTensor("Q6_K", (2048, 768), 1 << 21, 0)
    pool = experts.Experts(WORKSPACE, empty(128, dtype=torch.int64), gate, gate, down)
    x = empty(tokens, 2048)
    experts.add_experts(x, x, empty(tokens, 8, dtype=torch.int32), empty(tokens, 8), pool, WORKSPACE)


CASES = {
    "qkv": partial(linear, 1, 4096, ("Q4_K", 4096), ("Q4_K", 1024), ("Q6_K", 1024)),
    "down": partial(linear, 1, 12288, ("Q6_K", 4096), add=True),
    "gated": partial(gated, 1),
    "speculation": partial(gated, 5),
    "narrow": partial(linear, 1, 512, ("Q4_K", 512)),
    "short": partial(linear, 16, 4096, ("Q4_K", 4096)),
    "medium": partial(linear, 200, 12288, ("Q4_K", 4096), add=True),
    "long": partial(gated, 2048),
    "router": partial(linear, 2048, 2048, ("F32", 128)),
    "per-head decode": partial(per_head, 1),
    "per-head prefill": partial(per_head, 2048),
    "arc": arc_head,
    "rows": rows,
    "attention": partial(attend, 32, 8, 128, counts=(1, 40, 2048)),
    "attention int8": partial(attend, 15, 5, 64, dtype=torch.int8, neighbours=True),
    "attention latent": partial(attend, 16, 1, 64, rank=512, neighbours=True),
    "gemma": gemma,
    "partial rope": partial_rope,
    "score": score,
    "route": partial(route, Moe(128, 8, 768, normalized=True)),
    "route groups": partial(route, Moe(256, 8, 2048, sigmoid=True, groups=8, groups_used=4), True),
    "route few": partial(route, Moe(5, 2, 64, sigmoid=True, groups=5, groups_used=2), True),
    "experts decode": partial(run_experts, 1),
    "experts prefill": partial(run_experts, 2048),
    **{f"type {kind}": partial(one_type, kind) for kind in formats.FORMATS if kind != "ARC"},
}


def compile_instead_of_launching(capability):
    """Returns the list to which each launch then adds its compiled kernel."""
    target, run, launched = GPUTarget("cuda", capability, 32), JITFunction.run, []
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )

    def compile_only(self, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        launched.append(run(self, *arguments, grid=grid, warmup=True, **options))

    JITFunction.run = compile_only
    return launched


def facts(kernel):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "mma": "mma.sync" in ptx or "wgmma.mma_async" in ptx,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v[24]\.b(?:32|64)|cp\.async\.cg", ptx)),
        "narrow_loads": len(re.findall(r"ld\.global\.b(?:8|16|32)\b", ptx)),
        "flushes": bool(re.search(r"(?:fma|mul)\S*\.ftz", ptx)),
    }


def main(capability, pattern=""):
    launched, seen = compile_instead_of_launching(int(capability)), set()
    for name, case in CASES.items():
        if re.search(pattern, name):
            case()
        for kernel in launched:
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                print(json.dumps({"case": name, **facts(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
