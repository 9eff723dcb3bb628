"""`edge-rag models plan`, `list` and `delete`, and what `--memory` and `--draft` do to the real command."""

import gc
import json
import re
import shutil

import pytest

from edge_rag import Library, Model, ModelError, paths
from edge_rag.models import stored_models
from tests.support.small_gguf import write_small_qwen3


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_small_qwen3(tmp_path_factory.mktemp("model") / "deep.gguf", layers=8)


@pytest.fixture
def downloads(random_model, tmp_path, monkeypatch):
    """A Hugging Face cache with two quantizations of one repository, and an embedder."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--some--small-GGUF"
    for folder in "blobs", "snapshots/abc", "../models--some--embedder/snapshots/abc":
        (repository / folder).mkdir(parents=True)
    for label in "Q4_K_M", "Q8_0":
        blob = shutil.copy(random_model, repository / "blobs" / label)
        (repository / f"snapshots/abc/small-{label}.gguf").symlink_to(blob)
    return repository


def test_the_smallest_budget_that_is_named_is_planned_and_gives_the_same_text(run_command, deep_model):
    refusal = run_command("models", "plan", deep_model, "--memory", "20MB", "--no-library")
    assert refusal.returncode == 1
    least = re.search(r"--memory (\d+MB) or more", refusal.stderr)[1]
    plan = json.loads(run_command("models", "plan", deep_model, "--memory", least, "--no-library", "--json").stdout)
    total = plan["bytes"].pop("total")
    assert sum(plan["bytes"].values()) == total <= plan["budget_bytes"]
    assert plan["streamed_bytes_per_pass"] > 0 and min(plan["expected"].values()) > 0
    assert not paths.packed_folder().exists()

    streamed = run_command("generate", "Hello", "--model", deep_model, "--memory", least, "--max-tokens", "12")
    assert "read from the disk" in streamed.stderr
    with Model(deep_model) as resident:
        expected = resident.generate("Hello", max_tokens=12).text
    again = run_command("generate", "Hello", "--model", deep_model, "--memory", least, "--max-tokens", "12", "--json")
    assert json.loads(again.stdout)["text"] == expected


def test_a_draft_model_changes_no_text(deep_model, random_model):
    texts = set()
    for draft in None, random_model, deep_model:
        with Model(deep_model, draft=draft) as model:
            texts.add(model.generate("Hello", max_tokens=40, temperature=0.7, seed=1).text)
            assert not draft or model.session.loaded.drafter.engine.tokens
    assert len(texts) == 1


def test_room_is_kept_for_an_embedder_that_is_not_the_default(random_model, notes_library, notes, tmp_path):
    def kept():
        with Model(random_model) as model:
            return model.session.loaded.placement.library_bytes

    gc.collect()
    with Library(notes_library):
        usual = kept()
    with Library(tmp_path / "other.db", embedder="sentence-transformers/all-MiniLM-L6-v2") as library:
        library.ingest(notes)
    gc.collect()
    assert kept() == usual
    with Library(tmp_path / "other.db"):
        assert kept() > usual


def test_a_draft_model_of_another_family_is_refused(random_model, real_model_folder):
    with pytest.raises(ModelError, match="another vocabulary"):
        Model(random_model, draft=real_model_folder)


def test_downloads_are_listed_and_deleted_one_at_a_time(run_command, downloads, random_model):
    Model("some/small-GGUF:Q8_0").close()
    listed = json.loads(run_command("models", "list", "--json").stdout)["models"]
    assert [(each["model"], bool(each["prepared_bytes"])) for each in listed] == [
        ("some/small-GGUF:Q4_K_M", False),
        ("some/small-GGUF:Q8_0", True),
    ]
    freed = json.loads(run_command("models", "delete", "some/small-GGUF:Q8_0", "--download", "--json").stdout)
    assert freed == {"freed_bytes": listed[1]["prepared_bytes"] + random_model.stat().st_size}
    assert [blob.name for blob in (downloads / "blobs").iterdir()] == ["Q4_K_M"]
    stored_models.delete_download("some/small-GGUF")
    assert not downloads.exists() and stored_models.downloaded() == [] and stored_models.prepared_bytes() == 0


def test_a_file_in_the_caches_shared_store_goes_with_the_last_download_that_has_it(downloads, random_model):
    """The hub's client keeps what came by Xet there, and links to it from each repository."""
    (stored := downloads.parent / "blobs" / "ab" / "abcd").parent.mkdir(parents=True)
    (downloads / "blobs" / "Q8_0").rename(stored)
    (downloads / "blobs" / "Q8_0").symlink_to("../../blobs/ab/abcd")
    other = downloads.with_name("models--some--other")
    for folder in "blobs", "snapshots/abc":
        (other / folder).mkdir(parents=True)
    (other / "blobs" / "etag").symlink_to("../../blobs/ab/abcd")
    (other / "snapshots/abc/other.gguf").symlink_to("../../blobs/etag")

    assert stored_models.delete_download("some/small-GGUF:Q8_0") == 0 and stored.exists()
    assert stored_models.delete_download("some/other") == random_model.stat().st_size and not stored.exists()
    assert [blob.name for blob in (downloads / "blobs").iterdir()] == ["Q4_K_M"]


@pytest.mark.parametrize(
    "foreign",
    ["snapshots/abc/model.tflite", "snapshots/old/mlx/weights.npz", "blobs/1f.incomplete", "snapshots/abc/copy", None],
)
def test_only_what_edge_rag_uses_is_deleted_from_a_repository(real_model_folder, tmp_path, monkeypatch, foreign):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--some--model"
    for folder in "blobs", "refs", "snapshots/abc", "snapshots/old/mlx":
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for name in "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(real_model_folder / name, repository / "blobs" / name)
        for revision in "abc", "old":
            (repository / "snapshots" / revision / name).symlink_to(f"../../blobs/{name}")
    sizes = {blob.name: blob.stat().st_size for blob in (repository / "blobs").iterdir()}
    if foreign == "snapshots/abc/copy":  # the same weights, under a name that another tool knows
        (repository / foreign).symlink_to("../../blobs/model.safetensors")
        sizes["model.safetensors"] = 0
    elif foreign:
        (repository / foreign).write_bytes(b"another tool's")

    freed = stored_models.delete_download("some/model")
    assert stored_models.downloaded() == []
    if foreign:
        assert freed == sizes["model.safetensors"]
        assert all((repository / name).stat().st_size for name in (foreign, "snapshots/abc/config.json", "refs/main"))
    else:
        assert freed == sum(sizes.values()) and not repository.exists()


def test_a_users_own_file_is_never_deleted(random_model, deep_model):
    for path in random_model, deep_model:
        Model(path).close()
    with pytest.raises(ModelError, match="your own file"):
        stored_models.delete_download(str(random_model))
    both = stored_models.prepared_bytes()
    assert 0 < stored_models.delete_prepared(str(random_model)) < both / 2
    assert stored_models.delete_prepared(None) > both / 2
    assert random_model.exists() and stored_models.prepared_bytes() == 0
    with pytest.raises(ModelError, match="not on this machine"):
        stored_models.delete_prepared("../..//nothing")
