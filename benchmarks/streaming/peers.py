"""Streaming beside the airllm package, and beside llama.cpp's memory map on a model larger than the machine."""

import json
import statistics
import subprocess
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.engine.runners import peer_engines
from benchmarks.harness import ROOT, ResultsLog, evict
from benchmarks.peers import llama_cpp_peer
from benchmarks.shared.models import checkpoint_folder, model_file
from benchmarks.shared.random_gguf import Type, write_random_gguf
from benchmarks.streaming.budgets import CONTEXT, PROMPT, generate
from edge_rag.runtime import machine
from edge_rag.runtime.estimate import disk_bytes_per_second

HUGE_TOKENS = 4


def against_airllm(log: ResultsLog, python: Path, quick: bool) -> None:
    shards = llama_cpp_peer.cache_folder() / "airllm"

    def airllm(tokens: int) -> dict[str, Any]:
        script = ROOT / "benchmarks/peers/airllm_run.py"
        command = [python, "-P", script, checkpoint_folder(), shards, PROMPT, str(tokens)]
        output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
        result: dict[str, Any] = json.loads(output.splitlines()[-1])
        return result

    if not shards.exists():
        airllm(1)  # splitting the checkpoint has a higher peak than running it
    for turn in range(1 if quick else 2):
        theirs = log.measure(f"airllm {turn}", partial(airllm, 3))
        cold, cached = statistics.mean(theirs["cold"]), statistics.mean(theirs["cached"])
        print(f"airllm: {cold:.1f} s a token, {cached:.1f} s from the page cache, in {theirs['peak'] / 1e6:.0f} MB")
        for kind in ("Q8_0", "Q4_K_M"):
            options = ("--memory", str(theirs["peak"]), "--context", str(CONTEXT))
            ours = log.measure(f"{kind} {turn}", partial(generate, model_file(kind), PROMPT, 12, *options))
            speed, peak = ours["decode_tokens_per_s"], ours["peak_memory_bytes"] / 1e6
            print(f"  {kind}: {speed:.2f} tokens/s in {peak:.0f} MB: {speed * cold:.0f}x, and {speed * cached:.0f}x")


def against_mmap(log: ResultsLog) -> None:
    path = llama_cpp_peer.cache_folder() / "Llama-70B-shape-Q4_K.gguf"

    def cold(run: partial[dict[str, Any]]) -> dict[str, Any]:
        if not path.exists():
            write_70b_shape(path)
        evict(path)
        return {"disk_bytes_per_s": disk_bytes_per_second(path, 5)} | run()

    ours = partial(generate, path, "Hello", 1 + HUGE_TOKENS, "--no-pack", "--context", str(CONTEXT))
    runs = {"all memory": ours, "llama.cpp": partial(_mapped, path), "within 4 GB": partial(ours, "--memory", "4GB")}
    results = {name: log.measure(name, partial(cold, run)) for name, run in runs.items()}
    path.unlink(missing_ok=True)
    for name, stats in results.items():
        ratio = stats["decode_tokens_per_s"] / results["llama.cpp"]["decode_tokens_per_s"]
        peak = f", peak {stats['peak_memory_bytes'] / 1e9:.2f} GB" if "peak_memory_bytes" in stats else ""
        print(f"{name}: {1 / stats['decode_tokens_per_s']:.1f} s a token, {ratio:.2f}x{peak}")


def _mapped(path: Path) -> dict[str, Any]:
    """Without its repacking, which would copy the weights into more memory than there is.

    Its loading reads the whole file, which warms it as the prompt's pass warms ours.
    """
    with peer_engines(path, CONTEXT, machine.default_threads(), ["llama.cpp"], repack=False) as peers:
        start = perf_counter()
        for token in range(HUGE_TOKENS):
            peers["llama.cpp"].extend([token])
        return {"decode_tokens_per_s": HUGE_TOKENS / (perf_counter() - start)}


def write_70b_shape(path: Path) -> None:
    """Llama-3-70B's shape, in Q4_K with a Q6_K head."""
    layers, width, feed_forward, keys, vocabulary = 80, 8192, 28672, 1024, 128256
    settings = {
        "block_count": layers,
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": feed_forward,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (feed_forward, width),
        "ffn_up": (feed_forward, width),
        "ffn_down": (width, feed_forward),
    }
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (vocabulary, width)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes["output_norm"] = (width,)
    tensors = {f"{name}.weight": (shape, Type.Q4_K if shape[1:] else Type.F32) for name, shape in shapes.items()}
    tensors["output.weight"] = ((vocabulary, width), Type.Q6_K)
    partial_file = path.with_suffix(".partial")
    write_random_gguf(partial_file, "llama", settings, tensors, "llama-bpe")
    partial_file.rename(path)
