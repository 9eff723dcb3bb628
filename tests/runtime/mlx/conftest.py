import pytest


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core", reason="needs the mlx extra")


@pytest.fixture(params=["float32", "float16"])
def precision(request, mx, monkeypatch):
    """Metal computes in float16 and the CPU build in float32, but either can run both."""
    from edge_rag.runtime.backends.mlx import backend, costs

    monkeypatch.setattr(backend, "hardware", lambda: costs.Hardware(request.param, costs.CPU_BUILD_BYTES))
    return request.param
