"""Models in Ollama's and LM Studio's folders, laid out as those programs lay them out."""

import hashlib
import json

import pytest

from edge_rag import Model, ModelError
from edge_rag.models import model_files, stored_models

LAYER = "application/vnd.ollama.image."


@pytest.fixture
def user(tmp_path, monkeypatch, mock_hub):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr("edge_rag.models.ollama._SERVICE", str(tmp_path / "service"))
    yield tmp_path
    assert mock_hub.requests == []


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def blob(store, data):
    digest = hashlib.sha256(data).hexdigest()
    write(store / "blobs" / f"sha256-{digest}", data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, **layers):
    listed = [{"mediaType": LAYER + kind, **blob(store, data)} for kind, data in layers.items()]
    return {"schemaVersion": 2, "config": blob(store, b"{}"), "layers": listed}


def state_of(*folders):
    files = (path for folder in folders for path in (folder, *folder.rglob("*")))
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in files}


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("manifests/registry.ollama.ai/library/qwen3/8b", ["qwen3:8b", "Qwen3:8B", "library/qwen3:8b"]),
        ("manifests/registry.ollama.ai/library/mine/latest", ["mine", "mine:latest"]),
        ("manifests-v2/ollama.com/ann/tuned/v2", ["ann/tuned:v2", "registry.ollama.ai/ann/tuned:v2"]),
        ("manifests/hf.co/acme/m-GGUF/Q4_K_M", ["hf.co/acme/m-GGUF:Q4_K_M", "acme/m-GGUF:q4_k_m"]),
    ],
)
def test_ollamas_names_mean_the_weights_and_no_other_layer(user, place, names):
    store = user / ".ollama/models"
    write(
        store / place, manifest(store, projector=b"eyes", model=b"weights", draft=b"draft", template=b"{{ .Prompt }}")
    )
    assert {model_files.locate(name).read_bytes() for name in names} == {b"weights"}
    with pytest.raises(ModelError, match="neither Ollama nor LM Studio"):
        model_files.locate("qwen3:4b")


def test_of_several_runners_the_standard_gguf_is_taken(user, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := user / "else [where]"))
    variants = {"mlx": {"tensor": b"t"}, "ggml": {"model": b"own form"}, "llamacpp": {"model": b"standard"}}
    listed = [
        {"runner": runner, **blob(store, json.dumps(manifest(store, **layers)).encode())}
        for runner, layers in variants.items()
    ]
    write(store / "manifests-v2/ollama.com/library/gemma4/e4b", {"manifests": listed})
    write(store / "manifests/registry.ollama.ai/library/gemma4/e4b", manifest(store, model=b"for older versions"))
    assert model_files.locate("gemma4:e4b").read_bytes() == b"standard"
    (store / "blobs" / listed[2]["digest"].replace(":", "-")).unlink()
    assert model_files.locate("gemma4:e4b").read_bytes() == b"own form"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (lambda store: manifest(store, model=b"base", adapter=b"lora"), "LoRA adapter"),
        (lambda store: manifest(store, tensor=b"t"), "not one GGUF file"),
        (lambda store: {"layers": None}, "runs in a cloud"),
        (lambda store: b"{", "damaged"),
        (lambda store: [], "damaged"),
        (lambda store: {"layers": [{"mediaType": LAYER + "model", "digest": "sha256:" + "0" * 64}]}, "ollama pull"),
        (lambda store: {"layers": [{"mediaType": LAYER + "model", "digest": "../manifests"}]}, "damaged"),
        (lambda store: manifest(store, model=b"GGUF and no more"), "form that only it reads"),
    ],
)
def test_what_cannot_be_run_of_ollamas_is_refused_and_not_listed(user, content, complaint):
    store = user / ".ollama/models"
    write(store / "manifests/registry.ollama.ai/library/odd/latest", content(store))
    with pytest.raises(ModelError, match=complaint):
        Model("odd")
    assert stored_models.downloaded() == []


@pytest.mark.parametrize("home_is", [".lmstudio", ".cache/lm-studio", "moved"])
def test_lm_studios_models_go_by_their_repositories_and_its_keys(user, home_is):
    home = user / home_is
    models = home / "models"
    if home_is == "moved":
        write(user / ".lmstudio-home-pointer", f"{home}\n".encode())
        write(home / "settings.json", {"downloadsFolder": str(models := user / "big disk")})
    for name in ("Gem-4B-Q4_K_M.gguf", "Gem-4B-Q8_0.gguf", "mmproj-Gem-4B-F16.gguf", "Gem-4B-Q6_K.gguf.part"):
        write(models / "community/Gem-4B-GGUF" / name, name.encode())
    needed = [{"purpose": "baseModel", "modelKeys": ["community/gem-4b-mlx", "community/gem-4b-gguf"]}]
    write(home / "hub/models/maker/gem-4/manifest.json", {"dependencies": needed})
    meant = {
        "Q4_K_M": ["community/Gem-4B-GGUF", "gem-4b", "maker/gem-4", "hf.co/community/gem-4b-gguf:Q4_K_M"],
        "Q8_0": ["community/Gem-4B-GGUF:Q8_0", "gem-4b@q8_0", "maker/gem-4@q8_0", "community/gem-4b-gguf@q8_0"],
    }
    for quantization, names in meant.items():
        assert {model_files.locate(name).name for name in names} == {f"Gem-4B-{quantization}.gguf"}
    assert model_files.on_disk("gem-4b@q6_k") is model_files.on_disk("gem-4b@f16") is None


def test_their_models_are_listed_and_run_in_place_and_never_deleted(user, random_model, run_command):
    store, studio = user / ".ollama/models", user / ".lmstudio/models"
    write(store / "manifests/registry.ollama.ai/library/small/1b", manifest(store, model=random_model.read_bytes()))
    write(studio / "acme/small-GGUF/small-Q4_K_M.gguf", random_model.read_bytes())
    before, names = state_of(store, studio), ["acme/small-GGUF:Q4_K_M", "small:1b"]

    texts = set()
    for name in (random_model, *names):
        with Model(name) as model:
            texts.add(model.generate("Hello", max_tokens=8).text)
    assert len(texts) == 1
    lines = run_command("models", "list").stdout.splitlines()
    assert [(line.split()[0], line.split("  in ")[1]) for line in lines[1:3]] == [
        (names[0], "LM Studio"),
        (names[1], "Ollama"),
    ]
    for name in names:
        with pytest.raises(ModelError, match="delete it there"):
            stored_models.delete_download(name)
        assert stored_models.delete_prepared(name) > 0
    assert state_of(store, studio) == before


def test_a_model_of_ollamas_with_no_template_in_its_file_is_not_called_a_base_model(user, random_model):
    store = user / ".ollama/models"
    weights = random_model.read_bytes().replace(b"tokenizer.chat_template", b"tokenizer.chat_templatX")
    write(store / "manifests/registry.ollama.ai/library/small/latest", manifest(store, model=weights))
    with pytest.raises(ModelError, match=r"no chat template but Ollama's own.*hf\.co"):
        Model("small")
