"""Guessing the next tokens from the prompt, so that one pass over the weights can yield several.

An answer about some passages repeats their phrases. The lookup continues the longest earlier occurrence of the text's
end. The engine then scores the whole draft at once, and a drafted token is kept only if it is the very token that the
sampler draws there, so a draft changes the time and never the text.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from statistics import median_low

import numpy as np

LONGEST_DRAFT = 15

# What is known of a guess: the length of the match behind it, as an index into _LENGTH_CLASSES, and whether every
# match of that length continues in the same way.
Evidence = tuple[int, bool]
_LENGTH_CLASSES = (0, 0, 1, 2, 3, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6)

# How often such guesses came true in recorded answers, by agreement and length class. Only a starting point;
# `python -m benchmarks.answers_replay` measures them.
_PRIOR_RATES = {
    False: (0.2, 0.35, 0.45, 0.45, 0.5, 0.5, 0.5),
    True: (0.5, 0.65, 0.75, 0.77, 0.83, 0.9, 0.94),
}
_PRIOR_WEIGHT = 8  # in guesses
_MEMORY = 0.99  # what is left of a class's record after one more guess of that class


class PromptLookup:
    """The text so far, and for each earlier position how many tokens before it match the text's end."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._positions: defaultdict[int, list[int]] = defaultdict(list)
        self._matches: dict[int, int] = {}
        prompt = list(tokens)
        for token in prompt[: -len(_LENGTH_CLASSES)]:  # too far back to bear on a match's class
            self._store(token)
        for token in prompt[-len(_LENGTH_CLASSES) :]:
            self.append(token)

    def append(self, token: int) -> None:
        self._matches = self._advance(self._matches, token)
        self._store(token)

    def guesses(self) -> Iterator[tuple[int, Evidence]]:
        """Each guess assumes the ones before it."""
        matches = self._matches
        while matches:
            longest = max(matches.values())
            # Among the longest matches, the commonest continuation wins, and then the latest.
            votes: dict[int, int] = {}
            for position, length in reversed(matches.items()):
                if length == longest:
                    votes[self._tokens[position]] = votes.get(self._tokens[position], 0) + 1
            token = max(votes, key=votes.__getitem__)
            yield token, (_LENGTH_CLASSES[min(longest, len(_LENGTH_CLASSES) - 1)], len(votes) == 1)
            matches = self._advance(matches, token)
            matches.pop(len(self._tokens), None)  # nothing follows the end yet

    def _advance(self, matches: dict[int, int], token: int) -> dict[int, int]:
        return {position + 1: matches.get(position, 0) + 1 for position in self._positions.get(token, ())}

    def _store(self, token: int) -> None:
        self._positions[token].append(len(self._tokens))
        self._tokens.append(token)


class Acceptance:
    """How often guesses come true. Every token tests a guess, drafted or not, so this stays current for nothing."""

    def __init__(self) -> None:
        self._records: dict[Evidence, tuple[float, float]] = {}

    def rate(self, evidence: Evidence) -> float:
        length_class, agreed = evidence
        right, tried = self._records.get(evidence, (0.0, 0.0))
        return (right + _PRIOR_WEIGHT * _PRIOR_RATES[agreed][length_class]) / (tried + _PRIOR_WEIGHT)

    def record(self, evidence: Evidence, came_true: bool) -> None:
        right, tried = self._records.get(evidence, (0.0, 0.0))
        self._records[evidence] = right * _MEMORY + came_true, tried * _MEMORY + 1


class PassCosts:
    """The time of a pass by its number of tokens, from recent passes.

    Old ones are forgotten, so a size that once looked slow is tried again.
    """

    _REMEMBERED = 256
    _LEAST_SLOPE = 0.05  # of a single step, for each token beyond the largest size that has been timed

    def __init__(self) -> None:
        self._passes: deque[tuple[int, float]] = deque(maxlen=self._REMEMBERED)

    def record(self, tokens: int, seconds: float) -> None:
        self._passes.append((tokens, seconds))

    def relative(self) -> list[float]:
        """The cost in single steps of 1, 2, 3... tokens, as far as twice the largest size that has been timed."""
        samples = defaultdict(list)
        for tokens, seconds in self._passes:
            samples[tokens].append(seconds)
        step = median_low(samples.pop(1, [0.0]))
        if step <= 0:
            return [1.0]
        costs = {1: 1.0}
        for size in sorted(samples):
            cost = median_low(samples[size]) / step
            if cost < size or len(samples[size]) > 1:  # one slow pass may be a hiccup
                costs[size] = cost
        # The first few tokens ride on the wait for the weights; later ones cost more.
        last = max(costs)
        costs[2 * last] = costs[last] + last * max(1.5 * (costs[last] - 1) / max(last - 1, 1), self._LEAST_SLOPE)
        curve = np.interp(np.arange(1, 2 * last + 1), list(costs), list(costs.values()))
        return [float(cost) for cost in np.maximum.accumulate(curve)]


class Speculator:
    """Drafts as many tokens as should give the most tokens a second, which may be none. Keep one for each engine."""

    def __init__(self, stop_tokens: Collection[int]) -> None:
        self.costs = PassCosts()
        self._acceptance = Acceptance()
        self._stop_tokens = stop_tokens
        self._lookup = PromptLookup(())

    def begin(self, prompt: Iterable[int]) -> None:
        self._lookup = PromptLookup(prompt)

    def observe(self, token: int) -> None:
        if guess := next(self._lookup.guesses(), None):
            self._acceptance.record(guess[1], guess[0] == token)
        self._lookup.append(token)

    def draft(self, most: int) -> list[int]:
        costs = self.costs.relative()[: min(most, LONGEST_DRAFT) + 1]
        draft: list[int] = []
        chance = expected = best_speed = 1.0
        best_length = 0
        for cost, (token, evidence) in zip(costs[1:], self._lookup.guesses(), strict=False):
            chance *= self._acceptance.rate(evidence)
            # The pass that scores a stop token's place yields it anyway, and nothing follows it.
            if token in self._stop_tokens or chance < 0.02:
                break
            draft.append(token)
            expected += chance
            if expected / cost > best_speed:
                best_speed, best_length = expected / cost, len(draft)
        return draft[:best_length]
