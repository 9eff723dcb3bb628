"""The back end for Apple silicon, on MLX. See `Device` in runtime/devices.py."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from edge_rag.runtime.devices import DevicePlan, DevicePlanner, Found, Unavailable

if TYPE_CHECKING:
    from edge_rag.runtime.backends.engine import NativeEngine
    from edge_rag.runtime.checkpoint import Checkpoint
    from edge_rag.runtime.head.arc_head import ArcWeights
    from edge_rag.runtime.plan import Planner

OLDEST_VERSION = (0, 32, 5)
_INSTALL = 'In a clone of edge-rag, run: pip install ".[mlx]"'


def probe() -> Found:
    from importlib import metadata

    version = metadata.version("mlx")
    if tuple(int(part) for part in version.split(".")[:3] if part.isdigit()) < OLDEST_VERSION:
        raise Unavailable(f"MLX {version} is too old. {_INSTALL}")
    if sys.platform == "darwin":
        mx = _imported()
        if mx.metal.is_available():
            import platform

            chip, system = mx.device_info()["device_name"], f"macOS {platform.mac_ver()[0]}"
            return Found(f"{chip}, Metal, MLX {version}", f"{chip}, {system}, MLX {version}")
    return Found(f"MLX {version} without Metal", f"no Metal, MLX {version}", automatic=False)


def planner(
    checkpoint: "Checkpoint",
    *,
    quantize: str = "q4",
    kv_type: str = "f16",
    threads: int = 1,
    head_bytes: int | None = None,
    draft: "Planner | None" = None,
    gpu_memory: int | None = None,
) -> DevicePlanner:
    _imported()
    from edge_rag.runtime.backends.mlx import loading, plan

    return plan.MlxPlanner(
        checkpoint, loading.hardware(), quantize=quantize, kv_type=kv_type, head_bytes=head_bytes, draft=draft
    )


def load_engine(
    checkpoint: "Checkpoint",
    cache_folder: Path,
    *,
    context: int,
    plan: DevicePlan | None = None,
    threads: int | None = None,
    quantize: str = "q4",
    kv_type: str = "f16",
    pack: bool = True,
    head: "ArcWeights | None" = None,
    progress: Callable[[int, int], None] | None = None,
) -> "NativeEngine":
    """MLX cannot read a GGUF file as it is, so without `pack` it needs to have been converted already."""
    _imported()
    from edge_rag.runtime.backends import cpu
    from edge_rag.runtime.backends.engine import NativeEngine
    from edge_rag.runtime.backends.mlx.loading import load_backend
    from edge_rag.runtime.plan import Plan

    assert plan is None or isinstance(plan, Plan)
    cpu.check_limits(checkpoint, context, kv_type)
    backend = load_backend(
        checkpoint,
        cache_folder,
        context=context,
        plan=plan,
        threads=threads,
        quantize=quantize,
        kv_type=kv_type,
        pack=pack,
        head=head,
        progress=progress,
    )
    return NativeEngine(checkpoint.config, backend, context, backend.cache)


def _imported() -> ModuleType:
    try:
        return importlib.import_module("mlx.core")
    except ImportError as error:
        raise Unavailable(f"MLX cannot be loaded: {error}. {_INSTALL}") from error
