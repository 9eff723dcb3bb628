import pytest

from edge_rag.index import Store
from edge_rag.models import search_models
from tests.index.stand_in import BagOfWords


@pytest.fixture
def embedder():
    return BagOfWords()


@pytest.fixture
def store(tmp_path, embedder):
    with Store(tmp_path / "library.db", lambda name: embedder) as opened:
        yield opened


@pytest.fixture(scope="session")
def real_embedder():
    return search_models.load_embedder(search_models.embedder_name(None), offline=False, progress=None)
