"""The frequencies of rotary position embeddings, and the ways in which models stretch them."""

import math
from collections.abc import Sequence


def base_frequencies(base: float, head_size: int) -> list[float]:
    return [base ** (-index / head_size) for index in range(0, head_size, 2)]


def _slowed(frequency: float, factor: float, share: float) -> float:
    """Between the frequency itself (a share of 0 or less) and the frequency over `factor` (1 or more)."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share + share / factor)


def llama3_frequencies(
    frequencies: Sequence[float], factor: float, trained_context: int, few_turns: float, many_turns: float
) -> list[float]:
    """Pairs that turned few times over the trained context are slowed fully, those that turned many not at all."""
    return [
        _slowed(frequency, factor, (many_turns - trained_context * frequency / math.tau) / (many_turns - few_turns))
        for frequency in frequencies
    ]


def yarn_frequencies(
    base: float, head_size: int, factor: float, trained_context: int, few_turns: float, many_turns: float, whole: bool
) -> list[float]:
    """The same idea, but the ramp is linear in the pair's index. `whole` rounds its ends outwards."""

    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(trained_context / (turns * math.tau), base)

    first, last = pair_that_makes(many_turns), pair_that_makes(few_turns)
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return [
        _slowed(frequency, factor, (index - first) / (last - first or 0.001))
        for index, frequency in enumerate(base_frequencies(base, head_size))
    ]


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
