"""Everything that is decided about a model on llama.cpp before any of its weights is read."""

import sys
from dataclasses import dataclass, replace

from edge_rag import library_memory, memory, paths
from edge_rag.devices import GPU_MEMORY_UNUSED
from edge_rag.errors import ModelError, require
from edge_rag.model_request import ModelRequest
from edge_rag.model_setup import locate
from edge_rag.placement import INTERPRETER_BYTES, Placement
from edge_rag.progress import notify
from edge_rag.runtime import machine
from edge_rag.runtime.checkpoint import is_gguf
from edge_rag.runtime.llama import library
from edge_rag.runtime.llama.model_file import ModelFile, open_model_file
from edge_rag.runtime.llama.plan import LlamaPlan, LlamaPlanner
from edge_rag.runtime.plan import COMFORTABLE_CONTEXT, contexts_to_try
from edge_rag.sizes import format_size

HEAD_REASON = "llama.cpp uses the file's own."
_GPUS = {"cuda": ("cuda", "CUDA", "-DGGML_CUDA=on"), "mlx": ("metal", "Metal", "-DGGML_METAL=on")}  # by --device


@dataclass(frozen=True)
class LlamaSetup:
    name: str
    file: ModelFile
    draft: ModelFile | None
    plan: LlamaPlan
    placement: Placement

    @property
    def device(self) -> str:
        return self.plan.options.gpu.kind if self.plan.options.gpu else "cpu"


def plan_llama(request: ModelRequest, name: str, file: ModelFile) -> LlamaSetup:
    require(
        request.head in ("auto", "dense"), f"llama.cpp has no compressed head. Use --head auto, not {request.head}."
    )
    require(
        request.quantize in ("q4", "none"),  # the default, or what happens
        f"llama.cpp runs {name} as it is. Drop --quantize q8, or if that is a setting, pass --quantize none.",
    )
    draft = _open_draft(request)
    limit = min(each.longest_context for each in (file, draft) if each)
    require((request.context or 0) <= limit, f"{name} allows a context of at most {limit:,} tokens. Lower --context.")
    contexts = [request.context] if request.context else contexts_to_try(limit, request.max_tokens)

    def planner(file: ModelFile, gpu: library.Gpu | None = None, draft: LlamaPlanner | None = None) -> LlamaPlanner:
        return LlamaPlanner(
            file,
            contexts,
            paths.packed_folder(),
            kv_type=request.kv_type,
            threads=request.threads or machine.default_threads(),
            repack=request.pack,
            gpu=gpu,
            gpu_memory=request.gpu_budget,
            draft=draft,
        )

    gpu, drafting = _choose_gpu(request), planner(draft) if draft else None
    main = planner(file, gpu, drafting)
    if drafting and (main.is_recurrent or drafting.is_recurrent):
        which = name if main.is_recurrent else request.draft
        raise ModelError(f"{which} has a recurrent state, which cannot take back a wrong guess. Drop --draft.")
    plans = [plan for plan in main.plans() if plan.options.gpu_layers or not gpu]
    if gpu and not plans:
        no_room = f"No part of {name} fits in what may be used of {gpu.description}"
        if request.device != "auto":
            raise ModelError(f"{no_room}. Raise --gpu-memory, or use --device cpu.")
        notify(request.progress, f"{no_room}, so the CPU is used.")
        plans = list(planner(file, None, drafting).plans())
    return LlamaSetup(name, file, draft, *_place(request, name, plans))


def _open_draft(request: ModelRequest) -> ModelFile | None:
    if request.draft is None:
        return None
    _, path = locate(replace(request, model=request.draft))
    require(is_gguf(path), f"llama.cpp runs only GGUF files, and {request.draft} is not one. Name one as --draft.")
    return open_model_file(path)


def _choose_gpu(request: ModelRequest) -> library.Gpu | None:
    if request.device == "cpu":
        if request.gpu_memory is not None:
            notify(request.progress, GPU_MEMORY_UNUSED)
        return None
    if request.device == "auto":
        gpu = next(iter(library.gpus()), None)
        if not gpu and request.gpu_memory is not None:
            notify(request.progress, "--gpu-memory has no effect, since this llama.cpp finds no GPU.")
        return gpu
    kind, label, switch = _GPUS[request.device]
    if gpu := next((gpu for gpu in library.gpus() if gpu.kind == kind), None):
        return gpu
    setting = f"set CMAKE_ARGS to {switch} and run " if sys.platform == "win32" else f'CMAKE_ARGS="{switch}" '
    raise ModelError(
        f"This llama.cpp finds no {label} device. Use --device cpu, or if you have one, build llama.cpp for it: "
        f"{setting}{library.REINSTALL}"
    )


def _place(request: ModelRequest, name: str, plans: list[LlamaPlan]) -> tuple[LlamaPlan, Placement]:
    """llama.cpp cannot stream. With no budget to keep, the system can page its weights instead."""
    library_bytes = library_memory.needed() if request.with_library else 0
    room = min(request.budget or memory.usable_bytes(), memory.installed_bytes())
    placed = [(plan, Placement(room, INTERPRETER_BYTES, library_bytes, plan)) for plan in plans]
    if request.budget is None:
        placed = [each for each in placed if each[0].context >= min(COMFORTABLE_CONTEXT, plans[0].context)]
        paged = replace(placed[-1][0], resident=False)  # the last is mapped
        placed.append((paged, replace(placed[-1][1], plan=paged)))
    if fitting := next((each for each in placed if each[1].spare_bytes >= 0), None):
        return fitting

    least = min(placement.total_bytes for _, placement in placed)
    at_context = f" with a context of {request.context:,}" if request.context else ""
    limit = "--memory allows" if room == request.budget else "this machine has only"
    remedy = f"Use --memory {-(-least // 10**6)}MB or more, or" if least <= memory.installed_bytes() else "Use"
    raise ModelError(
        f"{name} needs at least {format_size(least)} of memory{at_context}, since llama.cpp cannot stream it from the "
        f"disk, but {limit} {format_size(room)}. {remedy} a smaller model{' or --context' if at_context else ''}."
    )
