"""Chooses what the model reads. Reading the prompt is most of the wait, so each sentence has to earn its place."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_rag.answering.finder import headed, heading, sentence_readings
from edge_rag.answering.words import Span, sentences
from edge_rag.results import Hit

Judge = Callable[[Sequence[str]], list[float] | None]  # the relevance of each text to the question

_MOST_PASSAGES = 4
_MOST_BYTES = 2400  # of UTF-8, which follows tokens across scripts better than characters do
_PASSAGE_MARGIN = 4.0  # how far a reranked passage's score may lie below the best one's
_SENTENCE_MARGIN = 3.0  # and a sentence's relevance, below that of the best passage's best sentence
_RIVAL_MARGIN = 1.0
# A heading, a question or a line with a colon only leads to the answer, and an item of a list is only a part of it.
_STATEMENT = re.compile(r"""(?![-*•#] |\d{1,2}[.)] ).*[.!。！।][)"'”’*」』）]*(?:\[[\w ]+\])*""", re.DOTALL)
_GAP = " ... "


@dataclass(frozen=True)
class Excerpt:
    hit: Hit
    text: str
    judged: tuple[tuple[float, str], ...] = ()  # the relevance of each sentence in it, where that is known


def choose(hits: Sequence[Hit], judge: Judge) -> list[Excerpt]:
    """`hits` are best first, and so are the excerpts.

    The best passage stays whole: trimming it too loses answers, and a question may want all of its steps or reasons.
    """
    best, *others = hits
    others = [hit for hit in others if hit.relevance is None or hit.score >= best.score - _PASSAGE_MARGIN]
    spans = sentences(best.text)
    relevances = judge(sentence_readings(best, spans)) or []
    chosen = [Excerpt(best, whole(best).text, _judged(best, spans, relevances))]
    # Under another heading the same words say another thing, as "The rent is due on Monday" does in two leases.
    seen = {(_subject(best), best.text[slice(*span)]) for span in spans}
    bar = max(relevances, default=0.0) - _SENTENCE_MARGIN
    for hit in others:
        spans = sentences(hit.text)
        seen.add((_subject(hit), hit.title))
        new, relevances = [span for span in spans if (_subject(hit), hit.text[slice(*span)]) not in seen], []
        if new and _is_table(hit):
            new = spans
        elif relevances := judge(sentence_readings(hit, new)) or []:
            new = [span for span, relevance in zip(new, relevances, strict=True) if relevance >= bar]
        text = _labelled(hit, _joined(hit.text, new))
        if new and len("".join((text, *(one.text for one in chosen))).encode()) <= _MOST_BYTES:
            chosen.append(Excerpt(hit, text, _judged(hit, new, [one for one in relevances if one >= bar])))
            seen.update((_subject(hit), hit.text[slice(*span)]) for span in new)
        if len(chosen) == _MOST_PASSAGES:
            break
    return chosen


def whole(hit: Hit) -> Excerpt:
    return Excerpt(hit, _labelled(hit, hit.text))


def key_sentences(chosen: Sequence[Excerpt]) -> str:
    """The sentence most likely to hold the answer, after its rival if it has a close one; or nothing.

    The reranker finds it more often than a small model does, so the prompt says it again beside the question.
    """
    ranked = sorted(((*judged, one.hit) for one in chosen for judged in one.judged), key=lambda entry: -entry[0])
    if not ranked or _is_table(chosen[0].hit):
        return ""
    keys = [(text, hit) for relevance, text, hit in ranked[:2] if relevance >= ranked[0][0] - _RIVAL_MARGIN]
    if any(_is_table(hit) or not _STATEMENT.fullmatch(text) for text, hit in keys):
        return ""
    if 2 * sum(len(text) for text, _ in keys) > sum(len(one.text) for one in chosen):
        return ""  # there is little else to distract the model
    # The best passage comes just before, so a sentence with no heading is taken to be on its subject.
    mixed = any(_subject(hit) != _subject(chosen[0].hit) for _, hit in keys)
    return "\n".join(_labelled(hit, text) if mixed else text for text, hit in reversed(keys))


def _judged(hit: Hit, spans: Sequence[Span], relevances: Sequence[float]) -> tuple[tuple[float, str], ...]:
    return tuple(zip(relevances, (hit.text[start:end] for start, end in spans), strict=False))


def file_label(hit: Hit) -> str:
    """A record with a title of its own is a document in itself, whichever file holds it."""
    is_record = hit.id and hit.title and not hit.is_named
    return f"File: {' '.join(hit.name.split())}\n" if hit.name and not is_record else ""


def _labelled(hit: Hit, text: str) -> str:
    return file_label(hit) + headed(hit, text)


def _subject(hit: Hit) -> str:
    return file_label(hit) + heading(hit, "")


def _is_table(hit: Hit) -> bool:
    """A row means nothing without the header, and rows may rightly repeat."""
    return hit.row is not None or hit.text.count("|") >= 6


def _joined(text: str, spans: Sequence[Span]) -> str:
    pieces, last = [], None
    for start, end in spans:
        between = "" if last is None else text[last:start]
        pieces += [_GAP if between.strip() else between, text[start:end]]
        last = end
    return "".join(pieces)
