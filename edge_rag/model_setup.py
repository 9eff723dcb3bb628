"""Everything that is decided about a model before any of its weights is read."""

import os
from dataclasses import dataclass
from pathlib import Path

from edge_rag import default_model, model_files
from edge_rag.errors import InputError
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


def set_up(
    model: os.PathLike[str] | str | None = None,
    *,
    quantize: str = "q4",
    kv_type: str = "f16",
    memory: int | str | None = None,
    threads: int | None = None,
    context: int | None = None,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    draft: os.PathLike[str] | str | None = None,
    with_library: bool = True,
    offline: bool = False,
    progress: ProgressCallback | None = None,
) -> Setup:
    """The arguments are `Model`'s."""
    require(quantize in QUANTIZATIONS, f"quantize must be q4, q8 or none, not {quantize!r}.")
    require(kv_type in native.KV_TYPES, f"kv_type must be f16 or q8, not {kv_type!r}.")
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
    planner = native.Planner(
        checkpoint,
        quantize=quantize,
        kv_type=kv_type,
        threads=threads,
        draft=native.Planner(drafting, quantize=quantize, kv_type=kv_type, threads=threads) if drafting else None,
    )
    placement = place(
        name, checkpoint, planner, budget=budget, context=context, max_tokens=max_tokens, with_library=with_library
    )
    return Setup(name, checkpoint, drafting, threads, placement)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def _opened(path: Path) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    native.check_shape(checkpoint)
    return checkpoint
