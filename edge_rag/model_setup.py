"""Everything that is decided about a model on the native engine before any of its weights is read."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from edge_rag import default_model, devices, memory, model_files
from edge_rag.errors import ModelError
from edge_rag.heads import Choice, Heads
from edge_rag.model_request import ModelRequest
from edge_rag.placement import Placement, place
from edge_rag.progress import notify
from edge_rag.runtime import machine
from edge_rag.runtime.backends import cpu
from edge_rag.runtime.checkpoint import Checkpoint, open_checkpoint
from edge_rag.runtime.devices import Unavailable, Unsupported, package_of
from edge_rag.runtime.plan import Planner
from edge_rag.runtime.text.gguf_vocabulary import check_vocabulary

Placer = Callable[[int | None], Placement]  # with a head of so many bytes, or the dense one

_NOISE_BYTES = 10_000_000


@dataclass(frozen=True)
class Setup:
    name: str
    checkpoint: Checkpoint
    draft: Checkpoint | None
    threads: int
    device: str
    placement: Placement
    heads: Heads
    placed: Placer
    placer: Callable[[str], Placer]  # for a device, beside what the process holds when this is called

    def on_cpu(self) -> "Setup":
        placed = self.placer("cpu")
        return replace(self, device="cpu", placement=placed(self.heads.expected_bytes()), placed=placed)


def set_up(model: os.PathLike[str] | str | None = None, **arguments: Any) -> Setup:
    """The arguments are `Model`'s."""
    request = ModelRequest(model, **arguments)
    name, path = locate(request)
    return plan_native(request, name, opened(path))


def locate(request: ModelRequest) -> tuple[str, Path]:
    """The model's name and files. They are chosen, and downloaded, if need be."""
    offline, progress = request.offline, request.progress
    if request.model is not None:
        name = os.fspath(request.model)
        return name, model_files.locate(name, offline=offline, progress=progress)
    threads = request.threads or machine.default_threads()
    return default_model.choose(
        budget=request.budget,
        context=request.context,
        threads=threads,
        offline=offline,
        progress=progress,
        gpu_bytes=partial(devices.gpu_bytes, request),
    )


def plan_native(request: ModelRequest, name: str, checkpoint: Checkpoint) -> Setup:
    draft = None
    threads = request.threads or machine.default_threads()
    if request.draft is not None:
        draft = opened(locate(replace(request, model=request.draft))[1])
    shared: dict[str, Any] = {"quantize": request.quantize, "kv_type": request.kv_type, "threads": threads}
    draft_planner = Planner(draft, **shared) if draft else None

    @cache
    def placed(device: str, left_bytes: int, head_bytes: int | None) -> Placement:
        planner = package_of(device).planner(
            checkpoint, **shared, head_bytes=head_bytes, draft=draft_planner, gpu_memory=request.gpu_budget
        )
        return place(name, checkpoint, planner, request, left_bytes)

    heads = Heads(name, checkpoint, request.head, quantize=request.quantize, threads=threads, gather=request.kv_store)
    before = memory.held_bytes() if devices.tries_any(request) else None
    device, head_bytes = devices.choose(request), heads.expected_bytes()

    def placer(device: str) -> Placer:
        # A library that has been imported stays. A device's own plan allows for it, and the CPU's must be told.
        left = memory.held_bytes() - before if before and device == "cpu" else 0
        return partial(placed, device, left if left > _NOISE_BYTES else 0)

    def on(device: str) -> Setup:
        here = placer(device)
        return Setup(name, checkpoint, draft, threads, device, here(head_bytes), heads, here, placer)

    def fits_the_cpu() -> bool:
        with suppress(ModelError):
            return on("cpu").placement.plan.resident
        return False

    try:
        setup = on(device)
        # A device's weights may be larger than the CPU's, and no device makes up for reading the disk for each token.
        if not setup.placement.plan.resident and request.device == "auto" and device != "cpu" and fits_the_cpu():
            raise Unsupported("Only the CPU can hold the whole model in memory. Raise --memory to change that.")
    except (Unavailable, Unsupported, ModelError) as refusal:
        fall_back(request, device, refusal)
        return on("cpu")
    return setup


def settle_head(setup: Setup, request: ModelRequest) -> tuple[Setup, Choice]:
    """Load the output head, fitting it first if that is due. It may not be the one that was planned for."""
    choice = setup.heads.settle(setup.placement.model_room, request.pack, request.progress)
    return replace(setup, placement=setup.placed(setup.heads.bytes_of(choice))), choice


def fall_back(request: ModelRequest, device: str, refusal: Exception) -> None:
    """`auto` tells of a device's refusal, and goes on. A device that was asked for by name gets no second chance."""
    if request.device != "auto" or device == "cpu":
        raise refusal
    notify(request.progress, f"The CPU is used in place of {devices.LABELS[device]}. {refusal}")


def opened(path: Path) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    cpu.check_shape(checkpoint)
    if checkpoint.format == "gguf":
        check_vocabulary(checkpoint.settings)
    return checkpoint
