"""The models that may be the default, best first, and how each would suit this machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from edge_rag import runtime
from edge_rag.models import library_memory
from edge_rag.runtime import COMFORTABLE_CONTEXT, Options, device_choice, format_size, machine, memory, process_bytes

PATIENCE_S = 15
TYPICAL_PROMPT_TOKENS = 500
SCRATCH_BYTES = 100_000_000
_GPU_SCRATCH_BYTES = 1_300_000_000  # with CUDA's context, and what its planner leaves free


@dataclass(frozen=True)
class Candidate:
    """Enough about a model to judge it before it is downloaded."""

    name: str
    model: str
    layer_parameters: float  # that a prompt's token is multiplied by
    weight_bytes: float  # in memory, as run by default
    kv_bytes_per_token: int  # in F16: 2 tensors x layers x KV heads x head size x 2 bytes
    vocabulary: int
    # The config.json of a small model that needs the same operations, from which the runtime says what can run it.
    sketch: Mapping[str, Any] = field(compare=False)
    window_bytes: int = 0  # the KV of layers that keep only a window, which the context does not change

    def memory_needed(self, context: int | None) -> int:
        """To keep all of it in memory."""
        beside = process_bytes(self.vocabulary) + library_memory.USUAL_BYTES + SCRATCH_BYTES
        return self.own_bytes(context) + beside

    def own_bytes(self, context: int | None) -> int:
        return int(self.weight_bytes) + self.window_bytes + self.kv_bytes_per_token * (context or COMFORTABLE_CONTEXT)

    def first_token_s(self, operations_per_s: float) -> float:
        return 2 * self.layer_parameters * TYPICAL_PROMPT_TOKENS / (operations_per_s * machine.SUSTAINED_SHARE)


_SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
_LLAMA, _QWEN3, _SMOLLM3 = ({**_SIZES, "model_type": kind} for kind in ("llama", "qwen3", "smollm3"))
_GEMMA = _SIZES | {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_E = _GEMMA | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}
_GEMMA_DENSE = _GEMMA | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_GEMMA_MIXTURE = _GEMMA_DENSE | {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
_GEMMA_MIXTURE |= {"moe_intermediate_size": 32}


def _gemma(
    size: str, parameters: float, weight_bytes: float, heads: tuple[int, int], rows: int, sketch: Mapping[str, Any]
) -> Candidate:
    """`heads` are the KV heads of all the global layers, and of all the windowed ones, each of which holds `rows`."""
    model, kv_bytes, window_bytes = f"google/gemma-4-{size}-it-qat-q4_0-gguf", 4 * 512 * heads[0], 4 * 256 * heads[1]
    return Candidate(f"Gemma 4 {size}", model, parameters, weight_bytes, kv_bytes, 262144, sketch, window_bytes * rows)


RANKED = (
    _gemma("26B-A4B", 3.07e9, 14.4e9, (5 * 2, 25 * 8), 3392, _GEMMA_MIXTURE),
    _gemma("12B", 10.9e9, 7.0e9, (8 * 1, 40 * 8), 3392, _GEMMA_DENSE),
    # An E model leaves its per-layer embeddings on the disk, and a prompt skips its layers that write no KV.
    _gemma("E4B", 2.3e9, 2.9e9, (4 * 2, 20 * 2), 2368, _GEMMA_E),
    Candidate(
        "Qwen3-4B-Instruct-2507",
        "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M",
        3.63e9,
        2.7e9,
        4 * 36 * 8 * 128,
        151936,
        _QWEN3,
    ),
    Candidate("Qwen3-8B", "Qwen/Qwen3-8B-GGUF:Q4_K_M", 6.95e9, 5.2e9, 4 * 36 * 8 * 128, 151936, _QWEN3),
    Candidate("Qwen3-4B", "Qwen/Qwen3-4B-GGUF:Q4_K_M", 3.63e9, 2.7e9, 4 * 36 * 8 * 128, 151936, _QWEN3),
    _gemma("E2B", 0.57e9, 1.5e9, (3 * 1, 12 * 1), 2368, _GEMMA_E),
    Candidate("SmolLM3-3B", "HuggingFaceTB/SmolLM3-3B", 2.81e9, 2.0e9, 4 * 36 * 4 * 128, 128256, _SMOLLM3),
    # Sized for Q8_0, in case the listing has nothing smaller.
    Candidate("Qwen3-1.7B", "Qwen/Qwen3-1.7B-GGUF", 1.41e9, 1.9e9, 4 * 28 * 8 * 128, 151936, _QWEN3),
    Candidate("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.61e9, 1.2e9, 4 * 24 * 32 * 64, 49152, _LLAMA),
    Candidate("SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct", 0.315e9, 0.3e9, 4 * 32 * 5 * 64, 49152, _LLAMA),
)


@dataclass(frozen=True)
class Assessment:
    room: int  # bytes of memory
    quick: list[Candidate]  # best first
    slow: list[Candidate]  # quickest first
    on_gpu: list[Candidate]
    unsupported: list[Candidate]
    objections: dict[Candidate, str]  # to each that is not quick, in words


def assess(options: Options, speed: float, device: str, gpu_bytes: int) -> Assessment:
    """A model that lies wholly on a GPU is taken to be quick. It must fit the host's memory too, in case that fails."""
    context = options.context
    room = min(options.budget, memory.installed_bytes()) if options.budget else memory.usable_bytes()
    runnable = [candidate for candidate in RANKED if runtime.can_run(candidate.sketch, device)]
    # If none fits, the smallest is streamed, or refused by the planner with the least that it needs.
    fitting = [candidate for candidate in runnable if candidate.memory_needed(context) <= room] or [RANKED[-1]]
    gpu_room = gpu_bytes - _GPU_SCRATCH_BYTES
    on_gpu = [candidate for candidate in fitting if candidate.own_bytes(context) <= gpu_room]
    quick = [candidate for candidate in fitting if candidate in on_gpu or candidate.first_token_s(speed) <= PATIENCE_S]
    slow = sorted((candidate for candidate in fitting if candidate not in quick), key=lambda c: c.layer_parameters)
    unsupported = [candidate for candidate in RANKED if candidate not in runnable]
    where = " on the CPU, and is too large for the GPU" if gpu_room > 0 else ""
    objections = {c: f"needs {format_size(c.memory_needed(context))}" for c in runnable if c not in fitting}
    objections |= {c: f"would take {c.first_token_s(speed):.0f} s to start{where}" for c in slow}
    objections |= dict.fromkeys(unsupported, f"does not run on {device_choice.LABELS[device]}")
    return Assessment(room, quick, slow, on_gpu, unsupported, objections)
