"""Chooses what the model reads. Reading the prompt is most of the wait, so each sentence has to earn its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_rag.answering.finder import heading
from edge_rag.answering.words import Span, sentences
from edge_rag.library_results import Hit

Judge = Callable[[Sequence[str]], list[float] | None]  # the relevance of each text to the question

_MOST_PASSAGES = 4
_MOST_BYTES = 2400  # of UTF-8, which follows tokens across scripts better than characters do
_PASSAGE_MARGIN = 4.0  # how far a reranked passage's score may lie below the best one's
_SENTENCE_MARGIN = 3.0  # and a sentence's relevance, below that of the best passage's best sentence
_HEADING_CHARACTERS = 120
_GAP = " ... "


@dataclass(frozen=True)
class Excerpt:
    hit: Hit
    text: str


def choose(hits: Sequence[Hit], judge: Judge) -> list[Excerpt]:
    """`hits` are best first, and so are the excerpts.

    The best passage stays whole: trimming it too loses answers, and a question may want all of its steps or reasons.
    """
    best, *others = hits
    others = [hit for hit in others if hit.relevance is None or hit.score >= best.score - _PASSAGE_MARGIN]
    chosen, spans = [whole(best)], sentences(best.text)
    # Under another heading the same words say another thing, as "The rent is due on Monday" does in two leases.
    seen = {(_subject(best), best.text[slice(*span)]) for span in spans}
    bar = max((judge(_readings(best, spans)) if others else None) or [0.0]) - _SENTENCE_MARGIN
    for hit in others:
        spans = sentences(hit.text)
        seen.add((_subject(hit), hit.title))
        new = [span for span in spans if (_subject(hit), hit.text[slice(*span)]) not in seen]
        if new and _is_table(hit):
            new = spans
        elif relevances := judge(_readings(hit, new)):
            new = [span for span, relevance in zip(new, relevances, strict=True) if relevance >= bar]
        text = _headed(hit, _joined(hit.text, new))
        if new and len("".join((text, *(one.text for one in chosen))).encode()) <= _MOST_BYTES:
            chosen.append(Excerpt(hit, text))
            seen.update((_subject(hit), hit.text[slice(*span)]) for span in new)
        if len(chosen) == _MOST_PASSAGES:
            break
    return chosen


def whole(hit: Hit) -> Excerpt:
    return Excerpt(hit, _headed(hit, hit.text))


def _readings(hit: Hit, spans: Sequence[Span]) -> list[str]:
    return [_headed(hit, hit.text[start:end]) for start, end in spans]


def _subject(hit: Hit) -> str:
    return heading(hit, "")


def _is_table(hit: Hit) -> bool:
    """A row means nothing without the header, and rows may rightly repeat."""
    return hit.row is not None or hit.text.count("|") >= 6


def _headed(hit: Hit, text: str) -> str:
    return f"{heading(hit, text)[:_HEADING_CHARACTERS]}\n{text}".lstrip("\n")


def _joined(text: str, spans: Sequence[Span]) -> str:
    pieces, last = [], None
    for start, end in spans:
        between = "" if last is None else text[last:start]
        pieces += [_GAP if between.strip() else between, text[start:end]]
        last = end
    return "".join(pieces)
