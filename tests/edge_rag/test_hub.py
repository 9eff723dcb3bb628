import json

import pytest

from edge_rag import DownloadError, ModelError, StorageError, paths
from edge_rag.models import hub, model_files, restore_adapters

FILES = {"config.json": b"{}", "onnx/model.onnx": b"weights" * 1000}
SMALL_FILES = dict.fromkeys(("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"), b"{}")


def test_a_download_is_announced_counted_and_never_repeated(mock_hub):
    mock_hub.repositories["acme/model"] = {**FILES, "unwanted.bin": b"x"}
    events = []
    folder = hub.fetch("acme/model", list(FILES), progress=events.append)

    assert {name: (folder / name).read_bytes() for name in FILES} == FILES
    assert mock_hub.downloaded == list(FILES)
    assert events[0].stage == "notice" and "acme/model (7.0 KB)" in events[0].message
    counts = [event.done for event in events[1:]]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 7002)

    mock_hub.requests.clear()
    assert hub.fetch("acme/model", list(FILES)) == folder
    assert mock_hub.requests == []


def test_a_partial_snapshot_is_refused_offline_and_completed_online(mock_hub):
    mock_hub.repositories["acme/model"] = FILES
    (hub.fetch("acme/model", list(FILES)) / "onnx/model.onnx").resolve().unlink()
    mock_hub.requests.clear()

    with pytest.raises(DownloadError, match="only in part"):
        hub.fetch("acme/model", list(FILES), offline=True)
    assert mock_hub.requests == []
    assert (hub.fetch("acme/model", list(FILES)) / "onnx/model.onnx").is_file()
    assert mock_hub.downloaded == ["onnx/model.onnx"]


def test_hugging_faces_own_offline_switch_is_obeyed(mock_hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        hub.fetch("acme/model", ["config.json"])
    assert mock_hub.requests == []


def test_disk_space_is_checked_before_downloading(mock_hub):
    mock_hub.repositories["acme/model"] = FILES
    mock_hub.claimed_sizes["onnx/model.onnx"] = 900 * 10**12
    with pytest.raises(StorageError, match="needs 900 TB"):
        hub.fetch("acme/model", list(FILES))
    assert mock_hub.downloaded == []


def test_sizes_that_a_mirror_leaves_out_are_asked_for(mock_hub):
    mock_hub.repositories["acme/model"] = FILES
    mock_hub.claimed_sizes, mock_hub.lists_hashes = dict.fromkeys(FILES), False
    events = []
    hub.fetch("acme/model", list(FILES), progress=events.append)
    assert events[-1].total == 7002


@pytest.mark.parametrize(("status", "kind"), [(401, hub.NotOnHub), (403, hub.NotOnHub), (503, DownloadError)])
def test_a_refusal_names_its_status(mock_hub, status, kind):
    mock_hub.refusals["acme/model"] = status
    with pytest.raises(DownloadError, match=f"HTTP {status}") as caught:
        hub.fetch("acme/model", ["config.json"])
    assert type(caught.value) is kind


def test_a_callback_can_cancel_with_its_own_exception(mock_hub):
    mock_hub.repositories["acme/model"] = FILES

    def cancel(event):
        if event.done > 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        hub.fetch("acme/model", list(FILES), progress=cancel)
    assert not list(paths.hub_folders()[0].rglob("model.onnx"))


def test_a_local_folder_stands_in_for_a_repository(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert hub.fetch(str(tmp_path), ["config.json"]) == tmp_path
    with pytest.raises(ModelError, match=r"lacks tokenizer\.json"):
        hub.fetch(str(tmp_path), ["config.json", "tokenizer.json"])


def test_own_home_takes_downloads_but_the_shared_cache_is_still_read(home, monkeypatch, tmp_path):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    snapshot = tmp_path / "huggingface/hub/models--acme--model/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert paths.hub_folders()[0].is_relative_to(home)
    assert hub.fetch("acme/model", ["config.json"], offline=True) == snapshot


@pytest.mark.parametrize(
    ("suffix", "offered", "expected"),
    [
        ("", ["m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"], ["m-Q4_K_M.gguf"]),
        ("", ["whatever.gguf"], ["whatever.gguf"]),
        (":q8_0", ["m.Q4_0.gguf", "m.q8_0.gguf"], ["m.q8_0.gguf"]),
        (":Q4_K", ["m-Q4_K_M.gguf", "m-IQ4_K.gguf", "model_Q4_K.gguf"], ["model_Q4_K.gguf"]),
        (":F16", ["m-BF16.gguf", "model-fp16.gguf"], ["model-fp16.gguf"]),
        (":odd.gguf", ["m-Q4_0.gguf", "odd.gguf"], ["odd.gguf"]),
        (
            ":Q6_K",
            ["Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf", "m-Q4_0.gguf"],
            ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"],
        ),
    ],
)
def test_a_gguf_is_found_by_the_listing(mock_hub, suffix, offered, expected):
    mock_hub.repositories["acme/model"] = {name: name.encode() for name in offered}
    path = model_files.locate("acme/model" + suffix)
    assert mock_hub.downloaded == expected
    assert path.read_text() == expected[0]
    assert model_files.locate("acme/model" + suffix, offline=True) == path


def test_an_absent_quantization_is_answered_with_those_on_offer(mock_hub):
    mock_hub.repositories["acme/model"] = {"m-Q8_0.gguf": b"a", "m-Q4_K_M.gguf": b"b"}
    with pytest.raises(DownloadError, match=r"no Q3_K file.*Q4_K_M, Q8_0"):
        model_files.locate("acme/model:Q3_K")


@pytest.mark.parametrize("lost", ["model-00002-of-00002.safetensors", "tokenizer.json"])
def test_a_sharded_model_is_on_disk_only_when_whole(mock_hub, lost):
    shards = {f"model-0000{n}-of-00002.safetensors": bytes([n]) for n in (1, 2)}
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    wanted = {**SMALL_FILES, "model.safetensors.index.json": index, **shards}
    mock_hub.repositories["acme/model"] = {**wanted, "pytorch_model.bin": b"x", "consolidated.safetensors": b"y"}

    folder = model_files.locate("acme/model")
    assert {path.name for path in folder.iterdir()} == set(wanted)
    assert model_files.on_disk("acme/model") == folder
    (folder / lost).unlink()
    assert model_files.on_disk("acme/model") is None


@pytest.mark.parametrize("name", ["", "model.gguf", "models/typo.gguf", "./a/b", "/no/such", "../x", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(mock_hub, name):
    with pytest.raises(ModelError, match="There is no model at"):
        model_files.locate(name)
    assert mock_hub.requests == []


@pytest.fixture
def xet_file(mock_hub, monkeypatch, tmp_path):
    """A file that is offered by Xet too, to a client that has Xet on, as it has by default."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    mock_hub.offer_by_xet(contents := FILES["onnx/model.onnx"], tmp_path / "store")
    mock_hub.repositories["acme/model"] = {"model.gguf": contents}
    yield contents
    assert not constants.HF_HUB_DISABLE_XET


def test_xet_is_not_used_where_plain_http_will_do(mock_hub, xet_file):
    """Xet may hold gigabytes of memory, and a callback cannot cancel it."""
    assert model_files.locate("acme/model").read_bytes() == xet_file
    assert mock_hub.downloaded == ["model.gguf"]


def test_a_file_too_large_for_plain_http_comes_by_xet_in_silence(mock_hub, xet_file, monkeypatch, capfd):
    def cancel(event):
        if event.done:
            raise ZeroDivisionError

    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", len(xet_file) - 1)
    with pytest.raises(ZeroDivisionError):
        model_files.locate("acme/model", progress=cancel)
    assert model_files.on_disk("acme/model").read_bytes() == xet_file
    assert (mock_hub.downloaded, capfd.readouterr().err) == ([], "")


def test_a_model_is_kept_when_the_disk_has_no_room_for_its_adapter(mock_hub):
    mock_hub.repositories["Qwen/Qwen3-8B-GGUF"] = {"Qwen3-8B-Q4_K_M.gguf": b"x"}
    mock_hub.repositories["higokri/RestoreKV-Qwen3-8B"] = dict.fromkeys(restore_adapters.ADAPTER_FILES, b"x")
    mock_hub.claimed_sizes = dict.fromkeys(restore_adapters.ADAPTER_FILES, 10**18)
    assert model_files.locate("Qwen/Qwen3-8B-GGUF").read_bytes() == b"x"
