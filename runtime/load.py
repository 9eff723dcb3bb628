"""From a model's files to a session: which engine runs it, on which device, and the one fall-back to the CPU."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from edge_rag.runtime import device_choice, llama
from edge_rag.runtime.backends.loading import lacked
from edge_rag.runtime.backends.setup import NativeSetup, open_native
from edge_rag.runtime.checkpoint import Checkpoint, is_gguf, open_checkpoint
from edge_rag.runtime.errors import DeviceFull, ModelFault, Unavailable, Unsupported, UnsupportedModel, require
from edge_rag.runtime.graph import COMMON_OPERATIONS
from edge_rag.runtime.llama.model_file import open_model_file
from edge_rag.runtime.options import Host, ModelFiles, Options
from edge_rag.runtime.placement import Placement, Setup
from edge_rag.runtime.plan import Part
from edge_rag.runtime.progress import notify
from edge_rag.runtime.session import Session
from edge_rag.runtime.sizes import format_size

T = TypeVar("T")

_NEEDS_EXTRA = f"needs the llama extra. In a clone of edge-rag, run: {llama.INSTALL}"
_SMALLER_PLANS, _SMALLER_SHARE = 3, 0.85  # tried on a card that has less room than it said


def check_options(options: Options) -> None:
    """Refuse an engine or a device that is asked for and absent, before a model is downloaded for it."""
    name = os.fspath(options.model or "")
    may_be_gguf = "gguf" in name.lower() or ":" in name or os.path.isfile(os.path.expanduser(name))
    if options.engine == "llama":
        require(options.model is not None, "--engine llama needs a GGUF file. Name one with --model.")
        if not llama.is_installed():
            raise ModelFault(f"--engine llama {_NEEDS_EXTRA}")
    # llama.cpp would need none of the devices' extras.
    elif options.device in device_choice.EXTRAS and not (
        options.engine == "auto" and may_be_gguf and llama.is_installed()
    ):
        device_choice.probe(options.device)


def open_model(model: ModelFiles, draft: ModelFiles | None, options: Options, host: Host) -> Setup:
    """For the native engine, or for llama.cpp if it is a GGUF file which that cannot run."""
    name, path, lacking = model.name, model.path, None
    if options.engine != "llama":
        try:
            checkpoint = open_native(path)
        except UnsupportedModel as refusal:
            if not is_gguf(path):
                raise
            lacking = f"{name} uses {refusal.feature}, which the native engine lacks"
        else:
            if not (lacking := _better_in_llama(name, checkpoint, options)):
                return NativeSetup(name, checkpoint, open_native(draft.path) if draft else None, options, host)

    require(is_gguf(path), f"llama.cpp runs only GGUF files, and {name} is not one. Name one, or drop --engine llama.")
    file = open_model_file(path)
    if options.engine == "native":
        raise ModelFault(f"{lacking}. Drop --engine native, to run it with llama.cpp.")
    if not llama.is_installed():
        raise ModelFault(f"{lacking}. Running it with llama.cpp {_NEEDS_EXTRA}")
    if lacking:
        notify(options.progress, f"{lacking}, so it goes to llama.cpp.")
    if draft:
        require(is_gguf(draft.path), f"llama.cpp runs only GGUF files, and {draft.name} is not one. Change --draft.")
    from edge_rag.runtime.llama.setup import LlamaSetup

    return LlamaSetup(name, file, open_model_file(draft.path) if draft else None, options, host)


def _better_in_llama(name: str, checkpoint: Checkpoint, options: Options) -> str | None:
    """Why llama.cpp should take a GGUF file that the native engine can run, though not as it is asked to."""
    if not (options.engine == "auto" and checkpoint.format == "gguf" and llama.is_installed()):
        return None
    longest = (checkpoint.graph.longer or checkpoint.graph).max_context
    if options.context and longest < options.context <= open_model_file(checkpoint.files[0]).longest_context:
        return f"The native engine runs {name} only in a context of up to {longest:,} tokens"
    if options.device != "cpu" and (lacking := lacked(checkpoint, COMMON_OPERATIONS)):
        from edge_rag.runtime.llama import library

        with suppress(ModelFault):  # a broken llama.cpp must not keep the CPU from running
            if library.gpus():
                return f"{name} needs what the native engine has only on the CPU ({', '.join(lacking)})"
    return None


def load_model(setup: Setup) -> Session:
    return _on_the_best_device(setup, partial(_load, setup))


def plan_model(setup: Setup) -> dict[str, Any]:
    """Where the model's memory would go, as plain data. Nothing is loaded."""
    placement = _on_the_best_device(setup, lambda placement: placement)
    parts = [
        Part("Python and the tokenizer" if setup.engine == "native" else "Python", placement.process_bytes),
        Part("Embedder, reranker and library", placement.library_bytes),
        *placement.plan.parts(),
    ]
    return {
        "model": setup.name,
        "device": placement.device,
        "budget_bytes": placement.budget,
        "context": placement.plan.context,
        "parts": [vars(part) for part in parts if part.bytes],
        "engine": setup.engine,
        **setup.describe(placement),
    }


def weight_files(path: Path) -> tuple[Path, ...]:
    """Of a model that either engine could run."""
    try:
        return open_checkpoint(path).files
    except UnsupportedModel:
        if not is_gguf(path):
            raise
        return open_model_file(path).files


def describe_llama() -> str:
    if not llama.is_installed():
        return f"It {_NEEDS_EXTRA}"
    from edge_rag.runtime.llama import library

    try:
        gpus = ", ".join(f"{gpu.description} ({gpu.kind})" for gpu in library.gpus()) or "no GPU"
        return f"llama-cpp-python {library.version()}, {library.instruction_set()}, {gpus}"
    except ModelFault as fault:
        return str(fault)


def _on_the_best_device(setup: Setup, use: Callable[[Placement], T]) -> T:
    """`auto` tells of a device's refusal, and goes on. A device that was asked for by name gets no second chance."""
    device = setup.best_device()
    if setup.options.device != "auto" or device == "cpu":
        return use(setup.place(device))
    try:
        placement = setup.place(device)
        # A device's weights may be larger than the CPU's, and no device makes up for reading the disk for each token.
        if not placement.plan.resident and _fits_the_cpu(setup):
            raise Unsupported("Only the CPU can hold the whole model in memory. Raise --memory to change that.")
        return use(placement)
    except (Unavailable, Unsupported, DeviceFull) as refusal:
        label = device_choice.LABELS.get(device, device.capitalize())
        notify(setup.options.progress, f"The CPU is used in place of {label}. {refusal}")
    return use(setup.place("cpu"))  # only now has the refusal let go of what was loaded


def _fits_the_cpu(setup: Setup) -> bool:
    with suppress(Unsupported):
        return setup.place("cpu").plan.resident
    return False


def _load(setup: Setup, placement: Placement, tries: int = _SMALLER_PLANS) -> Session:
    progress = setup.options.progress
    try:
        with ExitStack() as closers:
            loaded = setup.load(placement, closers)
            if not loaded.placement.plan.resident:
                notify(
                    progress,
                    f"{setup.name} does not fit in {format_size(placement.budget)}, so part of it is read from the "
                    "disk for each token. `edge-rag models plan` shows how, and the speed to expect.",
                )
            return Session(setup, loaded, closers.pop_all().close)
    except DeviceFull:
        on_card = sum(part.bytes for part in placement.plan.parts() if part.place == "gpu")
        if not (tries and on_card):
            raise
    if tries == _SMALLER_PLANS:
        notify(progress, f"The GPU had less memory free than expected, so it holds less of {setup.name}.")
    return _load(setup, setup.place(placement.device, int(_SMALLER_SHARE * on_card)), tries - 1)
