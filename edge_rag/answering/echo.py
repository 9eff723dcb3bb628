"""Keeps the prompt's own words, which the smallest models sometimes repeat, out of a reply."""

import re
from collections.abc import Generator, Sequence
from dataclasses import replace

from edge_rag.runtime import Generation

_NOTHING_ELSE = "The model only repeated its prompt. Ask in other words, or choose a larger model."


def without(phrases: Sequence[str], run: Generator[str, None, Generation]) -> Generator[str, None, Generation]:
    """Text that could be the start of a phrase is held back until it proves not to be. Other replies are unchanged."""
    pattern = re.compile("|".join(rf"{re.escape(phrase)}\s*" for phrase in phrases))
    said, held, echoed = "", "", False
    while True:
        try:
            held += next(run)
        except StopIteration as end:
            reply: Generation = end.value
            break
        # A phrase at the very end stays for now, so that the space after it goes with it.
        while (echo := pattern.search(held)) and echo.end() < len(held):
            held, echoed = held[: echo.start()] + held[echo.end() :], True
        if piece := held[: echo.start() if echo else _possible_start(phrases, held)].rstrip():
            said, held = said + piece, held[len(piece) :]
            yield piece
    if echoed or pattern.search(held):
        held = pattern.sub("", held)
        # A model that echoes in a loop is stopped by the limit, perhaps within a phrase.
        held, echoed = held[: None if reply.stop_reason == "stop" else _possible_start(phrases, held)].rstrip(), True
    if held:
        yield held
    only_echoed = echoed and not said + held and reply.stop_reason != "cancelled"
    return replace(reply, text=said + held, notices=(_NOTHING_ELSE,) if only_echoed else reply.notices)


def _possible_start(phrases: Sequence[str], text: str) -> int:
    return next(at for at in range(len(text) + 1) if any(phrase.startswith(text[at:]) for phrase in phrases))
