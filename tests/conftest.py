import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from edge_rag import paths
from tests.support.mock_hub import MockHub

pytest_plugins = ["tests.support.app_fixtures"]

ROOT = Path(__file__).resolve().parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Keep fixtures of any scope away from the user's library, but let them share downloaded models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EDGE_RAG_HOME", raising=False)
        patch.delenv("EDGE_RAG_LIBRARY", raising=False)
        patch.setenv("EDGE_RAG_DEVICE", "cpu")  # so that results do not depend on a GPU that happens to be there
        patch.setenv("HF_HUB_CACHE", str(paths.hub_folders()[0]))
        patch.setenv("EDGE_RAG_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Each test's own EDGE_RAG_HOME."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("EDGE_RAG_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def shared_data():
    """The evaluation data, which may not be copied into the repository."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the evaluation data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def run_command():
    """Run the real command in a new process: `run_command("search", "cats", env={...})`."""

    def run(*arguments, env=None, **options):
        return subprocess.run(
            [sys.executable, "-m", "edge_rag", *map(str, arguments)],
            env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
            capture_output=True,
            encoding="utf-8",
            timeout=600,
            **options,
        )

    return run


@pytest.fixture
def mock_hub(monkeypatch, tmp_path_factory):
    """A hub on loopback, and an empty Hugging Face cache, for this process and those that it starts."""
    server = MockHub()
    monkeypatch.setattr("edge_rag.models.hub_errors.time", SimpleNamespace(sleep=server.pauses.append, time=time.time))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield server
    server.close()
