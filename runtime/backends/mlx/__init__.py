"""Apple silicon, on MLX: a `Device`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from edge_rag.runtime.devices import Found
from edge_rag.runtime.errors import Unavailable

if TYPE_CHECKING:
    from edge_rag.runtime.backends.engine import NativeEngine
    from edge_rag.runtime.checkpoint import Checkpoint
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


def planner(checkpoint: "Checkpoint", **options: Any) -> "Planner":
    _imported()
    from edge_rag.runtime.backends.mlx import backend, costs

    return costs.planner(checkpoint, backend.hardware(), **options)


def load_engine(checkpoint: "Checkpoint", cache_folder: Path, **options: Any) -> "NativeEngine":
    _imported()
    from edge_rag.runtime.backends.mlx import backend

    return backend.load_engine(checkpoint, cache_folder, **options)


def _imported() -> ModuleType:
    try:
        return importlib.import_module("mlx.core")
    except ImportError as error:
        raise Unavailable(f"MLX cannot be loaded: {error}. {_INSTALL}") from error
