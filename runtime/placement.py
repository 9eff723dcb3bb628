"""What each engine gives the load path, and how a memory budget is shared between the process and the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from edge_rag.runtime import machine, memory
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.devices import DevicePlan, DevicePlanner
from edge_rag.runtime.drafting import DraftModel, same_vocabulary
from edge_rag.runtime.engine import Engine
from edge_rag.runtime.errors import ModelFault, Unsupported, require
from edge_rag.runtime.kv.prefix_cache import PrefixCache
from edge_rag.runtime.kv.store import KvStore
from edge_rag.runtime.options import Host, Options
from edge_rag.runtime.sizes import format_size, parse_size
from edge_rag.runtime.text import Tokenizer

# Peaks, measured on Linux and rounded up.
INTERPRETER_BYTES = 65_000_000  # Python, NumPy and the command line
TOKEN_BYTES = 450  # for each entry of a vocabulary


@dataclass(frozen=True)
class Placement:
    device: str
    budget: int
    process_bytes: int
    library_bytes: int
    plan: DevicePlan

    @property
    def total_bytes(self) -> int:
        return self.process_bytes + self.library_bytes + self.plan.total_bytes

    @property
    def model_room(self) -> int:
        """What the language model may have, whatever its plan."""
        return self.budget - self.process_bytes - self.library_bytes


@dataclass(frozen=True)
class Loaded:
    placement: Placement
    engine: Engine
    tokenizer: Tokenizer
    prefixes: PrefixCache
    head: str
    head_reason: str
    drafter: DraftModel | None = None
    may_speculate: bool = True


class Setup(ABC):
    """A model's files, opened for the engine that will run them. None of its weights has been read."""

    engine: str
    fingerprint: str  # of the model's files
    settings: Settings
    longest_context: int  # that the model allows
    process_bytes: int
    even_so: str  # why no less memory will do, in words

    def __init__(self, name: str, options: Options, host: Host) -> None:
        self.name, self.options, self.host = name, options, host
        self.threads = options.threads or machine.default_threads()
        self.store = KvStore(host.kv_folder, parse_size(options.kv_limit)) if options.kv_store else None

    @abstractmethod
    def best_device(self) -> str:
        """The one that was asked for, or for `auto`, the first to try."""

    @abstractmethod
    def planner(self, device: str, gpu_memory: int | None) -> DevicePlanner: ...

    @abstractmethod
    def load(self, placement: Placement, closers: ExitStack) -> Loaded:
        """Whatever it opens goes into `closers`."""

    @abstractmethod
    def describe(self, placement: Placement) -> dict[str, Any]:
        """The engine's part of what `models plan` shows."""

    @abstractmethod
    def fit_head(self, texts: Iterable[str] | None) -> dict[str, Any]:
        """Fit a compressed head thoroughly, if it is to have one. Returns the heads' `bytes` and the `fit`'s check."""

    def left_bytes(self, device: str) -> int:
        """Held by the libraries of another device, which was tried in vain."""
        return 0

    def place(self, device: str, gpu_memory: int | None = None, left_bytes: int | None = None) -> Placement:
        """With no budget, it is what is free now, or the least that works if that is more."""
        name, budget, context = self.name, self.options.budget, self.options.context
        left = self.left_bytes(device) if left_bytes is None else left_bytes
        longest = self.longest_context
        require((context or 0) <= longest, f"{name} allows a context of at most {longest:,} tokens. Lower --context.")
        planner = self.planner(device, gpu_memory or self.options.gpu_budget)
        process, library = self.process_bytes + left, self.host.reserved_bytes
        least = process + library + planner.smallest(context).total_bytes
        room = min(budget or max(memory.usable_bytes(), least), memory.installed_bytes())
        if plan := planner.within(room - process - library, context, self.options.reply_tokens):
            return Placement(device, room, process, library, plan)

        limit = "--memory allows" if room == budget else "this machine has"
        at_context = f" with a context of {context:,}" if context else ""
        remedy = f"Use --memory {-(-least // 10**6)}MB or more, or" if least <= memory.installed_bytes() else "Use"
        saving = f" --device cpu would save the {format_size(left)} that trying the GPU took." if left else ""
        raise Unsupported(
            f"{name} needs at least {format_size(least)} of memory{at_context}, {self.even_so}, but {limit} "
            f"{format_size(room)}. {remedy} a smaller model{' or --context' if context else ''}.{saving}"
        )

    def check_draft(self, tokenizer: Tokenizer, drafts: Tokenizer) -> None:
        if not same_vocabulary(tokenizer, drafts):
            draft = self.options.draft
            raise ModelFault(f"{draft} has another vocabulary than {self.name}. Draft with a model of its family.")


def process_bytes(vocabulary: int) -> int:
    return INTERPRETER_BYTES + TOKEN_BYTES * vocabulary
