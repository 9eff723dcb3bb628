"""The seam between generating text and running a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Called between layers with the share of the work that is done. It may raise, to abandon the pass.
Watch = Callable[[float], None]


class Engine(Protocol):
    """A model with one sequence in its KV cache. Use it from one thread at a time."""

    @property
    def name(self) -> str: ...

    @property
    def kernels(self) -> str:
        """The instruction set in use, such as "avx2"."""

    @property
    def context(self) -> int:
        """How many tokens the KV cache can hold."""

    @property
    def batch(self) -> int:
        """Tokens in one pass. A prompt that is fed in pieces this long keeps the finished ones if it is abandoned."""

    @property
    def streams(self) -> bool:
        """Whether each pass reads weights from the disk, so that a few more tokens in it cost next to nothing."""

    @property
    def tokens(self) -> Sequence[int]:
        """The tokens in the KV cache."""

    def extend(self, tokens: Sequence[int], logits: int = 1, watch: Watch | None = None) -> NDArray[np.float32]:
        """Append tokens, and return the logits after each of the last `logits` of them, a row each.

        The result for a token does not depend on how the sequence was cut into calls.
        """

    def refine(self, row: int, logits: NDArray[np.float32], among: NDArray[np.intp]) -> None:
        """Make the best of the tokens `among` as exact as the best of all, in that row of the last `extend`."""

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens. With windows or recurrent states, more may have to go."""

    def mark(self, lasting: bool = False) -> None:
        """The sequence may later be cut here, or just before. A mark takes the place of the last one of its kind."""

    def close(self) -> None: ...


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
