"""Finds the passages for a question, and judges whether they could answer it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest

from edge_rag.answering import intent
from edge_rag.answering.prompt import Turn
from edge_rag.answering.words import Span, names, sentences, stems
from edge_rag.errors import DownloadError, InputError, LibraryError, translated
from edge_rag.index.languages import is_foreign, is_plainly_english
from edge_rag.index.ranking import in_words
from edge_rag.index.records import Reranker
from edge_rag.library import Library
from edge_rag.results import Hit

_CANDIDATES = 10
# Below this logit of the reranker, a passage is taken to hold no answer. A small library has fewer passages that seem
# relevant by chance, so there the bar can be lower, and a question in other words than its answer's gets through.
_LEAST_RELEVANCE, _LARGE_LIBRARY = -1.8, 1500  # chunks
_LOWER_FOR_A_TENTH = 5.0
_LOWER_FOR_DEEP = 3.7  # no single passage answers a question that spans documents
_UNRELATED = -9.0  # text on another subject gets about -11
_PLAINLY_RELEVANT = 1.5
_WEIGHT_OF_A_SENTENCE = 1 / 3
_COST_OF_A_MISSING_NAME = 1.0
_HEADING_CHARACTERS = 120
_FOLLOW_UP_CANDIDATES = 6
_SHORT_QUESTION = 2  # stems
_NAMES_FROM_AN_ANSWER = 3


@dataclass(frozen=True)
class Found:
    hits: list[Hit]  # best first
    query: str  # the question, with as much of the conversation as it needed
    answerable: bool = True


@dataclass
class Finder:
    """Searches one library for one conversation."""

    library: Library
    paths: tuple[str, ...] = ()
    _reranks: bool = True
    _notices: list[str] = field(default_factory=list)
    _last_judged: tuple[tuple[str, ...], Sequence[float]] = ((), ())

    def take_notices(self) -> tuple[str, ...]:
        notices, self._notices = self._notices, []
        return tuple(notices)

    def reranker(self) -> Reranker | None:
        if self._reranks:
            try:
                with translated():
                    return self.library.load_reranker()
            except DownloadError as error:
                self._reranks = False
                self._notices.append(f"Passages are found without the reranker, so no question is declined. {error}")
        return None

    def load_models(self) -> None:
        if self.library.load_for_searching():
            self.reranker()

    def files(self) -> list[str]:
        return self.library.files(self.paths)

    def search(self, query: str, k: int = _CANDIDATES, rerank: bool = True) -> list[Hit]:
        hits = self.library.search(query, k, rerank=rerank and self.reranker() is not None, paths=self.paths)
        if not hits and self.paths:
            raise InputError(f"The library holds no text in {', '.join(self.paths)}. Choose other sources.")
        if not hits:
            raise LibraryError(f"{self.library.path} holds no text to answer from. Ingest some documents.")
        return hits

    def relevances(self, query: str, texts: Sequence[str]) -> list[float] | None:
        """The reranker's logits, or None if it cannot judge this query."""
        reranker = self.reranker()
        if reranker is None or (reranker.english_only and is_foreign(query)):
            return None
        # The best passage's sentences are judged for declining, and then again for the prompt.
        judged, relevances = self._last_judged
        if (asked := (query, *texts)) != judged:
            relevances = self.library.relevances(reranker, query, texts)
            self._last_judged = asked, relevances
        return list(relevances)

    def find(self, question: str, history: Sequence[Turn], deep: bool = False) -> Found:
        hits = self.search(question)
        alone = Found(hits, question, self._could_answer(question, hits, deep))
        subject, leans = _subject(history), intent.refers_back(question)
        topic, named = intent.topic(question), stems(" ".join(names(question)))
        is_short = len(topic) <= _SHORT_QUESTION and not named
        if not subject or not (leans or is_short):
            return alone
        query = f"{subject} {question}"
        hits = self._in_context(question, query, hits)
        # The subject alone would find its passages again, whatever is asked now. They must bear on the question too.
        own = named or topic
        shared = len(own & stems(reading(hits[0])))
        bears_on_it = (leans and is_short) or (shared and (alone.answerable or 2 * shared >= len(own)))
        return Found(hits, query) if bears_on_it else alone

    def _could_answer(self, question: str, hits: Sequence[Hit], deep: bool) -> bool:
        """False only where the reranker can be trusted to say so."""
        relevances = [hit.relevance for hit in hits if hit.relevance is not None]
        if not relevances or max(relevances) >= _PLAINLY_RELEVANT or not stems(question):
            return True
        reranker = self.reranker()
        in_english = is_plainly_english(question) and not is_foreign(hits[0].text)
        if reranker and reranker.english_only and not in_english:
            return True
        relevance = max(relevances) if deep else self._on_a_closer_look(question, hits[0], max(relevances))
        return relevance >= max(self._bar() - _LOWER_FOR_DEEP * deep, _UNRELATED)

    def _on_a_closer_look(self, question: str, best: Hit, relevance: float) -> float:
        """A passage that only shares a subject with the question has no sentence to match, or lacks a name in it."""
        by_sentence = self.relevances(question, sentence_readings(best, sentences(best.text))) or [relevance]
        relevance += _WEIGHT_OF_A_SENTENCE * (max(by_sentence) - relevance)
        missing = stems(" ".join(names(question))) - stems(f"{best.name} {reading(best)}")
        return relevance - _COST_OF_A_MISSING_NAME * bool(missing)

    def _bar(self) -> float:
        status = self.library.status()
        chunks = status.chunks * (len(self.files()) / max(status.documents, 1) if self.paths else 1)
        return _LEAST_RELEVANCE - _LOWER_FOR_A_TENTH * math.log10(max(_LARGE_LIBRARY / max(chunks, 1), 1))

    def _in_context(self, question: str, query: str, alone: list[Hit]) -> list[Hit]:
        """A passage must suit both the question and the conversation, so it gets the mean of two relevances."""
        following = self.search(query, _FOLLOW_UP_CANDIDATES, rerank=False)
        mixed = chain.from_iterable(zip_longest(following, alone[:_FOLLOW_UP_CANDIDATES]))
        hits = list({(hit.path, hit.start, hit.text): hit for hit in mixed if hit}.values())
        in_context = self.relevances(query, list(map(reading, hits)))
        own = self.relevances(question, [reading(hit) for hit in hits if hit.relevance is None])
        if in_context is None or own is None:
            # With no judge, a passage that has the question's own words leads, so that a new subject is followed.
            lead = alone[0].text if intent.topic(question) & stems(reading(alone[0])) else None
            return sorted((replace(hit, relevance=None) for hit in hits), key=lambda hit: hit.text != lead)
        judged = []
        for hit, relevance in zip(hits, in_context, strict=True):
            mean = (relevance + (own.pop(0) if hit.relevance is None else hit.relevance)) / 2
            judged.append(replace(hit, score=mean, relevance=mean))
        return sorted(judged, key=lambda hit: -hit.score)


def heading(hit: Hit, text: str) -> str:
    """Text from the middle of a section does not say what it is about; its title and headings do."""
    return " > ".join(name for name in dict.fromkeys((hit.title, *hit.headings)) if name not in text)


def reading(hit: Hit) -> str:
    return f"{_name_if_asked(hit)}{heading(hit, hit.text)}\n{hit.text}"


def headed(hit: Hit, text: str) -> str:
    return f"{heading(hit, text)[:_HEADING_CHARACTERS]}\n{text}".lstrip("\n")


def sentence_readings(hit: Hit, spans: Sequence[Span]) -> list[str]:
    return [_name_if_asked(hit) + headed(hit, hit.text[start:end]) for start, end in spans]


def _name_if_asked(hit: Hit) -> str:
    return f"{in_words(hit.name)}\n" * hit.is_named


def _subject(history: Sequence[Turn]) -> str:
    """The last question that stood alone, and the names that have come up since."""
    turns = [turn for turn in history[-20:] if not intent.needs_no_documents(turn[0], True)]
    if not turns:
        return ""
    opening = next((asked for asked, _ in reversed(turns) if not intent.refers_back(asked)), turns[0][0])
    since = [name for text in turns[-1] for name in names(text) if name not in opening]
    return " ".join((opening[:300], *since[:_NAMES_FROM_AN_ANSWER]))
