"""Keeps a thinking model's reasoning out of its answer."""

from collections.abc import Generator
from dataclasses import replace

from edge_rag.streams import Generation

OPENING, CLOSING = "<think>", "</think>"


def set_apart(run: Generator[str, None, Generation], begun: bool) -> Generator[str, None, Generation]:
    """Moves the block with which a reply opens to its `reasoning`. `begun` says that the prompt opened the block.

    Later on, the same marks are text: the answer may be quoting a document.
    """
    text, sent = "", 0
    while True:
        try:
            text += next(run)
        except StopIteration as end:
            reply: Generation = end.value
            break
        if not sent and OPENING.startswith(text.lstrip()):
            continue
        if piece := _split(text, begun)[1][sent:]:
            sent += len(piece)
            yield piece
    reasoning, answer = _split(text, begun)
    if answer[sent:]:
        yield answer[sent:]
    return replace(reply, text=answer, reasoning=reasoning)


def _split(text: str, begun: bool) -> tuple[str, str]:
    if not begun and not text.lstrip().startswith(OPENING):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(OPENING).partition(CLOSING)
    return reasoning.strip(), answer.lstrip()
