"""Choosing the next token from its logits."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.errors import InputFault, ModelFault
from edge_rag.runtime.options import Sampling

# The penalty looks only this far back: answers are meant to repeat the passages further up the prompt.
PENALTY_WINDOW = 64


def advised_for_thinking(settings: Settings, given: Sampling) -> Sampling:
    """`given`, completed with what the model's makers advise, since greedy thought is apt to go round in circles.

    `settings` are a GGUF file's or a config.json's. Where they give no advice, it is what the makers of SmolLM3,
    Qwen3 and DeepSeek-R1 agree on, with Qwen's top-k for its own.
    """
    stated = settings.values
    if settings.path.suffix == ".json":
        stated = {**stated, **Settings.read(settings.path.with_name("generation_config.json"), optional=True).values}
    is_qwen = str(stated.get("general.architecture") or stated.get("model_type")).startswith("qwen")
    advice: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "top_k": 20 if is_qwen else 0}
    for name in advice:
        if value := stated.get(name) or stated.get(f"general.sampling.{name.removesuffix('erature')}"):
            with suppress(InputFault, TypeError):
                advice[name] = getattr(Sampling(**{name: value}), name)
    return replace(given, **{name: value for name, value in advice.items() if getattr(given, name) is None})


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
        if not settings.temperature or settings.temperature < 1e-6:
            return np.array([best]), np.ones(1, np.float32)

        if settings.top_k and settings.top_k < len(logits):
            rank = -int(settings.top_k)
            tokens = np.flatnonzero(logits >= np.partition(logits, rank)[rank])
            kept = logits[tokens]
        else:
            tokens, kept = np.arange(len(logits)), logits
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((kept - logits[best]) * np.float32(max(1 / settings.temperature, 1e-30)))

        least = max(settings.min_p, _nucleus_floor(weights, settings.top_p or 1))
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
