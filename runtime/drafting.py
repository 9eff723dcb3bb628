"""Guesses from a small model with the same vocabulary, for where the prompt offers none."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from edge_rag.runtime.engine import Engine, common_prefix
from edge_rag.runtime.text import Tokenizer

CONFIDENCE_CLASSES = 5


def same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Models of one family may differ in their added tokens and padding, which only costs a wrong guess."""
    shared = min(first.vocabulary.size, second.vocabulary.size)
    ordinary = [token for token in range(0, shared, 7) if token not in first.added and token not in second.added]
    differing = sum(first.vocabulary.piece(token) != second.vocabulary.piece(token) for token in ordinary)
    return differing <= len(ordinary) // 100 and shared >= 0.9 * max(first.vocabulary.size, second.vocabulary.size)


class DraftModel:
    """`vocabulary` is the number of tokens that both models have weights for."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self.engine = engine
        self.step_s = 0.0  # a running mean
        self._vocabulary = vocabulary

    def guess(self, text: Sequence[int]) -> tuple[int, int] | None:
        """The likeliest next token, and the class of the model's confidence in it."""
        engine = self.engine
        if len(text) > engine.context:
            return None
        held = len(engine.tokens)
        engine.truncate(common_prefix(engine.tokens, text[:-1]))  # the last is always run, for its logits
        new = [token if token < self._vocabulary else 0 for token in text[len(engine.tokens) :]]
        start = perf_counter()
        logits = engine.extend(new)[0, : self._vocabulary]
        if len(new) == 1:
            self.step_s += (perf_counter() - start - self.step_s) * (0.1 if self.step_s else 1)
        if len(new) > 1 or len(engine.tokens) <= held:  # a draft's first guess, to which a wrong one leads back
            engine.mark()
        best = int(logits.argmax())
        probability = 1 / float(np.exp(logits - logits[best]).sum())
        return best, min(int(probability * CONFIDENCE_CLASSES), CONFIDENCE_CLASSES - 1)
