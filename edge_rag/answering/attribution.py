"""Links each sentence of an answer to the span of a passage that says the same.

It compares words, so it takes no model and works in any script. What a sentence adds to the question counts most:
the question's own words are in every passage that was found for it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from edge_rag.answering.results import Citation
from edge_rag.answering.words import Span, names, sentences, stems
from edge_rag.results import Hit

_SHORTLIST = 6
_MOST_JOINED = 3  # neighbouring sentences in one span
_ENOUGH = 0.6  # of a sentence's own words, to be found in its passage
_COST_OF_RANK = 0.1
_COST_OF_JOINING = 0.2
# Words about the answering, which no passage would hold.
_FRAMING = stems(
    "yes no not according answer question text passage document context provided given above based mention state say "
    "said describe discuss also however therefore because called known named refer include such summary here"
)
_YES_OR_NO = re.compile(r"(?:is|are|was|were|do|does|did|has|have|had|will|may|must|should)\b", re.IGNORECASE)
_LIST_MARK = re.compile(r"^\d{1,2}[.)]\s")
_NEGATION = r"(?:\b(?:not|no|never|cannot|neither|nor|none|without)\b|n['’]t\b)"
_NEGATES = re.compile(rf"(?!^no(?:[,.!]|$)){_NEGATION}", re.IGNORECASE)  # "No, ..." only answers the question
_NEGATED = re.compile(rf"{_NEGATION}(?! only)(?: (?:be|been|an?|the))* (\w+)", re.IGNORECASE)


@dataclass
class _Source:
    number: int
    hit: Hit

    @cached_property
    def stems(self) -> set[str]:
        return stems(" ".join((self.hit.name, self.hit.title, *self.hit.headings, self.hit.text)))

    @cached_property
    def spans(self) -> list[tuple[Span, set[str], int]]:
        """Each run of sentences, with its stems and how many sentences it has."""
        single = [(span, stems(self.hit.text[slice(*span)])) for span in sentences(self.hit.text)]
        runs = (single[at : at + n] for n in range(1, _MOST_JOINED + 1) for at in range(len(single) - n + 1))
        return [((run[0][0][0], run[-1][0][1]), set().union(*(held for _, held in run)), len(run)) for run in runs]


def attribute(answer: str, question: str, sources: Sequence[Hit]) -> tuple[Citation, ...]:
    """A citation for each sentence that claims something. `sources` are best first."""
    candidates = [_Source(*source) for source in enumerate(sources)]
    said = ((_LIST_MARK.sub("", answer[slice(*span)]), span) for span in sentences(answer))
    return tuple(_cite(sentence, span, question, candidates) for sentence, span in said if _is_a_claim(sentence))


def _is_a_claim(sentence: str) -> bool:
    """Not a rule, nor words such as "According to the text:", which only lead in to what follows."""
    return any(map(str.isalnum, sentence)) and not (sentence.endswith(":") and stems(sentence) <= _FRAMING)


def _cite(sentence: str, place: Span, question: str, sources: list[_Source]) -> Citation:
    if stems(sentence) <= _FRAMING:  # "Yes." claims what was asked, and "No." its opposite
        sentence = f"not {question}" if re.search(_NEGATION, sentence, re.IGNORECASE) else question
    claim, asked = stems(sentence) - _FRAMING, stems(question) - _FRAMING
    # To agree with "Is the rent 900?" is to claim the question's own words.
    own = claim if _YES_OR_NO.match(question) else claim - asked or claim
    numbers = {stem for stem in own if stem.isdigit()}
    named = own & stems(" ".join(names(sentence))) | {stem for stem in claim if stem.isdigit()}

    def supports() -> Iterator[tuple[float, int, Span]]:
        fitting = [one for one in sources if named <= one.stems and _share(own, one.stems) >= _ENOUGH]
        fitting.sort(key=lambda one: -_share(claim, one.stems))
        for source in fitting[:_SHORTLIST]:
            for span, held, length in source.spans:
                if numbers <= held and _share(own, held) >= _ENOUGH / 2:
                    score = 2 * _share(own, held) + _share(claim | asked, held) + _share(claim | asked, source.stems)
                    rank = min(source.number, _SHORTLIST) if source.hit.score else 0  # a whole file's have no score
                    cost = _COST_OF_RANK * rank + _COST_OF_JOINING * length
                    yield score - cost, source.number, span

    if best := max(supports(), key=lambda support: support[0], default=None):
        _, number, span = best
        if not _contradicts(sentence, sources[number].hit.text[slice(*span)]):
            return Citation(*place, True, number, *span)
    return Citation(*place)


def _share(wanted: set[str], held: set[str]) -> float:
    return len(wanted & held) / len(wanted) if wanted else 0.0


def _contradicts(sentence: str, span: str) -> bool:
    """Whether one of them denies what the other affirms, as far as English negations show it."""
    if _NEGATES.search(sentence):
        return not _NEGATES.search(span)
    denied = stems(" ".join(_NEGATED.findall(span))) - stems(_NEGATED.sub("", span))
    return bool(denied & stems(sentence))
