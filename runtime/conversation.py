"""What a session is given, and what it gives back. Nothing here loads NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from edge_rag.runtime.kv.prefix_cache import Document


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True)
class Pin:
    """How a pinned document is held."""

    path: str
    held: bool  # False if it is too long, so that questions are answered from passages of it; the counts are then 0
    tokens: int = 0
    kept: float = 0.0  # the share of its KV cache
    bytes: int = 0  # of memory
    scorer: str | None = None  # None if nothing was evicted
    adapter: str | None = None  # the folder of the RestoreKV adapter, if one was applied
    restored: bool = False  # whether it was in memory or on disk already
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prompt:
    """A whole conversation, up to the message that is to be answered; or as a string, raw text to continue.

    With a `document` that the same session pinned, the messages are questions about it and their answers.
    `store` says what the prefix cache should keep on disk: "all" if a later prompt may go on from the reply,
    and "history" if it will not repeat the last message.
    """

    messages: Sequence[Message] | str
    document: "Document | None" = None
    think: bool | None = None  # None: as the session's options say
    store: Literal["all", "history"] = "all"
    sources: tuple[str, ...] = ()  # the files that what is stored may quote, so that it can be deleted with them


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    restored_tokens: int  # the prompt's tokens that were already in the KV cache
    generated_tokens: int
    first_token_s: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    peak_memory_bytes: int  # of the whole process
    model: str
    engine: str
    kernels: str
    device: str = field(default="cpu", kw_only=True)


@dataclass(frozen=True)
class Generation:
    text: str
    stats: Stats
    stop_reason: str  # "stop" (the model finished, or wrote a stop string), "length", "context", "loop" or "cancelled"
    notices: tuple[str, ...]  # a sentence for each thing that was left out or cut short
    reasoning: str = field(default="", kw_only=True)  # what a thinking model thought before its `text`
