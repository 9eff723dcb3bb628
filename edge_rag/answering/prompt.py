"""The words of a question's prompt, and what to leave out when they do not fit."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_rag.runtime import Message

_SYSTEM = "You answer questions about the user's documents, briefly and accurately."
_KEY, _QUESTION = "Key sentence:", "Question:"
_ANSWER = "Answer in a full sentence, in the words of the text."
_REQUEST, _SUMMARIZE = "Request:", "Summarize the text above in a few sentences, using only what it says."
_SHORTEST_PASSAGE = 40  # characters; less than this could not support an answer

Turn = tuple[str, str]  # a question and its answer
Count = Callable[[Sequence[Message]], int]  # of a prompt's tokens


@dataclass(frozen=True)
class Fitted:
    messages: list[Message]
    passages: int  # how many of those offered it holds, from the first
    notices: tuple[str, ...]


def turn_messages(history: Sequence[Turn]) -> list[Message]:
    return [message for asked, said in history for message in (Message("user", asked), Message("assistant", said))]


def opening(history: Sequence[Turn]) -> list[Message]:
    """Earlier turns come without their passages. They stay a prefix of the next prompt, and so are read only once."""
    return [Message("system", _SYSTEM), *turn_messages(history)]


def messages(question: str, passages: Sequence[str], history: Sequence[Turn], key: str = "") -> list[Message]:
    conversation = opening(history)
    if not passages:
        return [*conversation, Message("user", question)]
    # The best passage goes last, beside the question, where a small model attends most.
    parts = [*reversed(passages), *[f"{_KEY} {key}"] * bool(key), f"{_ANSWER}\n{_QUESTION} {question}"]
    return [*conversation, Message("user", "\n\n".join(parts))]


def summary_messages(request: str, text: str) -> list[Message]:
    return [Message("system", _SYSTEM), Message("user", f"{text}\n\n{_REQUEST} {request}\n{_SUMMARIZE}")]


def own_words(question: str) -> tuple[str, ...]:
    """What a prompt adds to the user's text, and so has no place in an answer."""
    return _SYSTEM, _KEY, _ANSWER, f"{_QUESTION} {question}", f"{_REQUEST} {question}", _SUMMARIZE


def latest_turns(history: Sequence[Turn], fit: Callable[[Sequence[Turn]], bool]) -> list[Turn]:
    """Leaving out a turn means reading all the later ones again, so up to half of those that would fit go with it.

    The first turn kept then stays the same for several questions.
    """
    start = bisect_left(range(len(history)), True, key=lambda first: fit(history[first:]))
    stride = 1 << max((len(history) - start).bit_length() - 2, 0)
    return list(history[start + -start % stride :])


def left_out(history: Sequence[Turn], turns: Sequence[Turn]) -> list[str]:
    count = len(history) - len(turns)
    return [f"{count} of {len(history)} earlier turns did not fit and were left out."] if count else []


def fit(
    question: str,
    passages: Sequence[str],
    history: Sequence[Turn],
    count: Count,
    limit: int,
    key: str = "",
) -> Fitted:
    """The fullest prompt of at most `limit` tokens, or where there is none, the shortest that could be answered.

    `passages` are best first. The oldest turns give way first, then the weakest passages, then the end of the best.
    The `key` sentence only repeats a passage, so it goes before any of them does.
    """
    kept, turns = list(passages), list(history)

    def fits(texts: Sequence[str], earlier: Sequence[Turn] = ()) -> bool:
        return count(messages(question, texts, earlier, key)) <= limit

    if key and not fits(kept):
        key = ""
    if fits(kept, turns):
        return Fitted(messages(question, kept, turns, key), len(kept), ())
    turns = latest_turns(history, lambda earlier: fits(kept, earlier))
    notices = left_out(history, turns)
    while len(kept) > 1 and not fits(kept, turns):
        kept.pop()
    if len(kept) < len(passages):
        notices.append(f"{len(passages) - len(kept)} of {len(passages)} passages did not fit and were left out.")
    if kept and not fits(kept, turns):
        best = kept[0]
        lengths = range(len(best), min(_SHORTEST_PASSAGE, len(best)) - 1, -1)
        length = lengths[bisect_left(lengths, True, hi=len(lengths) - 1, key=lambda end: fits([best[:end]]))]
        kept = [best[:length]]
        notices.append(f"Only the first {length:,} of the best passage's {len(best):,} characters fit.")
    if notices:
        notices[-1] += " Raise --context for more."
    return Fitted(messages(question, kept, turns, key), len(kept), tuple(notices))
