"""Searches in several steps, for a question whose answer spans documents.

"Who founded the firm that services the boiler?" shares few words with the passage about that firm, until another
passage has given its name. So each step takes the names in what has been found as leads, searches for each of them
together with what is left of the question, and keeps the most promising passage. No language model is needed.
"""

import os
import re
from collections.abc import Iterator, Sequence
from threading import Event

from edge_rag.answering.finder import Finder, Found, reading
from edge_rag.answering.results import SearchStep
from edge_rag.answering.words import names, sentences, stems
from edge_rag.results import Hit
from edge_rag.runtime import Progress, ProgressCallback

_MOST_PASSAGES = 4
_LEADS = 10
_HITS_A_LEAD = 4
_NEWEST_FIRST = 0.15  # added to the weight of the last passage's leads, when choosing which to follow
_LEAST_PROMISE = 5.5


def search(finder: Finder, first: Found, progress: ProgressCallback | None, cancelled: Event) -> tuple[SearchStep, ...]:
    """The trail. Each step adds one passage, but for a last one that found nothing worth adding."""
    trail: list[SearchStep] = []
    step = SearchStep(first.query, (first.hits[0],))
    while True:
        trail.append(step)
        if progress:
            progress(Progress("search", f"Search {len(trail)}: {step.query}", len(trail), unit="steps"))
        if not step.found or len(trail) == _MOST_PASSAGES or cancelled.is_set():
            return tuple(trail)
        options = _Step(finder, first, [hit for step in trail for hit in step.found]).options(cancelled)
        promise, query, hit = max(options, key=lambda option: option[0], default=(0.0, first.query, first.hits[0]))
        step = SearchStep(query, (hit,) if promise >= _LEAST_PROMISE else ())


class _Step:
    def __init__(self, finder: Finder, first: Found, held: Sequence[Hit]) -> None:
        self._finder, self._first, self._held = finder, first, held
        self._asked = stems(first.query)
        self._covered = stems(" ".join(map(_subject, held)))
        self._held_text = " ".join(hit.text for hit in held)

    def options(self, cancelled: Event) -> Iterator[tuple[float, str, Hit]]:
        """Passages that might be added, each with its promise and the query that found it."""
        rest = self._rest_of_the_question()
        for lead, worth in [("", 0.0), *self._leads()]:
            if cancelled.is_set():
                return
            query = f"{lead} {rest}".strip()
            hits = self._finder.search(query, _HITS_A_LEAD, rerank=False)
            # The page about the lead itself may share no word with the question.
            others = self._finder.search(lead, 2, rerank=False) if lead else self._first.hits[:5]
            ranked = [(hit, rank, hit.score) for rank, hit in enumerate(hits)]
            for hit, rank, score in (*ranked, *((hit, _HITS_A_LEAD, 0.8 * hits[-1].score) for hit in others)):
                if all(hit.text != one.text for one in self._held) and stems(lead) <= stems(reading(hit)):
                    yield worth + 3 * score + 2 / (1 + rank) + self._ties(hit), query, hit

    def _rest_of_the_question(self) -> str:
        """Without the subjects and the names that have been found, which would only find their passages again."""
        found = stems(" ".join(map(reading, self._held)))
        words = re.findall(r"[\w'’-]+", self._first.query)
        done = {word for word in words if (own := stems(word)) and own <= (self._covered if word.islower() else found)}
        return " ".join(word for word in words if word not in done) or self._first.query

    def _leads(self) -> list[tuple[str, float]]:
        """New names, from the sentences that have most to do with the question, and what each adds to a promise."""
        leads: dict[str, tuple[float, int]] = {}
        for place, hit in enumerate(self._held):
            for sentence in (hit.text[start:end] for start, end in sentences(hit.text)):
                weight = len(stems(f"{sentence} {hit.title}") & self._asked) / max(len(self._asked), 1)
                for name in names(sentence):
                    if stems(name) - self._asked - self._covered:
                        leads[name] = max(leads.get(name, (0.0, 0)), (weight, place))
        newest = len(self._held) - 1
        best = sorted(leads.items(), key=lambda lead: -lead[1][0] - _NEWEST_FIRST * (lead[1][1] == newest))
        return [(name, weight + (place == 0)) for name, (weight, place) in best[:_LEADS]]

    def _ties(self, hit: Hit) -> float:
        """How closely a passage is tied to the question and to those held.

        The weights, here and in `options`, are a rounded logistic fit to the tuning halves of HotpotQA and MuSiQue.
        """
        subject, held_subjects = _subject(hit), set(map(_subject, self._held))
        is_new = bool(stems(subject) - self._covered)
        first_rank = next((rank for rank, one in enumerate(self._first.hits) if one.text == hit.text), None)
        return (
            3.0 * (is_new and _mentions(self._first.query, subject))
            + 1.5 * (is_new and _mentions(self._held_text, subject))
            + 2.0 * (subject in held_subjects)
            + 2.0 * any(_mentions(hit.text, other) for other in held_subjects - {subject})
            + (0.0 if first_rank is None else 2.5 / (1 + first_rank))
        )


def _subject(hit: Hit) -> str:
    """What a passage's document is called, without a qualifier such as "(film)"."""
    name = hit.title or re.sub(r"[_-]", " ", os.path.splitext(os.path.basename(hit.path))[0])
    return re.sub(r" \(.*|, .*", "", name)


def _mentions(text: str, name: str) -> bool:
    return bool(name) and re.search(rf"(?<!\w){re.escape(name.lower())}(?!\w)", text.lower()) is not None
