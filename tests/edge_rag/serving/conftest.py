import pytest

from benchmarks.serving.process import served
from tests.support.app_fixtures import REAL_MODEL


@pytest.fixture(scope="session")
def real_options(real_model_folder):
    return "--model", REAL_MODEL, "--quantize", "q8", "--head", "dense", "--max-tokens", 40


@pytest.fixture(scope="module")
def server(real_options, _notes_library):
    with served("--library", _notes_library, *real_options) as running:
        while_starting = running.errors()
        yield running
        assert running.errors() == while_starting
