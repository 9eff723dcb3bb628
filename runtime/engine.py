"""The seam between generating text and running a model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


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
        """Tokens in one pass. Feed a prompt in pieces this long to report progress or to stop between them."""

    @property
    def tokens(self) -> Sequence[int]:
        """The tokens in the KV cache."""

    def extend(self, tokens: Sequence[int], logits: int = 1) -> NDArray[np.float32]:
        """Append tokens, and return the logits after each of the last `logits` of them, a row each.

        The result for a token does not depend on how the sequence was cut into calls.
        """

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""

    def close(self) -> None: ...
