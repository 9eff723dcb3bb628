"""llama.cpp's part in planning and loading a model."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from edge_rag.kernels_cpu.cpus import fast_cores
from edge_rag.runtime import memory
from edge_rag.runtime.device_choice import GPU_MEMORY_UNUSED
from edge_rag.runtime.devices import DevicePlanner
from edge_rag.runtime.drafting import DraftModel
from edge_rag.runtime.errors import ModelFault, Unavailable, Unsupported, require
from edge_rag.runtime.llama import library
from edge_rag.runtime.llama.engine import LlamaEngine
from edge_rag.runtime.llama.model_file import ModelFile
from edge_rag.runtime.llama.plan import LlamaPlan, LlamaPlanner
from edge_rag.runtime.llama.prefix_cache import LlamaPrefixCache
from edge_rag.runtime.options import Host, Options
from edge_rag.runtime.placement import INTERPRETER_BYTES, Loaded, Placement, Setup
from edge_rag.runtime.plan import COMFORTABLE_CONTEXT, contexts_to_try
from edge_rag.runtime.progress import counter, notify

_HEAD_REASON = "llama.cpp uses the file's own."
_GPUS = {"cuda": ("cuda", "CUDA", "-DGGML_CUDA=on"), "mlx": ("metal", "Metal", "-DGGML_METAL=on")}  # by --device


@dataclass(frozen=True)
class _Choices:
    """A planner over plans that are made already, the best first."""

    plans: list[LlamaPlan]
    longest_context: int

    def smallest(self, context: int | None = None) -> LlamaPlan:
        return min(self.plans, key=lambda plan: plan.total_bytes)

    def within(self, room: int, context: int | None = None, max_tokens: int = 0) -> LlamaPlan | None:
        return next((plan for plan in self.plans if plan.total_bytes <= room), None)


class LlamaSetup(Setup):
    engine = "llama"
    even_so = "since llama.cpp cannot stream it from the disk"
    process_bytes = INTERPRETER_BYTES  # its tokenizer is in its own plan

    def __init__(self, name: str, file: ModelFile, draft: ModelFile | None, options: Options, host: Host) -> None:
        super().__init__(name, options, host)
        require(
            options.head in ("auto", "dense"), f"llama.cpp has no compressed head. Use --head auto, not {options.head}."
        )
        require(
            options.quantize in ("q4", "none"),  # the default, or what happens
            f"llama.cpp runs {name} as it is. Drop --quantize q8, or if that is a setting, pass --quantize none.",
        )
        self.file, self.draft, self.settings = file, draft, file.settings
        self.longest_context = min(each.longest_context for each in (file, draft) if each)
        self.fingerprint = file.fingerprint
        self._gpu: library.Gpu | None = None

    def best_device(self) -> str:
        options = self.options
        if options.device in _GPUS:
            kind, label, switch = _GPUS[options.device]
            self._gpu = next((gpu for gpu in library.gpus() if gpu.kind == kind), None)
            how = f"set CMAKE_ARGS to {switch} and run " if sys.platform == "win32" else f'CMAKE_ARGS="{switch}" '
            if not self._gpu:
                raise Unavailable(
                    f"This llama.cpp finds no {label} device. Use --device cpu, or if you have one, build llama.cpp "
                    f"for it: {how}{library.REINSTALL}"
                )
        elif options.device == "auto":
            self._gpu = next(iter(library.gpus()), None)
        if not self._gpu and options.gpu_memory is not None:
            no_gpu = "--gpu-memory has no effect, since this llama.cpp finds no GPU."
            notify(options.progress, GPU_MEMORY_UNUSED if options.device == "cpu" else no_gpu)
        return self._gpu.kind if self._gpu else "cpu"

    def planner(self, device: str, gpu_memory: int | None) -> DevicePlanner:
        options, gpu = self.options, None if device == "cpu" else self._gpu
        contexts = [options.context] if options.context else contexts_to_try(self.longest_context, options.reply_tokens)
        threads = options.threads or fast_cores()
        shared: dict[str, Any] = {"kv_type": options.kv_type, "threads": threads, "repack": options.pack}
        folder = self.host.packed_folder
        draft = LlamaPlanner(self.draft, contexts, folder, **shared) if self.draft else None
        main = LlamaPlanner(self.file, contexts, folder, **shared, gpu=gpu, gpu_memory=gpu_memory, draft=draft)
        if draft and (main.is_recurrent or draft.is_recurrent):
            which = self.name if main.is_recurrent else options.draft
            raise ModelFault(f"{which} has a recurrent state, which cannot take back a wrong guess. Drop --draft.")
        plans = [plan for plan in main.plans() if plan.options.gpu_layers or not gpu]
        if gpu and not plans:
            no_room = f"No part of {self.name} fits in what may be used of {gpu.description}"
            raise Unsupported(f"{no_room}. Raise --gpu-memory, or use --device cpu.")
        if options.budget is None:  # with none to keep, the system can page the weights of the last, which is mapped
            plans = [plan for plan in plans if plan.context >= min(COMFORTABLE_CONTEXT, plans[0].context)]
            plans.append(replace(plans[-1], resident=False))
        return _Choices(plans, self.longest_context)

    def load(self, placement: Placement, closers: ExitStack) -> Loaded:
        name, plan, progress = self.name, placement.plan, self.options.progress
        assert isinstance(plan, LlamaPlan)
        memory.release_freed()
        report = counter(progress, "prepare", f"Loading {name}", "bytes")
        engine, drafter = closers.enter_context(closing(LlamaEngine(self.file, plan.options, report))), None
        if self.draft and plan.draft:
            drafting = closers.enter_context(closing(LlamaEngine(self.draft, plan.draft.options)))
            self.check_draft(engine.tokenizer, drafting.tokenizer)
            drafter = DraftModel(drafting, min(each.tokenizer.vocabulary.size for each in (engine, drafting)))
        memory.release_freed()
        if engine.is_recurrent and self.options.speculate:
            notify(progress, f"{name} has a recurrent state, which cannot take back a guess, so speculation is off.")
        prefixes = LlamaPrefixCache(engine, self.store, self.file.name, self.host.version)
        return Loaded(
            placement, engine, engine.tokenizer, prefixes, "dense", _HEAD_REASON, drafter, not engine.is_recurrent
        )

    def fit_head(self, texts: Iterable[str] | None) -> dict[str, Any]:
        return {"bytes": None, "fit": None}

    def describe(self, placement: Placement) -> dict[str, Any]:
        return {"head": "dense", "head_reason": _HEAD_REASON, "layers": self.file.layers}
