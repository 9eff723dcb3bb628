import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_rag import Chat, InputError, Library, Model, settings
from edge_rag.cli import main
from edge_rag.cli.answer_commands import generate
from edge_rag.models import search_models


def generated(capsys, *flags):
    assert main(["generate", "Hello", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["stats"]["generated_tokens"]


def test_a_flag_beats_the_environment_which_beats_the_file(home, random_model, monkeypatch, capsys):
    shutil.copy(random_model, home / "mine.gguf")
    (home / "settings.toml").write_text('model = "mine.gguf"\nmax-tokens = 2\nlibrary = "work.db"\n')
    assert generated(capsys) == 2
    monkeypatch.setenv("EDGE_RAG_MAX_TOKENS", "3")
    assert (generated(capsys), generated(capsys, "--max-tokens", "4")) == (3, 4)
    with Model() as by_setting, Model(max_tokens=5) as by_argument:
        assert [model.generate("Hello").stats.generated_tokens for model in (by_setting, by_argument)] == [3, 5]
    assert Library().path == home / "work.db"


def test_no_speculate_sets_aside_a_draft_model_that_is_only_a_setting(random_model, monkeypatch, capsys):
    monkeypatch.setenv("EDGE_RAG_DRAFT", "missing.gguf")
    assert generated(capsys, "--model", str(random_model), "--max-tokens", "2", "--no-speculate") == 2


def test_the_offline_setting_holds_until_a_flag_lifts_it(home, mock_hub, capsys):
    (home / "settings.toml").write_text("offline = true")
    assert main(["generate", "Hello", "--model", "acme/model"]) == 1
    assert "offline mode is on" in capsys.readouterr().err and mock_hub.requests == []
    main(["generate", "Hello", "--model", "acme/model", "--online"])
    assert mock_hub.requests


@pytest.mark.parametrize("name", [one.name for one in generate.params if one.name not in ("prompt", "raw", "as_json")])
def test_every_model_option_is_a_setting_that_no_default_hides(name, monkeypatch):
    monkeypatch.delenv("EDGE_RAG_DEVICE")
    assert settings.get(name) is None
    assert generate.make_context("generate", ["Hello"]).params[name] is None


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"treads = 2", "Did you mean threads"),
        (b'threads = "two"', "threads in .* must be a whole number"),
        (b"threads = true", "whole number"),
        (b'quantize = "q3"', "q4 or q8 or none"),
        (b"[model]\nname = 1", "must be a path or text"),
        (b"threads =", "not valid TOML"),
        (b"\xff\xfe", "not valid TOML"),
        (b"version = 2", "newer"),
    ],
)
def test_a_bad_file_is_refused_by_name(home, random_model, content, complaint):
    (home / "settings.toml").write_bytes(content)
    with pytest.raises(InputError, match=complaint) as refusal:
        Model()
    assert "settings.toml" in str(refusal.value)


@pytest.mark.parametrize("variable", ["EDGE_RAG_OFFLINE", "EDGE_RAG_TEMPERATURE", "EDGE_RAG_SETTINGS"])
def test_a_bad_variable_is_refused_by_name(random_model, monkeypatch, variable):
    monkeypatch.setenv(variable, "perhaps")
    with pytest.raises(InputError, match=variable):
        Model(random_model)


@pytest.fixture
def search_repositories():
    """Asked for before `mock_hub`, which hides the real cache."""
    names = search_models.embedder_name(None), search_models.reranker_name(None)
    folders = {name: search_models.folder_of(name, False, None) for name in names}
    return {
        name: {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        for name, folder in folders.items()
    }


def test_pulled_models_serve_a_machine_that_has_nothing_else(
    search_repositories, notes_library, mock_hub, random_model, tmp_path, monkeypatch, capsys
):
    mock_hub.repositories = {**search_repositories, "acme/model": {"model-Q4_K_M.gguf": random_model.read_bytes()}}
    assert main(["models", "pull", "acme/model", "--offline"]) == 1
    assert main(["models", "pull", "acme/model", "--to", str(tmp_path / "stick"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).keys() == {"model", "embedder", "reranker"}
    mock_hub.requests.clear()
    assert main(["models", "pull", "acme/model", "--offline"]) == 0
    assert main(["models", "pull", "acme/model", "--to", str(tmp_path / "stick")]) == 1

    shutil.rmtree(os.environ["HF_HUB_CACHE"])
    monkeypatch.setenv("EDGE_RAG_SETTINGS", str((tmp_path / "stick").rename(tmp_path / "elsewhere") / "settings.toml"))
    assert search_models.load_embedder(settings.get("embedder"), True, None).window == 510
    monkeypatch.setenv("EDGE_RAG_EMBEDDER", str(Path(settings.get("embedder")).rename(tmp_path / "renamed")))
    with Library() as library, Model(max_tokens=1) as model:  # The library was made with the embedder's repository.
        best = Chat(library, model).ask("Who serviced the boiler?").sources[0]
    assert "Northgate" in best.text and best.relevance > 0 and mock_hub.requests == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash 4.4")
def test_bash_completes_commands_options_choices_and_paths(tmp_path):
    command = tmp_path / "edge-rag"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m edge_rag "$@"\n')
    command.chmod(0o755)
    script = """
        eval "$(edge-rag completion bash)"
        compopt() { COMPREPLY=("the shell's $2"); }
        for line in "models pu" "ask --ins" "ask --quantize n" "ingest no"; do
            COMP_WORDS=(edge-rag $line) COMPREPLY=(); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _edge_rag_completion edge-rag; echo "${COMPREPLY[@]}"
        done
    """
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["pull", "--insist", "none", "the shell's default"], result.stderr
