"""Final states to fit a head to and to check it on.

calibration.txt holds passages between `---` lines, English ones first. In a passage, `>>>` parts a user's message from
its answer. Those after `===` are for the check alone.
"""

from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.backends.engine import NativeEngine
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.text import ChatTemplate, Message, Tokenizer

SHORT_TOKENS = 1024
THOROUGH_TOKENS = 8192

Passage = list[int]


def built_in(tokenizer: Tokenizer) -> tuple[list[Passage], list[Passage]]:
    """Passages to fit to, and others to check on."""
    try:
        template = ChatTemplate(tokenizer)
    except ModelFault:  # a base model
        template = None

    def encode(passage: str) -> Passage:
        message, _, answer = passage.strip().partition("\n>>>\n")
        if template and answer:
            return template.encode([Message("user", message)]) + tokenizer.encode(answer)
        return plain(tokenizer, f"{message}\n\n{answer}".strip())

    fitted, held_out = (files(__package__) / "calibration.txt").read_text("utf-8").split("\n===\n")
    return list(map(encode, fitted.split("\n---\n"))), list(map(encode, held_out.split("\n---\n")))


def plain(tokenizer: Tokenizer, text: str) -> Passage:
    return [*tokenizer.prefix, *tokenizer.encode(text)]


def first_tokens(passages: Iterable[Passage], count: int) -> Iterator[Passage]:
    for passage in passages:
        if count <= 0:
            return
        yield passage[:count]
        count -= len(passage)


def final_states(
    engine: NativeEngine, passages: Iterable[Passage], progress: Callable[[int, int], None] = lambda done, total: None
) -> NDArray[np.float32]:
    """A row for each token. `progress` counts them. No logits are computed."""
    backend, passages = engine.backend, list(passages)
    states, done = np.empty((sum(map(len, passages)), backend.graph.width), np.float32), 0

    def keep(some: NDArray[np.float32]) -> None:
        nonlocal done
        states[done : done + len(some)] = some
        done += len(some)
        progress(done, len(states))

    backend.observer = keep
    try:
        for passage in passages:
            for start in range(0, len(passage), engine.context):
                engine.truncate(0)
                engine.extend(passage[start : start + engine.context], 0)
    finally:
        backend.observer = None
    if not np.isfinite(states).all():
        raise ModelFault("The model's weights are damaged: they give no numbers. Download or copy it again.")
    return states
