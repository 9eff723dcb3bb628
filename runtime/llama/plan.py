"""Turns memory budgets into llama.cpp's options, before anything is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from edge_rag.runtime.llama.engine import SNAPSHOTS
from edge_rag.runtime.llama.instance import MOST_LOGITS, Options
from edge_rag.runtime.llama.library import Gpu
from edge_rag.runtime.llama.model_file import ModelFile
from edge_rag.runtime.llama.prefix_cache import PIECE_BYTES
from edge_rag.runtime.llama.survey import Survey, survey
from edge_rag.runtime.machine import THREAD_BYTES
from edge_rag.runtime.plan import Part

_LONGEST_PLAIN_ATTENTION = 8192
_UNREPORTED_BYTES = 32_000_000  # llama.cpp's buffer for quantized activations, and the heap's slack
# Allowances for a GPU's driver and libraries, which have not been measured.
_GPU_RESERVE_BYTES = 600_000_000
_DRIVER_BYTES = 500_000_000


@dataclass(frozen=True)
class LlamaPlan:
    """Sizes are bytes of the host's memory, unless they say otherwise."""

    options: Options
    program_bytes: int
    weight_bytes: int
    kv_bytes: int
    snapshot_bytes: int
    scratch_bytes: int
    gpu_bytes: int = 0  # on a card with memory of its own
    draft: "LlamaPlan | None" = None
    resident: bool = True  # False if the system will have to page the weights
    spare_kv_bytes = 0  # llama.cpp's cache cannot grow

    @property
    def context(self) -> int:
        return self.options.context

    @property
    def total_bytes(self) -> int:
        return sum(part.bytes for part in self.parts() if part.place == "memory")

    def parts(self) -> list[Part]:
        how = "rearranged for this CPU" if self.options.repack else "mapped from the file"
        return [
            Part("llama.cpp and its tokenizer", self.program_bytes),
            Part(f"KV cache, {self.context:,} tokens", self.kv_bytes),
            Part("Copies of the recurrent state", self.snapshot_bytes),
            Part("Scratch", self.scratch_bytes),
            Part(f"Weights, {how}", self.weight_bytes, "memory" if self.resident else "disk"),
            Part("Draft model", self.draft.total_bytes if self.draft else 0),
            Part(f"Layers, {self.options.gpu_layers}, with their KV cache", self.gpu_bytes, "gpu"),
        ]


class LlamaPlanner:
    """For the given `contexts`, the longest first. A `draft` model runs on the CPU, with the same context."""

    def __init__(
        self,
        file: ModelFile,
        contexts: list[int],
        cache_folder: Path,
        *,
        kv_type: str = "f16",
        threads: int = 1,
        repack: bool = True,
        gpu: Gpu | None = None,
        gpu_memory: int | None = None,
        draft: "LlamaPlanner | None" = None,
    ) -> None:
        self._file, self._draft, self._may_repack = file, draft, repack
        self._choices = {
            context: Options(context, kv_type, _flash_attention(context, kv_type, gpu), threads, gpu=gpu)
            for context in contexts
        }
        self._gpu_room = min(gpu.free_bytes, gpu_memory or gpu.free_bytes) if gpu else 0
        self.survey: Survey = survey(file, list(self._choices.values()), cache_folder)

    @property
    def is_recurrent(self) -> bool:
        return any(needs.snapshot for needs in self.survey.needs.values())

    def plans(self) -> Iterator[LlamaPlan]:
        """The best first."""
        for context in self._choices:
            for repack in (True, False) if self._may_repack else (False,):
                yield self.plan(context, repack)

    def plan(self, context: int, repack: bool) -> LlamaPlan:
        file, needs, options = self._file, self.survey.needs[context], self._choices[context]
        weights, kv, gpu_layers, gpu_bytes = file.weight_bytes, needs.cache, 0, 0
        offloaded = list(accumulate(file.offloaded_bytes()))
        layers = max(file.layers, 1)
        # Logits are held by llama.cpp and by the sampler. A state passes to its file one layer's keys at a time.
        scratch = needs.scratch + 2 * MOST_LOGITS * 4 * self.survey.vocabulary + kv // layers + 2 * PIECE_BYTES
        scratch += _UNREPORTED_BYTES + options.threads * THREAD_BYTES
        if repack:  # a tied head gets a copy, and each tensor is read whole before it is rearranged
            weights += file.shared_head_bytes
            scratch = max(scratch, max(file.tensor_bytes.values()) - kv)

        if options.gpu:
            fixed = needs.scratch + _GPU_RESERVE_BYTES
            costs = [fixed + size + kv * count // layers for count, size in enumerate(offloaded)]
            gpu_layers = sum(cost <= self._gpu_room for cost in costs)
            scratch += _DRIVER_BYTES
            if gpu_layers and not options.gpu.shares_memory:
                gpu_bytes = costs[gpu_layers - 1]
                kv -= kv * (gpu_layers - 1) // layers
                weights -= offloaded[gpu_layers - 1] if repack else 0  # a mapped page stays once it has been read
        return LlamaPlan(
            replace(options, repack=repack, gpu_layers=gpu_layers),
            self.survey.program_bytes,
            weights,
            kv,
            (2 * SNAPSHOTS + 1) * needs.snapshot,  # with those of an entry that is being read
            scratch,
            gpu_bytes,
            self._draft.plan(context, repack) if self._draft else None,
        )


def _flash_attention(context: int, kv_type: str, gpu: Gpu | None) -> int:
    """Quantized values need it. On a CPU plain attention is the faster, but its scratch grows with the context."""
    return 1 if kv_type != "f16" else -1 if gpu or context > _LONGEST_PLAIN_ATTENTION else 0
