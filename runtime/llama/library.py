"""The llama.cpp that is installed: its functions, its log, its build and its GPUs."""

import contextlib
import ctypes
import importlib
import os
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from edge_rag.runtime.checkpoint.settings import quoted
from edge_rag.runtime.errors import ModelFault

REINSTALL = "pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python==0.3.38"
_ERROR = 4  # ggml's level
_DEDICATED, _INTEGRATED = 1, 2  # ggml's types of device

log: deque[tuple[int, str]] = deque(maxlen=8192)  # the latest lines, with their levels


@dataclass(frozen=True)
class Gpu:
    kind: str  # "cuda", "metal", or another of ggml's back ends
    description: str
    shares_memory: bool  # with the CPU
    free_bytes: int = field(repr=False)  # what the representation holds goes into the names of KV entries
    handle: int = field(repr=False)


@cache
def functions() -> Any:
    """The package's bindings of llama.h. Nothing of its high-level interface is used."""
    try:
        llama = importlib.import_module("llama_cpp.llama_cpp")
        llama.llama_log_set(_listener(llama), None)
        llama.llama_backend_init()
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise incompatible(error) from error
    return llama


def incompatible(reason: object) -> ModelFault:
    return ModelFault(f"llama-cpp-python cannot be used: {quoted(str(reason))}. Install it again: {REINSTALL}")


@cache
def _listener(llama: Any) -> Any:
    """Cached, as llama.cpp keeps the pointer for good."""
    return llama.llama_log_callback(lambda level, text, _: log.append((level, text.decode(errors="replace"))))


def complaint() -> str:
    """The first error since the log was cleared, which is the cause of any others."""
    first = next((text for level, text in list(log) if level == _ERROR), "it gave no reason")
    return first.strip().split(": ", 1)[-1].removeprefix("error loading model: ")


def assign(parameters: Any, **values: object) -> Any:
    """ctypes would silently accept a field that another version has renamed."""
    for name, value in values.items():
        if not hasattr(parameters, name):
            raise incompatible(f"it has no parameter {name}")
        setattr(parameters, name, value)
    return parameters


def build() -> str:
    """Changes whenever the same file and settings might give other numbers."""
    llama = functions()
    files = [(file.name, file.stat()) for file in sorted(Path(llama._base_path).glob("*")) if file.is_file()]
    stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("LLAMA_", "GGML_")))
    return repr((stamps, llama.llama_print_system_info(), switches))


def version() -> str:
    functions()
    return str(importlib.import_module("llama_cpp").__version__)


def instruction_set() -> str:
    """The best that the build uses, under the native kernels' names."""
    features = functions().llama_print_system_info().decode()
    names = {"AMX_INT8": "amx", "AVX512_VNNI": "avx512-vnni", "AVX512": "avx512", "AVX_VNNI": "avx-vnni"}
    names |= {"AVX2": "avx2", "AVX": "avx", "MATMUL_INT8": "neon-i8mm", "NEON": "neon"}
    return next((name for feature, name in names.items() if f" {feature} = 1" in features), "portable")


def gpus() -> list[Gpu]:
    """Those that the build can use: cards before integrated ones, and then by free memory."""
    if not functions().llama_supports_gpu_offload():
        return []
    found = [device for kind, device in devices() if kind in (_DEDICATED, _INTEGRATED)]
    return sorted(found, key=lambda gpu: (gpu.shares_memory, -gpu.free_bytes))


def devices() -> list[tuple[int, Gpu]]:
    """Every device of ggml's, the CPU among them, with its type."""
    found = []
    for index in range(_ggml("dev_count", ctypes.c_size_t)):
        handle = ctypes.c_void_p(_ggml("dev_get", ctypes.c_void_p, ctypes.c_size_t(index)))
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _ggml("dev_memory", None, handle, ctypes.byref(free), ctypes.byref(total))
        name = _ggml("dev_name", ctypes.c_char_p, handle).decode().rstrip("0123456789").lower()
        name = "metal" if name == "mtl" else name
        description = _ggml("dev_description", ctypes.c_char_p, handle).decode(errors="replace")
        kind = _ggml("dev_type", ctypes.c_int, handle)
        found.append(
            (kind, Gpu(name, description, name == "metal" or kind != _DEDICATED, free.value, handle.value or 0))
        )
    return found


def _ggml(name: str, result: Any, *arguments: object) -> Any:
    """The package binds none of these, and they are spread over two libraries."""
    llama = functions()
    for library in "ggml", "ggml-base":
        with contextlib.suppress(AttributeError, OSError, RuntimeError):
            function = getattr(llama.load_shared_library(library, llama._base_path), f"ggml_backend_{name}")
            function.restype = result
            return function(*arguments)
    raise incompatible(f"it has no function ggml_backend_{name}")
