"""Which files of an embedder or a reranker are fetched and run, from repositories as full as the hub's own."""

import json
import shutil

import pytest

from edge_rag.index.models.files import PINNED, RERANKER
from edge_rag.models import hub, search_models

GRAPHS = {"onnx/model.onnx": b"float", "onnx/model_quint8_avx2.onnx": b"int8"}


def repository(family, **others):
    config = json.dumps({"model_type": family}).encode()
    return {"config.json": config, "tokenizer.json": b"{}", "model.safetensors": b"weights", **GRAPHS, **others}


@pytest.mark.parametrize("has_revisions", [True, False])
@pytest.mark.parametrize("name", PINNED)
def test_a_default_is_fetched_at_its_revision_and_without_its_graphs(mock_hub, name, has_revisions):
    mock_hub.repositories[name], mock_hub.has_revisions = repository("bert"), has_revisions
    search_models.folder_of(name, False, None)
    assert mock_hub.requests[0][1].endswith(PINNED[name])
    assert mock_hub.downloaded == ["config.json", "tokenizer.json", "model.safetensors"]


def test_the_default_reranker_ignores_a_graph_and_a_revision_that_another_program_fetched(tmp_path, monkeypatch):
    expected = search_models.load_reranker(False, None).relevance("Who?", "Ann did.")
    real = search_models.folder_of(RERANKER, True, None)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for revision in "0" * 40, PINNED[RERANKER]:
        (folder := tmp_path / real.parents[1].name / "snapshots" / revision / "onnx").mkdir(parents=True)
        (folder / "model_quint8_avx2.onnx").write_bytes(b"not to be run")
        shutil.copy(real / "tokenizer.json", folder.parent)
    shutil.copytree(real, folder.parent, dirs_exist_ok=True)
    assert search_models.load_reranker(True, None).relevance("Who?", "Ann did.") == expected


@pytest.mark.parametrize("family", ["mpnet", "bert"])
def test_a_copy_that_lacks_what_is_needed_here_is_completed(mock_hub, family):
    stages = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}] * (family == "bert")
    settings = {"modules.json": json.dumps(stages).encode(), "1_Pooling/config.json": b"{}"}
    mock_hub.repositories["acme/e"] = repository(family, **settings)
    hub.fetch("acme/e", ["config.json", "tokenizer.json", "modules.json", "model.safetensors"])
    folder = search_models.folder_of("acme/e", False, None)
    assert (folder / "onnx/model_quint8_avx2.onnx").is_file() and (folder / "1_Pooling/config.json").is_file()
    assert search_models.folder_of("acme/e", True, None) == folder
