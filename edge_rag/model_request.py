"""What is asked of a model, checked: the arguments of `Model`. Nothing here loads NumPy."""

import os
from dataclasses import dataclass, fields
from typing import Literal, TypedDict, get_args, get_origin

from edge_rag import stored_kv
from edge_rag.errors import require, require_choice
from edge_rag.progress import ProgressCallback
from edge_rag.runtime import MOST_THREADS
from edge_rag.sizes import parse_size

DEFAULT_MAX_TOKENS = 512


class GenerationOptions(TypedDict, total=False):
    """Given to `Model` these are its defaults; given to a call they hold for that call."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None


@dataclass(frozen=True)
class ModelRequest:
    model: os.PathLike[str] | str | None = None
    quantize: Literal["q4", "q8", "none"] = "q4"
    kv_type: Literal["f16", "q8"] = "f16"
    head: Literal["auto", "arc", "arc-pure", "dense"] = "auto"
    engine: Literal["auto", "native", "llama"] = "auto"
    device: Literal["auto", "cpu", "cuda", "mlx"] = "auto"
    memory: int | str | None = None
    gpu_memory: int | str | None = None
    threads: int | None = None
    context: int | None = None
    max_tokens: int = DEFAULT_MAX_TOKENS
    offline: bool = False
    speculate: bool = True
    draft: os.PathLike[str] | str | None = None
    pack: bool = True
    think: bool = False
    kv_store: bool = True
    kv_limit: int | str = stored_kv.DEFAULT_LIMIT
    with_library: bool = True
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            if get_origin(each.type) is Literal:
                require_choice(each.name, getattr(self, each.name), get_args(each.type))
        threads, context = self.threads, self.context
        require(threads is None or 1 <= threads <= MOST_THREADS, f"threads must be 1 to {MOST_THREADS}, not {threads}.")
        require(context is None or context >= 2, f"context must be at least 2 tokens, not {context}.")
        require(
            self.speculate or self.draft is None, "A draft model is for speculation. Drop --draft or --no-speculate."
        )
        require(
            self.device != "mlx" or self.gpu_memory is None,
            "MLX shares the machine's memory, so --memory bounds it. Drop --gpu-memory.",
        )
        _ = self.budget, self.gpu_budget, self.store_limit  # a bad size is refused before anything is downloaded

    @property
    def budget(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    @property
    def gpu_budget(self) -> int | None:
        return None if self.gpu_memory is None else parse_size(self.gpu_memory)

    @property
    def store_limit(self) -> int | None:
        """None if no KV is to be stored."""
        return parse_size(self.kv_limit) if self.kv_store else None
