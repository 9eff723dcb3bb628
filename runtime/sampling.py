"""Choosing the next token from its logits."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.errors import ModelFault

# The penalty looks only this far back: answers are meant to repeat the passages further up the prompt.
PENALTY_WINDOW = 64


@dataclass(frozen=True)
class Sampling:
    """Applied in the order penalty, temperature, top-k, top-p, min-p. The defaults take the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0 and self.top_k % 1 == 0, "a whole number, 0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
        ):
            if not valid:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)}.")


class Sampler:
    """Each token takes exactly one random number, so a seed's text does not depend on how tokens were batched."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = random.Random(None if sampling.seed is None else str(sampling.seed))  # -1 is not 1

    def sample(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        tokens, weights = self.candidates(logits, history)
        if len(tokens) == 1:
            self._random.random()
            return int(tokens[0])
        cumulative = np.cumsum(weights, dtype=np.float64)
        return int(tokens[cumulative.searchsorted(self._random.random() * cumulative[-1], "right")])

    def candidates(
        self, logits: NDArray[np.float32], history: Sequence[int]
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The tokens that may be drawn, and their weights: 1 for the likeliest. The vocabulary is never sorted."""
        settings = self._sampling
        if settings.repetition_penalty != 1 and history:
            logits = logits.copy()
            seen = list(set(history[-PENALTY_WINDOW:]))
            logits[seen] *= np.where(logits[seen] > 0, 1 / settings.repetition_penalty, settings.repetition_penalty)
        best = logits.argmax()  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise ModelFault("The model's output is not a number, so its weights are damaged. Download it again.")
        if settings.temperature < 1e-6:
            return np.array([best]), np.ones(1, np.float32)

        if 0 < settings.top_k < len(logits):
            rank = -int(settings.top_k)
            tokens = np.flatnonzero(logits >= np.partition(logits, rank)[rank])
            kept = logits[tokens]
        else:
            tokens, kept = np.arange(len(logits)), logits
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((kept - logits[best]) * np.float32(max(1 / settings.temperature, 1e-30)))

        least = max(settings.min_p, _nucleus_floor(weights, settings.top_p))
        if least == 0:
            return tokens, weights
        likely = np.flatnonzero(weights >= least)
        return tokens[likely], weights[likely]


def _nucleus_floor(weights: NDArray[np.float32], top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum(dtype=np.float64))
    # Tokens lighter than this hold less than 1 - top_p between them, so none of them is needed.
    heavy = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    last = int(np.cumsum(heavy, dtype=np.float64).searchsorted(top_p * total))
    return float(heavy[min(last, len(heavy) - 1)])
