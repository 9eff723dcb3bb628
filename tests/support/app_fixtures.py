"""Fixtures for the public API, the commands and the chat app. tests/conftest.py loads them."""

import shutil

import pytest

import edge_rag
from edge_rag import settings
from edge_rag.models import model_files

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = {
    "contract.md": "# Employment\n\nThe notice period is three months.\n\n# Probation\n\n"
    "During probation the notice period is two weeks.\n",
    "garden.txt": "The tomatoes are watered every Tuesday morning.\n",
    "boiler.txt": "The boiler was last serviced by Northgate Heating in October 2021.\n",
}


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """A small Qwen3-shaped GGUF file. It runs at once, and talks nonsense."""
    from tests.support.small_gguf import write_small_qwen3

    return write_small_qwen3(tmp_path_factory.mktemp("model") / "small-Q4_K_M.gguf")


@pytest.fixture(scope="session")
def real_model_folder():
    return model_files.locate(REAL_MODEL)


@pytest.fixture(scope="session")
def real_model(real_model_folder):
    with edge_rag.Model(REAL_MODEL, quantize="q8") as model:
        yield model


@pytest.fixture(scope="session")
def notes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    for name, text in NOTES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="session")
def _notes_library(notes, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "notes.db"
    with edge_rag.Library(path) as library:
        library.ingest(notes)
    return path


@pytest.fixture
def notes_library(_notes_library, home):
    """The test's default library, holding the notes."""
    path = settings.library_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(_notes_library, path)
