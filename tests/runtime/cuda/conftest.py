"""The back end runs on a card if there is one, and otherwise on the stand-in, in Triton's interpreter."""

import importlib.util
import os

import pytest

from edge_rag.runtime.backends.cuda import driver


@pytest.fixture(scope="session")
def cuda_extra():
    """Whether there is a card. Triton looks for TRITON_INTERPRET when a kernel is defined, so import after this."""
    if not (importlib.util.find_spec("triton") and importlib.util.find_spec("torch")):
        pytest.skip("needs the cuda extra (torch and triton)")
    import torch

    if not torch.cuda.is_available():
        assert os.environ.setdefault("TRITON_INTERPRET", "1") == "1", "a card was asked for, and torch finds none"
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.support.cuda_stand_in import install

        install()
    return os.environ.get("TRITON_INTERPRET") != "1"


@pytest.fixture
def stand_in(cuda_extra, monkeypatch):
    """A new one, on which every card of this test is opened."""
    if cuda_extra:
        pytest.skip("for the stand-in alone")
    from tests.support.cuda_stand_in import StandIn

    monkeypatch.setattr(driver, "emulation", card := StandIn())
    return card


@pytest.fixture(params=["late-copies", "prompt-copies"])
def any_timing(request, cuda_extra):
    if not cuda_extra:
        request.getfixturevalue("stand_in").prompt_copies = request.param == "prompt-copies"
