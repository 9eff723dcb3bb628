"""Everything that is decided about a model on the native engine before any of its weights is read."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from edge_rag import default_model, devices, model_files
from edge_rag.errors import ModelError
from edge_rag.heads import Choice, Heads
from edge_rag.model_request import ModelRequest
from edge_rag.placement import Placement, place
from edge_rag.progress import notify
from edge_rag.runtime import native
from edge_rag.runtime.checkpoint import Checkpoint, open_checkpoint
from edge_rag.runtime.devices import Unavailable, Unsupported, package_of
from edge_rag.runtime.native import machine
from edge_rag.runtime.text.gguf_vocabulary import check_vocabulary


@dataclass(frozen=True)
class Setup:
    name: str
    checkpoint: Checkpoint
    draft: Checkpoint | None
    threads: int
    device: str
    placement: Placement
    heads: Heads
    placed: Callable[[str, int | None], Placement]  # on a device, with a head of so many bytes or the dense one

    def on_cpu(self, request: ModelRequest, refusal: Exception) -> "Setup":
        """What `auto` makes of a device's refusal. A device that was asked for by name gets no second chance."""
        _fall_back(request, self.device, refusal)
        return replace(self, device="cpu", placement=self.placed("cpu", self.heads.expected_bytes()))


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
        budget=request.budget, context=request.context, threads=threads, offline=offline, progress=progress
    )


def plan_native(request: ModelRequest, name: str, checkpoint: Checkpoint) -> Setup:
    draft = None
    threads = request.threads or machine.default_threads()
    if request.draft is not None:
        draft = opened(locate(replace(request, model=request.draft))[1])
    shared: dict[str, Any] = {"quantize": request.quantize, "kv_type": request.kv_type, "threads": threads}
    draft_planner = native.Planner(draft, **shared) if draft else None

    @cache
    def placed(device: str, head_bytes: int | None) -> Placement:
        planner = package_of(device).planner(
            checkpoint, **shared, head_bytes=head_bytes, draft=draft_planner, gpu_memory=request.gpu_budget
        )
        return place(name, checkpoint, planner, request)

    heads = Heads(name, checkpoint, request.head, quantize=request.quantize, threads=threads, gather=request.kv_store)
    device, head_bytes = devices.choose(request), heads.expected_bytes()

    def fits_the_cpu() -> bool:
        with suppress(ModelError):
            return placed("cpu", head_bytes).plan.resident
        return False

    try:
        # A device's weights may be larger than the CPU's, and no device makes up for reading the disk for each token.
        streams = not placed(device, head_bytes).plan.resident
        if streams and request.device == "auto" and fits_the_cpu():
            raise Unsupported("Only the CPU can hold the whole model in memory. Raise --memory to change that.")
    except (Unavailable, Unsupported, ModelError) as refusal:
        _fall_back(request, device, refusal)
        device = "cpu"
    return Setup(name, checkpoint, draft, threads, device, placed(device, head_bytes), heads, placed)


def settle_head(setup: Setup, request: ModelRequest) -> tuple[Setup, Choice]:
    """Load the output head, fitting it first if that is due. It may not be the one that was planned for."""
    choice = setup.heads.settle(setup.placement.model_room, request.pack, request.progress)
    return replace(setup, placement=setup.placed(setup.device, setup.heads.bytes_of(choice))), choice


def _fall_back(request: ModelRequest, device: str, refusal: Exception) -> None:
    if request.device != "auto" or device == "cpu":
        raise refusal
    notify(request.progress, f"The CPU is used in place of {devices.LABELS[device]}. {refusal}")


def opened(path: Path) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    native.check_shape(checkpoint)
    if checkpoint.format == "gguf":
        check_vocabulary(checkpoint.settings)
    return checkpoint
