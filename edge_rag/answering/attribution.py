"""Links each sentence of an answer to the span of a passage that says the same.

Comparing words settles most cases, takes no model and works in any script. What it leaves in doubt, such as a
paraphrase or a translation, is supported only if a check of its meaning says so.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Literal, TypeVar

from edge_rag.answering import intent
from edge_rag.answering.amounts import CURRENCIES
from edge_rag.answering.results import Citation
from edge_rag.answering.words import (
    DURATIONS,
    FIGURE,
    Span,
    figures,
    is_year,
    names,
    sentences,
    stems,
    value_of,
    wording,
)
from edge_rag.results import Hit

Check = Callable[[str, bool], bool]  # whether the passages say what a sentence does, given whether it is in their words
Item = TypeVar("Item")
Verdict = Literal["same", "doubt", "other"]

_SHORTLIST = 6
_MOST_JOINED = 3  # neighbouring sentences in one span
_ENOUGH = 0.6  # of a sentence's own words, to be found in its passage
_COST_OF_RANK = 0.1
_COST_OF_JOINING = 0.2
# Words about the answering, which no passage would hold.
_FRAMING = stems(
    "yes no not according answer question text passage document context provided given above based mention state say "
    "said describe discuss also however therefore because called known named refer include such summary here file"
)
_OPENING = re.compile(r"^(?:\d{1,2}[.)]\s|(?:no|nein|non)[,.!](?=\s*\w))", re.IGNORECASE)  # neither claims anything
_NEGATIONS = set(
    wording(
        "not no never cannot neither nor none without nicht kein keine keinen keiner nie ohne pas jamais aucun aucune "
        "sans nunca ningún ninguna sin non não niet geen не нет"
    )
) | set("不没未无")
_OPPOSITES = (
    "before after, above below, over under, more less, more fewer, most least, minimum maximum, vor nach, avant après, "
    "antes después, including excluding, increase decrease, higher lower, first last, buyer seller, tenant landlord"
)
_PAIRS = {frozenset(wording(pair)) for pair in _OPPOSITES.split(", ")}


@dataclass
class _Source:
    number: int
    hit: Hit

    @cached_property
    def about(self) -> str:
        return " ".join((self.hit.name, self.hit.date or "", self.hit.title, *self.hit.headings))

    @cached_property
    def stems(self) -> set[str]:
        return stems(f"{self.about} {self.hit.text}")

    @cached_property
    def figures(self) -> set[float]:
        return figures(f"{self.about} {self.hit.text}")

    @cached_property
    def spans(self) -> list[tuple[Span, set[str], set[float], int]]:
        """Each run of sentences, with its stems, its figures and how many sentences it has."""
        texts = [(span, self.hit.text[slice(*span)]) for span in sentences(self.hit.text)]
        single = [(span, stems(text), figures(text)) for span, text in texts]
        runs = (single[at : at + n] for n in range(1, _MOST_JOINED + 1) for at in range(len(single) - n + 1))
        return [
            ((spans[0][0], spans[-1][1]), set().union(*words), set().union(*numbers), len(spans))
            for spans, words, numbers in (zip(*run, strict=True) for run in runs)
        ]


class _Claim:
    """What a sentence adds to the question counts most: the question's words are in every passage found for it."""

    def __init__(self, sentence: str, question: str) -> None:
        if stems(sentence) <= _FRAMING:  # "Yes." claims what was asked, and "No." its opposite
            sentence = f"not {question}" if _NEGATIONS & set(wording(sentence)) else question
        self.text = sentence = _OPENING.sub("", sentence)
        self.words, self.asked = _words(sentence), _words(question)
        self.figures, self.asked_figures = figures(sentence), figures(question)
        # To agree with "Is the rent 900?" is to claim the question's own words.
        is_assent = intent.is_yes_or_no(question)
        self.own_figures = self.figures - (set() if is_assent else self.asked_figures)
        self.own = self.words if is_assent else self.words - self.asked or (set() if self.own_figures else self.words)
        self.names = self.own & stems(" ".join(name for name in names(sentence) if len(name) > 2).lower())


def attribute(answer: str, question: str, sources: Sequence[Hit], check: Check | None = None) -> tuple[Citation, ...]:
    """A citation for each sentence that claims something. `sources` are best first."""
    candidates = [_Source(*source) for source in enumerate(sources)]
    said = ((answer[slice(*span)], span) for span in sentences(answer) if sources)
    return tuple(_cite(_Claim(text, question), span, candidates, check) for text, span in said if _is_a_claim(text))


def _is_a_claim(sentence: str) -> bool:
    """Not a rule, nor words such as "According to the text:", which only lead in to what follows."""
    return any(map(str.isalnum, sentence)) and not (sentence.endswith(":") and stems(sentence) <= _FRAMING)


def _cite(claim: _Claim, place: Span, sources: list[_Source], check: Check | None) -> Citation:
    """Its figures must be in the passages, though it may set one of the question's against one of theirs.

    It is in doubt if some are elsewhere than in the span cited.
    """
    absent = claim.figures.difference(*(source.figures for source in sources))
    if absent and (absent - claim.asked_figures or absent == claim.figures):
        return Citation(*place)
    fitting = sorted(sources, key=lambda one: -_share(claim.words, one.stems) - _share(claim.figures, one.figures))

    def supports() -> Iterator[tuple[float, int, Span, bool]]:
        topic = claim.words | claim.asked
        for source in fitting[:_SHORTLIST]:
            wanted = claim.own_figures - figures(source.about) or claim.own_figures
            for span, held, numbers, length in source.spans:
                score = 3 * _share(wanted, numbers) + 2 * _share(claim.own, held)
                score += _share(topic, held) + _share(topic, source.stems) - _COST_OF_JOINING * length
                rank = min(source.number, _SHORTLIST) if source.hit.score else 0  # a whole file's have no score
                yield score - _COST_OF_RANK * rank, source.number, span, wanted <= numbers

    if not (best := max(supports(), key=lambda support: support[0], default=None)):
        return Citation(*place)
    _, number, span, has_its_figures = best
    source = sources[number]
    quoted = source.hit.text[slice(*span)]
    verdict = _compare(claim, source, quoted)
    is_quoted = verdict == "same" and has_its_figures and claim.figures <= source.figures
    if not claim.own_figures and _share(claim.words, stems(quoted)) < _ENOUGH / 2:
        span = 0, len(source.hit.text)  # no word shows where in the passage it is
    is_close = _share(claim.words, source.stems) >= _ENOUGH
    has_a_new_name = is_close and not claim.names <= set().union(*(one.stems for one in sources))
    if verdict == "other" or has_a_new_name or not (check(claim.text, is_quoted) if check else is_quoted):
        return Citation(*place)
    return Citation(*place, True, number, *span)


def _compare(claim: _Claim, source: _Source, quoted: str) -> Verdict:
    held = stems(quoted)
    if _swaps_a_word(claim, source, quoted) or _changes_a_unit(claim, source) or _takes_another_row(claim, source):
        return "other"
    if (verdict := _against_rivals(claim, source)) != "same":
        return verdict
    is_shared = _share(claim.own, source.stems) >= _ENOUGH and _share(claim.own, held) >= _ENOUGH / 2
    if not (is_shared and claim.names <= source.stems and _share(claim.words, source.stems) >= _ENOUGH / 2):
        return "doubt"
    if _differs_in_negation(claim.text, max(_clauses(quoted, " but "), key=lambda one: len(claim.words & stems(one)))):
        return "other" if claim.words <= held else "doubt"  # "prohibited" is "not allowed"
    return "same"


def _against_rivals(claim: _Claim, source: _Source) -> Verdict:
    """The passage may give what was asked another figure of the same kind, in another sentence, row or column.

    A claim that only joins the words of one to the figure of the other is wrong. Any other is in doubt.
    """
    said = stems(claim.text.lower())
    facts = [(said & words, kinds, figure) for words, kinds, figure in _facts(source.hit.text)]
    verdicts: set[Verdict] = set()
    claimed = {one for one in claim.own_figures if not is_year(one)}
    for own, kinds, _ in (fact for fact in facts if {fact[2]} == claimed):
        rivals = [words for words, others, figure in facts if kinds & others and figure not in claim.figures]
        rivals = [words for words in rivals if own < words or own & claim.asked < words & claim.asked]
        verdicts.add("other" if any(claim.words <= own | words for words in rivals) else "doubt" if rivals else "same")
    return "same" if "same" in verdicts or not verdicts else min(verdicts)


def _facts(text: str) -> Iterator[tuple[set[str], set[object], float]]:
    """Each figure, after the words that say what it is, and its kinds: its unit, or its row and its column."""
    for start, end in sentences(text):
        cells = [cell.rpartition(": ") for cell in text[start:end].lower().split(" | ")]
        if cells[1:]:
            row = stems(" ".join(value for _, _, value in cells if wording(value)))
            yield from (
                (row | stems(label), {start, label}, one) for label, _, value in cells for one in figures(value)
            )
            continue
        for clause in _clauses(text[start:end], " but ", " and "):
            for figure, unit in _amounts(clause):
                yield _words(clause), {unit}, figure


def _clauses(text: str, *joints: str) -> list[str]:
    for joint in joints:
        text = text.replace(joint, "; ")
    return text.split("; ")


def _amounts(text: str) -> Iterator[tuple[float, str]]:
    """Each figure with its unit: the sign before it, or else the word after."""
    for figure in FIGURE.finditer(text):
        sign = text[max(figure.start() - 1, 0) : figure.start()].strip()
        yield value_of(figure[0]), sign or "".join(wording(text[figure.end() : figure.end() + 30])[:1])


def _changes_a_unit(claim: _Claim, source: _Source) -> bool:
    """Whether a figure has one currency or span of time in the claim, and only others in the passage."""
    written = [*_amounts(source.hit.text)]
    for figure, unit in _amounts(claim.text):
        kind = CURRENCIES if unit in CURRENCIES else DURATIONS if unit in DURATIONS else ()
        units = {other for value, other in written if value == figure}
        if units and unit not in units and all(other in kind for other in units):
            return True
    return False


def _takes_another_row(claim: _Claim, source: _Source) -> bool:
    """Whether the question picks out one row, and all that the claim adds is from the others."""
    lines = (line.split(" | ") for line in source.hit.text.split("\n") if " | " in line)
    rows = [_words(" ".join(cell.rpartition(": ")[2] for cell in cells)) for cells in lines]
    meant = [row for row in rows if row & claim.asked & claim.words]
    added = claim.own & set().union(*rows)
    return len(meant) == 1 and bool(added) and not (added & meant[0] or claim.own_figures)


def _swaps_a_word(claim: _Claim, source: _Source, quoted: str) -> bool:
    """Whether a word stands where the quotation has its opposite, or another word that the passage uses too."""
    said, written = wording(claim.text), wording(quoted)
    if said != written and sorted(said) == sorted(written) and sum(map(str.__ne__, said, written)) == 2:
        return True  # two words have changed places
    missing = [triple for triple in _triples(said) if triple[1] not in written]
    unused = [triple for triple in _triples(written) if triple[1] not in said]
    for (before, word, after), (left, other, right) in product(missing, unused):
        are_parties = word[:-2] == other[:-2] and {word[-2:], other[-2:]} in ({"ee", "er"}, {"ee", "or"})
        if (before == left or after == right) and (are_parties or frozenset((word, other)) in _PAIRS):
            return True
        if (before, after) == (left, right) and word in source.stems and stems(other):
            return True
    return False


def _triples(words: list[str]) -> Iterator[tuple[str, str, str]]:
    return zip(["^", *words], words, [*words[1:], "$"], strict=False)


def _differs_in_negation(sentence: str, quoted: str) -> bool:
    """A negation in the quotation counts only if it stands by a word of the sentence, and of nothing affirmed."""
    said, written = _marks(sentence), _marks(quoted)
    if _NEGATIONS & set(said):
        return not _NEGATIONS & set(written)
    content = [word for word in written if word in _NEGATIONS or stems(word)]
    denied = [after for before, after in pairwise([*content, *content[-2:-1]]) if before in _NEGATIONS]
    return any(word in said and content.count(word) <= denied.count(word) for word in denied if word != "only")


def _marks(text: str) -> list[str]:
    """Its wording, with a Chinese negation as a word of its own."""
    return wording("".join(f" {each} " if each in _NEGATIONS else each for each in text))


def _words(text: str) -> set[str]:
    return {stem for stem in stems(text.lower()) - _FRAMING if not any(map(str.isdigit, stem))}


def _share(wanted: set[Item], held: set[Item]) -> float:
    return len(wanted & held) / len(wanted) if wanted else 1.0
