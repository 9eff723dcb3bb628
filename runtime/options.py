"""Every option of a model, once: `Model`'s arguments, the commands' flags and the settings all derive from these.

Nothing here loads NumPy.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, get_args, get_origin

from edge_rag.runtime.errors import require
from edge_rag.runtime.progress import ProgressCallback
from edge_rag.runtime.sizes import parse_size

MOST_THREADS = 1024
DEFAULT_MAX_TOKENS = 512
THINKING_MAX_TOKENS = 2048

T = TypeVar("T")


def _flag(default: T, help: str, metavar: str | None = None, *, places: bool = False, **limits: float) -> T:
    """An option that commands take too. It `places` if it decides where the model's memory goes.

    A number is "N" if it is whole and "X" if not, and its `limits` are `least` or `above`, and `most`.
    """
    return field(default=default, metadata={"help": help, "metavar": metavar, "places": places, **limits})


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in the order penalty, temperature, top-k, top-p, min-p. One that is None is off, unless thinking."""

    temperature: float | None = _flag(None, "Default 0, the likeliest token; with --think, as advised.", "X", least=0)
    top_k: int | None = _flag(None, "Sample from this many tokens (default 0: all).", "N", least=0)
    top_p: float | None = _flag(None, "Sample from this much probability (default 1).", "X", above=0, most=1)
    min_p: float = _flag(0, "Skip tokens below this share of the best's probability (default 0).", "X", least=0, most=1)
    repetition_penalty: float = _flag(1, "Above the default, 1, it discourages repeats.", "X", least=0.01, most=100)
    seed: int | None = _flag(None, "Makes sampling repeatable.", "N")

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None:
                _check(each.name, value, each.type, **each.metadata)
                if each.metadata.get("metavar") == "N" and "least" in each.metadata:  # 1e3 is a whole number too
                    object.__setattr__(self, each.name, int(value))


class GenerationOptions(TypedDict, total=False):
    """The options that a single call may override, for type checkers."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None


@dataclass(frozen=True)
class Options(Sampling):
    model: os.PathLike[str] | str | None = _flag(
        None, "A GGUF file, a Hugging Face folder or repo[:quantization].", "MODEL"
    )
    _: KW_ONLY
    quantize: Literal["q4", "q8", "none"] = _flag("q4", "For safetensors weights (default q4).", places=True)
    kv_type: Literal["f16", "q8"] = _flag("f16", "The KV cache's precision (default f16).", places=True)
    head: Literal["auto", "arc", "arc-pure", "dense"] = _flag(
        "auto",
        "The output head: compressed (arc; arc-pure never reads the disk) or not. Default: arc once it is ready.",
        places=True,
    )
    engine: Literal["auto", "native", "llama"] = _flag(
        "auto", "Default: auto, which takes llama.cpp only for a GGUF that the native engine cannot run.", places=True
    )
    device: Literal["auto", "cpu", "cuda", "mlx"] = _flag("auto", "Default: auto, the best that works.", places=True)
    memory: int | str | None = _flag(None, "The most that the process may use, such as 2GB.", "SIZE", places=True)
    gpu_memory: int | str | None = _flag(
        None, "The most to use of a CUDA card (default: what is free).", "SIZE", places=True
    )
    threads: int | None = _flag(
        None, "Default: the cores that this process may use.", "N", places=True, least=1, most=MOST_THREADS
    )
    context: int | None = _flag(
        None, "Tokens of prompt and answer (default 4096, or less to suit the memory).", "N", places=True, least=2
    )
    max_tokens: int | None = _flag(
        None, "The longest reply (default 512; with --think, 2048).", "N", places=True, least=1
    )
    draft: os.PathLike[str] | str | None = _flag(
        None, "A small model with the same vocabulary, to guess tokens ahead.", "MODEL", places=True
    )
    speculate: bool = _flag(True, "Whether to draft tokens ahead (default: yes).")
    pack: bool = _flag(True, "Whether to make a prepared copy of a GGUF (default: yes).")
    kv_store: bool = _flag(True, "Whether to keep the prefix cache on disk (default: yes).")
    kv_limit: int | str = _flag("4GB", "The most that it may take (default 4GB).", "SIZE")
    think: bool = _flag(False, "Whether a thinking model reasons first (default: no).")
    offline: bool = False
    with_library: bool = True
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.speculate or self.draft is None, "A draft model is for speculation. Drop --draft or --no-speculate."
        )
        require(
            self.device != "mlx" or self.gpu_memory is None,
            "MLX shares the machine's memory, so --memory bounds it. Drop --gpu-memory.",
        )

    @property
    def budget(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    @property
    def gpu_budget(self) -> int | None:
        return None if self.gpu_memory is None else parse_size(self.gpu_memory)

    @property
    def reply_tokens(self) -> int:
        """The most that a reply may have, with its reasoning."""
        return self.max_tokens or (THINKING_MAX_TOKENS if self.think else DEFAULT_MAX_TOKENS)


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user would give it
    path: Path  # a GGUF file, or a Hugging Face folder


@dataclass(frozen=True)
class Host:
    """What the runtime needs of the program around it."""

    version: str  # another's stored KV and self-checks are not trusted
    packed_folder: Path  # weights, heads and whatever else is prepared from a model
    kv_folder: Path
    devices_folder: Path  # the results of self-checks
    reserved_bytes: int = 0  # of the memory budget, for the program's own models
    own_adapters: Sequence[Path] = ()  # folders of RestoreKV adapters, which come before the shipped ones
    published_adapters: Callable[[str], Sequence[Path]] = lambda model: ()  # and those that come after them


def _check(name: str, value: Any, kind: Any, metavar: str | None = None, **limits: Any) -> None:
    if get_origin(kind) is Literal:
        require(value in get_args(kind), f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}.")
    elif metavar == "SIZE":
        parse_size(value)
    elif (least := limits.get("least", limits.get("above"))) is not None:
        within = least <= value <= limits.get("most", sys.float_info.max) and value != limits.get("above")
        wanted = f"{'above' if 'above' in limits else 'at least'} {least}"
        wanted += f" and at most {limits['most']}" if "most" in limits else ""
        require(within, f"{name} must be {wanted}, not {value}.")
        require(metavar != "N" or value % 1 == 0, f"{name} must be a whole number, not {value}.")
