"""Everything that is decided about a model before any of its weights is read."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from edge_rag import default_model, model_files
from edge_rag.errors import InputError
from edge_rag.heads import HEADS, Choice, Heads
from edge_rag.placement import Placement, place
from edge_rag.progress import ProgressCallback
from edge_rag.runtime import native
from edge_rag.runtime.checkpoint import Checkpoint, open_checkpoint
from edge_rag.runtime.native import machine
from edge_rag.runtime.native.layout import QUANTIZATIONS
from edge_rag.runtime.native.machine import MOST_THREADS
from edge_rag.sizes import parse_size

DEFAULT_MAX_TOKENS = 512


@dataclass(frozen=True)
class Setup:
    name: str
    checkpoint: Checkpoint
    draft: Checkpoint | None
    threads: int
    placement: Placement
    heads: Heads
    placed: Callable[[int | None], Placement]  # with a head of so many bytes, or the dense one


def set_up(
    model: os.PathLike[str] | str | None = None,
    *,
    quantize: str = "q4",
    kv_type: str = "f16",
    head: str = "auto",
    memory: int | str | None = None,
    threads: int | None = None,
    context: int | None = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    draft: os.PathLike[str] | str | None = None,
    kv_store: bool = True,
    with_library: bool = True,
    offline: bool = False,
    progress: ProgressCallback | None = None,
) -> Setup:
    """The arguments are `Model`'s."""
    require(quantize in QUANTIZATIONS, f"quantize must be q4, q8 or none, not {quantize!r}.")
    require(kv_type in native.KV_TYPES, f"kv_type must be f16 or q8, not {kv_type!r}.")
    require(head in HEADS, f"head must be auto, arc, arc-pure or dense, not {head!r}.")
    require(threads is None or 1 <= threads <= MOST_THREADS, f"threads must be 1 to {MOST_THREADS}, not {threads}.")
    require(context is None or context >= 2, f"context must be at least 2 tokens, not {context}.")
    budget = None if memory is None else parse_size(memory)
    threads = threads or machine.default_threads()
    if model is None:
        name, path = default_model.choose(
            budget=budget, context=context, threads=threads, offline=offline, progress=progress
        )
    else:
        name = os.fspath(model)
        path = model_files.locate(name, offline=offline, progress=progress)
    checkpoint = _opened(path)

    drafting = None
    if draft is not None:
        drafting = _opened(model_files.locate(os.fspath(draft), offline=offline, progress=progress))

    def placed(head_bytes: int | None) -> Placement:
        planner = native.Planner(
            checkpoint,
            quantize=quantize,
            kv_type=kv_type,
            threads=threads,
            head_bytes=head_bytes,
            draft=native.Planner(drafting, quantize=quantize, kv_type=kv_type, threads=threads) if drafting else None,
        )
        return place(
            name, checkpoint, planner, budget=budget, context=context, max_tokens=max_tokens, with_library=with_library
        )

    heads = Heads(name, checkpoint, head, quantize=quantize, threads=threads, gather=kv_store)
    return Setup(name, checkpoint, drafting, threads, placed(heads.expected_bytes()), heads, placed)


def settle_head(setup: Setup, pack: bool, progress: ProgressCallback | None) -> tuple[Setup, Choice]:
    """Load the output head, fitting it first if that is due. It may not be the one that was planned for."""
    choice = setup.heads.settle(setup.placement.model_room, pack, progress)
    return replace(setup, placement=setup.placed(setup.heads.bytes_of(choice))), choice


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def _opened(path: Path) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    native.check_shape(checkpoint)
    return checkpoint
