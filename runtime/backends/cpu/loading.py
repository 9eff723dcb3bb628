"""Carries out a plan: finds or makes the packed weights, and puts them under a pager."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from edge_rag.kernels_cpu import _engine
from edge_rag.runtime import architecture
from edge_rag.runtime.backends.cpu.expert_cache import ExpertCache
from edge_rag.runtime.backends.cpu.experts import Experts
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.config import ModelConfig
from edge_rag.runtime.plan import Plan
from edge_rag.runtime.weights.layout import Layout, group_extents, group_of, plan_layout
from edge_rag.runtime.weights.pack_file import DamagedPack, Pack, open_pack, packed_path
from edge_rag.runtime.weights.pager import Pager, ReadingPager, mapped
from edge_rag.runtime.weights.readers import READERS
from edge_rag.runtime.weights.sources import GgufSource, PackSource

Loaded = TypeVar("Loaded")


def load_weights(
    checkpoint: Checkpoint,
    cache_folder: Path,
    machine: _engine.Machine,
    plan: Plan | None,
    *,
    quantize: str,
    dense_head: bool,
    pack: bool,
    progress: Callable[[int, int], None] | None,
) -> Pager:
    """With no `plan`, everything is resident."""

    def load(layout: Layout, packed: Pack | None) -> Pager:
        return _pager(checkpoint, layout, packed, plan, dense_head)

    return from_pack(load, checkpoint, cache_folder, machine, quantize=quantize, pack=pack, progress=progress)


def from_pack(
    load: Callable[[Layout, Pack | None], Loaded],
    checkpoint: Checkpoint,
    cache_folder: Path,
    machine: _engine.Machine,
    *,
    quantize: str,
    pack: bool,
    progress: Callable[[int, int], None] | None,
) -> Loaded:
    """`load` is called once more if it finds the pack damaged. Without `pack`, no copy is made of a GGUF file."""
    layout, path = plan_layout(checkpoint, quantize), packed_path(checkpoint, cache_folder, quantize)

    def attempt() -> Loaded:
        packed = open_pack(path, checkpoint, layout)
        if packed is None and (pack or checkpoint.format != "gguf"):
            from edge_rag.runtime.weights import packing

            packed = packing.pack(path, checkpoint, layout, machine, progress)
        return load(layout, packed)

    try:
        return attempt()
    except DamagedPack:  # it has been deleted
        return attempt()


def load_experts(config: ModelConfig, weights: Pager, machine: _engine.Machine, plan: Plan | None) -> Experts | None:
    if config.mixture is None:
        return None
    if isinstance(weights, ReadingPager):
        return ExpertCache(config, weights, machine, plan.expert_bytes if plan else None)
    return Experts(config.mixture, weights, machine)


def _pager(checkpoint: Checkpoint, layout: Layout, packed: Pack | None, plan: Plan | None, dense_head: bool) -> Pager:
    config = checkpoint.config
    fixed = [group_of(architecture.FINAL_NORM), *([group_of(architecture.head_weight(config))] if dense_head else [])]
    if packed and (plan is None or plan.resident):
        layers = [group for group in group_extents(layout) if group.startswith("blk.")]
        return mapped(layout, config.layers, packed, layers + fixed, READERS)
    source = PackSource(layout, packed) if packed else GgufSource(layout, checkpoint)
    return ReadingPager(source, config.layers, fixed, plan.slots if plan else ())
