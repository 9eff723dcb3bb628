"""What loading a model gives, whichever engine runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from edge_rag.model_setup import Setup
from edge_rag.recall import Recall
from edge_rag.runtime.drafting import DraftModel
from edge_rag.runtime.engine import Engine
from edge_rag.runtime.text import Tokenizer


@dataclass(frozen=True)
class Loaded:
    """All that `Model` knows of an engine."""

    name: str
    context: int
    longest_context: int  # that the model allows
    budget: int
    device: str
    head: str
    head_reason: str
    tokenizer: Tokenizer
    engine: Engine
    recall: Recall
    close: Callable[[], None]
    drafter: DraftModel | None = None
    may_speculate: bool = True
    setup: Setup | None = None  # of the native engine
