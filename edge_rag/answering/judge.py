"""The model's own judgements: whether passages answer a question, and whether a text says what a sentence does.

Each is the log-odds of Yes against No as the reply's first token. A model is asked only if it gets some built-in
cases right.
"""

from edge_rag.answering import kept, prompt
from edge_rag.answering.excerpts import Excerpt
from edge_rag.answering.request import Request
from edge_rag.results import Hit

# The least odds of an answer, set with `benchmarks.real --part tuning`. A model hesitates over a paraphrase, and over a
# question whose answer is No. But where a passage matches the question's words, hesitating means that a detail differs.
BAR, BAR_IF_MATCHING = -2.4, 1.0
BAR_OF_SUPPORT = 2.7  # for the sentence that gives the answer; any later one needs only better than even odds
_TEXT = "The ferry to Oban leaves at 9:40 and costs £14. Bicycles travel free."
_NOTE = Excerpt(Hit("", None, None, _TEXT, 0, name="ferry.txt"), _TEXT)
_CASES = {
    "When does the bus to Oban leave?": False,
    "When does the ferry to Oban leave?": True,
    "How much is the ferry for a car?": False,
    "How much is the ferry to Oban?": True,
    "Who owns the ferry?": False,
}


def is_able(request: Request) -> bool:
    """It is tried once for each model, with about 200 tokens."""

    def trial() -> list[int]:
        odds = (request.assent(prompt.messages(question, [_NOTE], (), prompt.JUDGE)) for question in _CASES)
        return [all(one is not None and (one > 0) == right for one, right in zip(odds, _CASES.values(), strict=True))]

    if not request.fits(prompt.messages("?" * 200, [_NOTE], ())):
        return False
    return bool(kept.recall((request.model, _NOTE.text, _CASES, prompt.JUDGE), trial)[0])


def answers(request: Request, read: prompt.Fitted, by_computing: bool = False) -> float:
    """The odds that the passages hold the answer, or the figures from which it follows."""
    ask = prompt.JUDGE_FIGURES if by_computing else prompt.JUDGE
    return request.assent(read.asking(request.question, ask)) or 0.0


def says(request: Request, read: prompt.Fitted, sentence: str) -> float:
    """The odds that they bear out a sentence of the answer. They are still in the KV cache, and are not read again."""
    ask = f"Answer: {sentence}\nDo the files confirm this answer? Yes or No."
    return request.assent(read.asking(request.question, ask)) or 0.0
