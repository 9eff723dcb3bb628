import shutil
import sys

import pytest

from benchmarks.serving.mix import NOTES, mix
from benchmarks.serving.process import served
from edge_rag import Library, Model
from tests.edge_rag.test_privacy import WATCHED_COMMAND, can_trace


@pytest.fixture
def library(tmp_path):
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    with Library() as made:
        made.ingest(tmp_path)
        made.rerank("So that it is", ["on disk."])
        yield made


@pytest.mark.parametrize("requests", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_twenty_clients_get_their_own_replies_and_nothing_connects(library, random_model, requests):
    """The process ends at once if Python looks up a name or connects."""
    watched = sys.executable, "-c", WATCHED_COMMAND
    with (
        Model(random_model, head="dense", threads=1, kv_store=False) as model,
        served("--model", random_model, "--head", "dense", "--threads", 1, program=watched) as server,
    ):
        result = mix(server, library, model, requests)
        assert result["wrong"] == [] and "Traceback" not in server.errors()
    if requests == 500:
        megabytes = result["megabytes after each fifth"]
        assert len(result["sent"]) == 11 and megabytes[-1] - megabytes[1] < 20
        assert result["distinct streamed replies"] > 10  # or a reply that went astray might pass


@pytest.mark.slow
def test_native_code_opens_no_socket_but_the_one_that_listens(library, random_model, tmp_path_factory):
    if not can_trace():
        pytest.skip("needs strace")
    log = tmp_path_factory.mktemp("trace") / "calls"
    tracer = shutil.which("strace"), "--daemonize", "--follow-forks", "--seccomp-bpf", "--trace=socket,connect"
    traced = *tracer, f"--output={log}", sys.executable, "-m", "edge_rag"
    with (
        Model(random_model, head="dense", threads=1, kv_store=False) as model,
        served("--model", random_model, "--head", "dense", "--threads", 1, program=traced) as server,
    ):
        assert len(mix(server, library, model, 100)["sent"]) == 11
    assert log.read_text().count("socket(") == 1 and "connect(" not in log.read_text()
