"""One suite for every back end and engine: `pytest tests/conformance -m "" -k cuda`, or numpy, cpu, mlx or llama.

It needs no network. Triton's interpreter takes seconds for a pass, so the models are tiny and the passes few.
"""

from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from edge_rag import Model
from edge_rag.runtime.checkpoint import open_checkpoint
from tests.conformance.models import write_model
from tests.conformance.oracle import tokens_and_logits
from tests.conformance.targets import NUMPY
from tests.support.numpy_backend import reference_engine

CONTEXT = 128


class Case(NamedTuple):
    path: Path
    tokens: list[int]
    logits: np.ndarray  # the NumPy back end's, after each token


@pytest.fixture(scope="session")
def _cases(tmp_path_factory):
    @cache
    def made(kind, avoided):
        path = write_model(tmp_path_factory.mktemp("conformance") / f"{kind}.gguf", kind, avoided)
        return Case(path, *tokens_and_logits(path, 48))

    return made


@pytest.fixture
def case_of(_cases, target):
    return lambda kind: _cases(kind, target.rounds_again)


@pytest.fixture
def case(case_of):
    return case_of("qk-norm")


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def load(target, opened):
    """`load(case, **arguments)` gives a Model on the target, or `on` another."""
    target.require()

    def model(case, on=target, **arguments):
        usual = {"context": CONTEXT, "threads": 1, "head": "dense", "with_library": False, **on.arguments}
        return opened.enter_context(Model(case.path, **usual | arguments))

    return model


@pytest.fixture
def start(target, load, opened):
    """As `load`, for the engine alone."""

    def engine(case, context=CONTEXT, **arguments):
        if target is NUMPY:
            return opened.enter_context(closing(reference_engine(open_checkpoint(case.path), context)))
        return load(case, context=context, **arguments).session.loaded.engine

    return engine
