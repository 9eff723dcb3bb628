"""One value from one document: the model picks it out, and it counts only if the document's own text has it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_rag.answering import excerpts, kept, prompt
from edge_rag.answering.amounts import CURRENCIES
from edge_rag.answering.request import Request
from edge_rag.answering.words import FIGURE, Span, is_year, months, value_of
from edge_rag.results import Hit
from edge_rag.runtime import Message

_MOST_TOKENS = 40


@dataclass(frozen=True)
class Value:
    """The span `start:end` of a passage's text."""

    hit: Hit
    start: int
    end: int
    doubt: int = 0  # of one taken by a key: the model's chance, in percent, that the passages have none

    @property
    def text(self) -> str:
        return self.hit.text[self.start : self.end]


Locate = Callable[[str, str], Span | None]  # finds what the model said in a passage's text


def as_words(said: str, text: str) -> Span | None:
    """Whatever the case and the line breaks, and never within a longer word or figure."""
    said, flat = said.strip("\"'“”*. ").lower(), "".join(" " if one.isspace() else one.lower()[0] for one in text)
    at = flat.find(said) if said else -1
    while at >= 0:
        end = at + len(said)
        is_within = any(figure.start() < at < figure.end() or at < figure.start() + 1 <= end < figure.end()
                        for figure in FIGURE.finditer(text))  # fmt: skip
        edges = flat[at - 1 : at], flat[end : end + 1]
        if not is_within and not any(edge.isascii() and edge.isalnum() for edge in edges):
            return at, end
        at = flat.find(said, at + 1)
    return None


def as_figure(said: str, text: str) -> Span | None:
    """The first figure that it said, with any currency sign. A date or a percentage counts only if it is alone."""

    def is_aside(figure: re.Match[str]) -> bool:
        beside = "".join(said[: figure.start()].split()[-1:]), "".join(said[figure.end() :].split()[:1])
        is_day = figure[0].isdecimal() and len(figure[0]) <= 2 and months(f"on {beside[0]} {beside[1]}")
        return bool(is_day) or is_year(value_of(figure[0])) or beside[1].startswith("%")

    wanted = [value_of(figure[0]) for figure in sorted(FIGURE.finditer(said), key=is_aside)[:1]]
    return next((with_signs(text, at) for at in [*FIGURE.finditer(text)][::-1] if [value_of(at[0])] == wanted), None)


def with_signs(text: str, figure: re.Match[str]) -> Span:
    start = figure.start()
    start -= text[start - 1 : start] in CURRENCIES
    start -= text[max(start - 2, 0) : start] in (" -", " −")
    return start, figure.end()


def take(
    request: Request,
    passages: Sequence[Hit],
    ask: str,
    locate: Locate = as_words,
    is_expected: bool = False,
    key: str = "",
) -> Value | None:
    """`passages` are of one document, and `ask` is the whole instruction. None if they do not state the value.

    It is kept until the passages change. Several values from the same passages read them only once. If the value
    `is_expected`, the model is not offered a way out, which small ones take too readily, and says one sentence.
    With a `key`, it writes that key's value in a JSON object, where null is the way out.
    """
    text = excerpts.document_text([excerpts.whole(hit) for hit in passages])
    opening = key and f"{{{json.dumps(key, ensure_ascii=False)}:"
    stop = ("}", ', "', ",\n") if key else (". ", "\n") * is_expected
    way_out = "" if is_expected or key else f' If it is not there, say "{prompt.NOT_STATED}".'
    messages = [*prompt.opening(()), Message("user", f"{text}\n\n{ask}{way_out}")]

    def place() -> list[int]:
        if not request.fits(messages, _MOST_TOKENS + len(opening)):
            raise request.session.too_long("passage", request.session.count(request.step(messages)))
        said = request.write(messages, _MOST_TOKENS, stop=stop, opening=opening)
        spans = () if prompt.declines(said) else (locate(said, hit.text) for hit in passages)
        found = next(([number, *span] for number, span in enumerate(spans) if span), [])
        return [*found, round(100 * request.chance(messages, opening, " null"))] if found and key else found

    found = kept.recall((request.model, messages, locate.__name__, key), place)
    return Value(passages[found[0]], *found[1:]) if found else None
