"""Every back end and engine, and what each claims. A test of a feature that one lacks checks that it is refused."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import pytest

from edge_rag.runtime import device_choice
from edge_rag.runtime.errors import Unavailable
from tests.conformance.oracle import EIGHT_BITS, SIXTEEN_BITS, THIRTY_TWO_BITS, assert_close


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    engine: str = "native"
    lacks: tuple[str, ...] = ()
    error: float = EIGHT_BITS  # the most, against the NumPy back end
    rounds_again: tuple[str, ...] = ()  # types whose weights it changes, which its own tests measure
    exact_cuts: bool = False  # whether a token's logits are the same bits however the sequence is cut into calls

    @property
    def arguments(self):
        return {"device": self.device} | ({"engine": self.engine} if self.engine != "native" else {})

    def assert_close(self, found, expected):
        assert_close(found, expected, self.error)

    def require(self):
        """Without a card, CUDA runs in Triton's interpreter."""
        if self.engine == "llama" and not find_spec("llama_cpp"):
            pytest.skip("needs the llama extra")
        if self.device == "cpu":
            return
        if not all(map(find_spec, device_choice.EXTRAS[self.device])):
            pytest.skip(f"needs the {self.device} extra")
        try:
            device_choice.probe(self.device)
        except Unavailable:
            if self.device != "cuda":
                raise
            os.environ["TRITON_INTERPRET"] = "1"
            from tests.support.cuda_stand_in import install

            install()


NUMPY = Target("numpy", error=THIRTY_TWO_BITS)  # an engine alone, which no Model loads
CPU = Target("cpu", exact_cuts=True)
OTHERS = (
    Target("cuda", device="cuda", error=SIXTEEN_BITS),
    Target("mlx", device="mlx", error=SIXTEEN_BITS, rounds_again=("Q6_K",)),
    Target("llama", engine="llama", lacks=("compression", "arc", "streaming")),
)


def over(*targets):
    """Those that need an extra are slow."""
    cases = [pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each in OTHERS)) for each in targets]
    return pytest.mark.parametrize("target", cases)


every_engine = over(NUMPY, CPU, *OTHERS)
every_model = over(CPU, *OTHERS)


def having(feature):
    return over(*(each for each in (CPU, *OTHERS) if feature not in each.lacks))


def lacking(feature):
    return over(*(each for each in (CPU, *OTHERS) if feature in each.lacks))
