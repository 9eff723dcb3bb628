"""Chooses what the model reads. Reading the prompt is most of the wait, so each sentence has to earn its place.

The reranker reads a sentence about a hundred times faster than a small language model does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_rag.answering.finder import heading
from edge_rag.answering.words import sentences
from edge_rag.library_results import Hit

Judge = Callable[[Sequence[str]], list[float] | None]  # the relevance of each text to the question

_HEADING_CHARACTERS = 120
_GAP = " ... "


@dataclass(frozen=True)
class Thrift:
    passages: int = 4
    total_bytes: int = 2400  # of UTF-8, which follows tokens across scripts better than characters do
    passage_margin: float = 5.0  # how far a passage's score may lie below the best one's
    sentence_margin: float = 3.0  # and a sentence's relevance, below that of the best passage's best sentence
    whole: int = 1  # how many of the best passages are never trimmed


@dataclass(frozen=True)
class Excerpt:
    hit: Hit
    text: str


def choose(hits: Sequence[Hit], judge: Judge, thrift: Thrift = Thrift()) -> list[Excerpt]:
    """`hits` are best first, and so are the excerpts. A sentence that several passages hold is read once."""
    chosen: list[Excerpt] = []
    seen: set[str] = set()
    bar: float | None = None
    for hit in hits:
        if len(chosen) == thrift.passages or (
            hit.relevance is not None and hit.score < hits[0].score - thrift.passage_margin
        ):
            break
        spans = [span for span in sentences(hit.text) if hit.text[slice(*span)] not in seen or _is_table(hit)]
        spans = [span for span in spans if hit.text[slice(*span)] != hit.title] or spans * (not chosen)
        if len(chosen) >= thrift.whole and not _is_table(hit):
            bar = _best(hits[0], judge) - thrift.sentence_margin if bar is None else bar
            if relevances := judge([_headed(hit, hit.text[slice(*span)]) for span in spans]):
                spans = [span for span, relevance in zip(spans, relevances, strict=True) if relevance >= bar]
        text = _headed(hit, _joined(hit.text, spans))
        spent = sum(len(one.text.encode()) for one in chosen) + len(text.encode())
        if not chosen or (spans and spent <= thrift.total_bytes and all(text != one.text for one in chosen)):
            chosen.append(Excerpt(hit, text))
            seen.update(hit.text[slice(*span)] for span in spans)
    return chosen


def whole(hit: Hit) -> Excerpt:
    return Excerpt(hit, _headed(hit, hit.text))


def _best(hit: Hit, judge: Judge) -> float:
    return max(judge([_headed(hit, hit.text[slice(*span)]) for span in sentences(hit.text)]) or [0.0])


def _is_table(hit: Hit) -> bool:
    """A row means nothing without the header, and rows may rightly repeat."""
    return hit.row is not None or hit.text.count("|") >= 6


def _headed(hit: Hit, text: str) -> str:
    return f"{heading(hit, text)[:_HEADING_CHARACTERS]}\n{text}".lstrip("\n")


def _joined(text: str, spans: Sequence[tuple[int, int]]) -> str:
    pieces, last = [], None
    for start, end in spans:
        between = "" if last is None else text[last:start]
        pieces += [_GAP if between.strip() else between, text[start:end]]
        last = end
    return "".join(pieces)
