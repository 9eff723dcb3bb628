"""How close a head's logits come to the exact ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.head.dense import Head
from edge_rag.runtime.head.fit import SLACK_BYTES, unthreaded_products
from edge_rag.runtime.weights.rows import TensorRows

STATES = 128  # the most that a check looks at
MOST_DIVERGENCE = 0.01  # nats; about 1% of perplexity
LEAST_AGREEMENT = 0.99
_ROWS_AT_ONCE = 512
_STATES_AT_ONCE = 8


@dataclass(frozen=True)
class Check:
    divergence: float  # the mean KL from the exact distribution
    agreement: float  # the share of states with the same likeliest token

    @property
    def passed(self) -> bool:
        return self.divergence <= MOST_DIVERGENCE and self.agreement >= LEAST_AGREEMENT


def working_bytes(vocabulary: int, width: int, states: int) -> int:
    """An upper bound, with room for the states that the caller holds."""
    return 4 * (vocabulary * (STATES + 8 * _STATES_AT_ONCE) + (3 * _ROWS_AT_ONCE + states) * width) + SLACK_BYTES


def check(head: Head, rows: TensorRows, states: NDArray[np.float32]) -> Check:
    """On up to STATES of `states`, evenly spread."""
    states = states[:: -(-len(states) // STATES)]
    vocabulary = rows.shape[0]
    exact = np.empty((len(states), vocabulary), np.float32)
    with unthreaded_products():
        for start in range(0, vocabulary, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, vocabulary)
            exact[:, start:stop] = states @ rows.span(start, stop).T

    divergence, agreeing = 0.0, 0
    for start in range(0, len(states), _STATES_AT_ONCE):
        wanted = exact[start : start + _STATES_AT_ONCE]
        found = np.empty_like(wanted)
        head.logits(states[start : start + _STATES_AT_ONCE], found)
        agreeing += int((found.argmax(axis=1) == wanted.argmax(axis=1)).sum())
        wanted = log_softmax(wanted)
        divergence += float((np.exp(wanted) * (wanted - log_softmax(found))).sum(dtype=np.float64))
    return Check(divergence / len(states), agreeing / len(states))


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted: NDArray[np.float32] = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
