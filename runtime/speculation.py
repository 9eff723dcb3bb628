"""Guessing the next tokens, so that one pass over the weights can yield several.

An answer about some passages repeats their phrases. The lookup continues the longest earlier occurrence of the text's
end. A draft model, if there is one, guesses where the lookup is unsure. The engine then scores the whole draft at once,
and a drafted token is kept only if it is the very token that the sampler draws there, so a draft changes the time and
never the text.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from statistics import median_low

import numpy as np

from edge_rag.runtime.drafting import DraftModel

LONGEST_DRAFT = 15
LONGEST_STREAMED_DRAFT = 31
_MODEL_RATE = 0.7  # how often a draft model is taken to be right, until it has a record
_SURE_ENOUGH = 0.8  # a lookup that comes true this often is not worth a step of the draft model

# What is known of a guess: the length of the match behind it, as an index into _LENGTH_CLASSES, and whether every
# match of that length continues in the same way. For a draft model: its class of confidence, and whether the lookup
# made the same guess.
Evidence = tuple[int, str]
Guess = tuple[int, Evidence]
Matches = dict[int, int]  # for an earlier position, how many tokens before it match the text's end
_LENGTH_CLASSES = (0, 0, 1, 2, 3, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6)

# How often such guesses came true in recorded answers, by agreement and length class. Only a starting point;
# `python -m benchmarks.answers_replay` measures them.
_PRIOR_RATES = {
    "mixed": (0.2, 0.35, 0.45, 0.45, 0.5, 0.5, 0.5),
    "unanimous": (0.5, 0.65, 0.75, 0.77, 0.83, 0.9, 0.94),
    # A draft model is first taken at its word.
    "model": (0.15, 0.3, 0.5, 0.7, 0.9),
    "model and lookup": (0.5, 0.6, 0.7, 0.8, 0.95),
}
_PRIOR_WEIGHT = 8  # in guesses
_MEMORY = 0.99  # what is left of a class's record after one more guess of that class


class PromptLookup:
    """The text so far, and where its end has occurred before."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens: list[int] = []
        self._positions: defaultdict[int, list[int]] = defaultdict(list)
        self.matches: Matches = {}
        prompt = list(tokens)
        for token in prompt[: -len(_LENGTH_CLASSES)]:  # too far back to bear on a match's class
            self._store(token)
        for token in prompt[-len(_LENGTH_CLASSES) :]:
            self.append(token)

    def append(self, token: int) -> None:
        self.matches = self._advance(self.matches, token)
        self._store(token)

    def guess(self, matches: Matches) -> Guess | None:
        if not matches:
            return None
        longest = max(matches.values())
        # Among the longest matches, the commonest continuation wins, and then the latest.
        votes: dict[int, int] = {}
        for position, length in reversed(matches.items()):
            if length == longest:
                votes[self.tokens[position]] = votes.get(self.tokens[position], 0) + 1
        length_class = _LENGTH_CLASSES[min(longest, len(_LENGTH_CLASSES) - 1)]
        return max(votes, key=votes.__getitem__), (length_class, "unanimous" if len(votes) == 1 else "mixed")

    def supposing(self, matches: Matches, token: int) -> Matches:
        """The matches if `token` came next."""
        matches = self._advance(matches, token)
        matches.pop(len(self.tokens), None)  # nothing follows the end yet
        return matches

    def _advance(self, matches: Matches, token: int) -> Matches:
        return {position + 1: matches.get(position, 0) + 1 for position in self._positions.get(token, ())}

    def _store(self, token: int) -> None:
        self._positions[token].append(len(self.tokens))
        self.tokens.append(token)


class Acceptance:
    """How often guesses come true. Every token tests the lookup's, drafted or not, so that is free to learn."""

    def __init__(self) -> None:
        self._records: dict[Evidence, tuple[float, float]] = {}

    def rate(self, evidence: Evidence) -> float:
        strength, kind = evidence
        right, tried = self._records.get(evidence, (0.0, 0.0))
        return (right + _PRIOR_WEIGHT * _PRIOR_RATES[kind][strength]) / (tried + _PRIOR_WEIGHT)

    def record(self, evidence: Evidence, came_true: bool) -> None:
        right, tried = self._records.get(evidence, (0.0, 0.0))
        self._records[evidence] = right * _MEMORY + came_true, tried * _MEMORY + 1


class PassCosts:
    """The time of a pass by its number of tokens, from recent passes.

    Old ones are forgotten, so a size that once looked slow is tried again.
    """

    _REMEMBERED = 256

    def __init__(self, streamed: bool = False) -> None:
        self._passes: deque[tuple[int, float]] = deque(maxlen=self._REMEMBERED)
        self._streamed = streamed
        # Of a single step, for each token beyond the largest size that has been timed.
        self._least_slope = 0.01 if streamed else 0.05

    @property
    def step_s(self) -> float:
        """The time of the smallest pass on record, or 0."""
        smallest = min((tokens for tokens, _ in self._passes), default=0)
        return median_low([seconds for tokens, seconds in self._passes if tokens == smallest] or [0.0])

    def record(self, tokens: int, seconds: float) -> None:
        self._passes.append((tokens, seconds))

    def relative(self) -> list[float]:
        """The cost in single steps of 1, 2, 3... tokens, as far as twice the largest size that has been timed.

        A streamed pass waits for the disk whatever its size, so there none is spent on timing a single token.
        """
        samples = defaultdict(list)
        for tokens, seconds in self._passes:
            samples[tokens].append(seconds)
        if not self._streamed and 1 not in samples:
            return [1.0]
        costs, step = {1: 1.0}, self.step_s or 1e-9
        for size in sorted(samples):
            cost = median_low(samples[size]) / step
            if cost < size or len(samples[size]) > 1:  # one slow pass may be a hiccup
                costs[size] = cost
        # The first few tokens ride on the wait for the weights; later ones cost more.
        last = max(costs)
        end = max(2 * last, 16 * self._streamed)
        costs[end] = costs[last] + (end - last) * max(1.5 * (costs[last] - 1) / max(last - 1, 1), self._least_slope)
        curve = np.interp(np.arange(1, end + 1), list(costs), list(costs.values()))
        return [float(cost) for cost in np.maximum.accumulate(curve)]


class Speculator:
    """Drafts as many tokens as should give the most tokens a second, which may be none. Keep one for each engine."""

    def __init__(self, stop_tokens: Collection[int], streamed: bool = False, model: DraftModel | None = None) -> None:
        self.costs = PassCosts(streamed)
        self._longest = LONGEST_STREAMED_DRAFT if streamed else LONGEST_DRAFT
        self._model = self._draft_model = model
        self._model_rate = _MODEL_RATE
        self._acceptance = Acceptance()
        self._stop_tokens = stop_tokens
        self._lookup = PromptLookup(())
        self._untested: deque[Guess] = deque()  # the last draft's guesses, while they come true

    def begin(self, prompt: Iterable[int], ask_model: bool = True) -> None:
        self._model = self._draft_model if ask_model else None
        self._lookup = PromptLookup(prompt)
        self._untested.clear()

    def observe(self, token: int) -> None:
        guess = self._lookup.guess(self._lookup.matches)
        drafted = self._untested.popleft() if self._untested else None
        for guessed, evidence in filter(None, {guess, drafted}):
            self._acceptance.record(evidence, guessed == token)
        # Its record drifts back up while it is not asked, so that it is tried again.
        asked = drafted and drafted[1][1].startswith("model")
        outcome, weight = (drafted[0] == token, 0.05) if drafted and asked else (_MODEL_RATE, 0.002)
        self._model_rate += weight * (outcome - self._model_rate)
        if drafted and drafted[0] != token:
            self._untested.clear()
        self._lookup.append(token)

    def draft(self, most: int) -> list[int]:
        costs = self.costs.relative()[: min(most, self._longest) + 1]
        # A step of the draft model, in single steps. Until both have been timed, it is taken to be cheap.
        price = self._model.step_s / self.costs.step_s if self._model and self.costs.step_s else 0.02
        draft: list[int] = []
        self._untested.clear()
        matches, spent, best_length = self._lookup.matches, 0.0, 0
        chance = expected = best_expected = 1.0
        for length, cost in enumerate(costs[1:], 1):
            guess = self._lookup.guess(matches)
            rate = self._acceptance.rate(guess[1]) if guess else 0.0
            # The model is asked if the tokens that it should add are worth its time.
            gain = chance * (self._model_rate - rate)
            if self._model and rate < _SURE_ENOUGH and gain * (cost + spent) > price * expected:
                spent += price
                guess = self._better(guess, self._model.guess([*self._lookup.tokens, *draft]))
            if guess is None:
                break
            self._untested.append(guess)
            chance *= self._acceptance.rate(guess[1])
            # The pass that scores a stop token's place yields it anyway, and nothing follows it.
            if guess[0] in self._stop_tokens or chance < 0.02:
                break
            draft.append(guess[0])
            matches = self._lookup.supposing(matches, guess[0])
            expected += chance
            if expected / (cost + spent) > best_expected / (costs[best_length] + spent):
                best_expected, best_length = expected, length
        return draft[:best_length]

    def _better(self, looked_up: Guess | None, modelled: tuple[int, int] | None) -> Guess | None:
        if modelled is None:
            return looked_up
        token, confidence = modelled
        if looked_up and looked_up[0] == token:
            return token, (confidence, "model and lookup")
        guesses = filter(None, (looked_up, (token, (confidence, "model"))))
        return max(guesses, key=lambda guess: self._acceptance.rate(guess[1]))
