"""The parts of the native engine that benchmarks measure one by one."""

from pathlib import Path
from typing import Any

from edge_rag import Model
from edge_rag.models.opening import open_model
from edge_rag.runtime import Options
from edge_rag.runtime.backends.setup import NativeSetup
from edge_rag.runtime.kv.native_prefix_cache import NativePrefixCache
from edge_rag.runtime.plan import Plan


def prefixes_of(model: Model) -> NativePrefixCache:
    prefixes = model.session.loaded.prefixes
    assert isinstance(prefixes, NativePrefixCache)
    return prefixes


def planned(model: Path, **options: Any) -> tuple[NativeSetup, Plan]:
    """For the CPU, with the dense head and no room for a library."""
    setup = open_model(Options(model, head="dense", device="cpu", with_library=False, **options))
    plan = setup.place("cpu").plan
    assert isinstance(setup, NativeSetup) and isinstance(plan, Plan)
    return setup, plan
