"""The kernels run on a card if there is one, and otherwise in Triton's interpreter."""

import pytest


@pytest.fixture(scope="session")
def kernels(cuda_extra):
    from tests.runtime.cuda.kernels.harness import Kernels

    return Kernels("cuda" if cuda_extra else "cpu")


@pytest.fixture(params=["own", "sm_75", "sm_86", "sm_90"])
def any_tiles(request, kernels, monkeypatch):
    """Also in the interpreter, work is then divided as each card would divide it."""
    if request.param != "own":
        if kernels.device != "cpu":
            pytest.skip("a card runs its own tiles")
        tiles = kernels.tiles.TABLE
        monkeypatch.setitem(tiles, kernels.tiles.INTERPRETER, kernels.tiles.tiles_for(int(request.param[3:])))
