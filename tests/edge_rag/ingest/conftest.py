import pytest

from edge_rag import Library
from edge_rag.models import search_models
from tests.support.ingesting import load_stand_in


@pytest.fixture
def library(home, monkeypatch):
    """An empty library with the stand-in embedder."""
    monkeypatch.setattr(search_models, "load_embedder", load_stand_in)
    with Library(home / "test.db") as opened:
        yield opened


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return (tmp_path / "docs").resolve()
