"""The model's own judgements: whether passages answer a question, and whether a text says what a sentence does.

Each is the log-odds of Yes against No as the reply's first token. A model is asked only if it gets some built-in
cases right.
"""

from dataclasses import dataclass

from edge_rag.answering import intent, kept, prompt
from edge_rag.answering.excerpts import Excerpt, document_text, whole
from edge_rag.answering.request import Request
from edge_rag.results import Hit
from edge_rag.runtime import Message

# The least odds for answering, and for showing the answer as supported, set with `benchmarks.real --part tuning`.
# A model hesitates over a paraphrase, and over a question whose answer is No. But where a passage matches the
# question's words, hesitating means that a detail differs. A larger model's odds lie further from these bars.
_BARS, _BARS_IF_MATCHING = (-2.4, 2.7), (1.0, 4.4)
_TEXT = "The ferry to Oban leaves at 9:40 and costs £14. Bicycles travel free."
_NOTE = Excerpt(Hit("", None, None, _TEXT, 0, name="ferry.txt"), _TEXT)
_CASES = {
    "When does the bus to Oban leave?": False,
    "When does the ferry to Oban leave?": True,
    "How much is the ferry for a car?": False,
    "How much is the ferry to Oban?": True,
    "Who owns the ferry?": False,
}


@dataclass(frozen=True)
class Judgement:
    read: prompt.Fitted
    answers: bool
    is_sure: bool


def is_able(request: Request) -> bool:
    """It is tried once for each model, with about 200 tokens."""

    def trial() -> list[int]:
        odds = (request.assent(prompt.messages(question, [_NOTE], (), prompt.JUDGE)) for question in _CASES)
        return [all(one is not None and (one > 0) == right for one, right in zip(odds, _CASES.values(), strict=True))]

    if not request.fits(prompt.messages("?" * 200, [_NOTE], ())):
        return False
    return bool(kept.recall((request.model, _NOTE.text, _CASES, prompt.JUDGE), trial)[0])


def answers(request: Request, read: prompt.Fitted, calculates: bool, is_matching: bool) -> Judgement:
    """Whether the passages hold the answer, or the figures from which it follows."""
    odds = request.assent(read.asking(request.question, prompt.JUDGE_FIGURES if calculates else prompt.JUDGE)) or 0.0
    is_yes_or_no = intent.is_yes_or_no(request.question)
    least, sure = _BARS_IF_MATCHING if is_matching and not (calculates or is_yes_or_no) else _BARS
    least = max(least, 0.0) if read.turns else least  # earlier answers lift the odds by about 2
    return Judgement(read, odds >= least, odds >= (least if is_yes_or_no else sure))


def says(request: Request, read: prompt.Fitted, sentence: str, is_first: bool) -> bool:
    """Whether they bear out a sentence of the answer. They are still in the KV cache, and are not read again.

    A later sentence is not the answer itself, so even odds will do for it.
    """
    ask = f"Answer: {sentence}\nDo the files confirm this answer? Yes or No."
    return (request.assent(read.asking(request.question, ask)) or 0.0) > _BARS[1] * is_first


def is_about(request: Request, hit: Hit, words: str) -> bool:
    """For words that the passage lacks: "power" may be its electricity, but "gas" is not."""
    asked = f'{document_text([whole(hit)])}\n\nIs this file about "{words}"? Yes or No.'
    return (request.assent([*prompt.opening(()), Message("user", asked)]) or 0.0) > 0
