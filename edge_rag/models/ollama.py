"""The models that Ollama keeps. Its folders are only ever read.

A model's name is the path of a manifest, `manifests/HOST/NAMESPACE/MODEL/TAG`, which lists layers by their digests.
Each layer is a file in `blobs`. Since Ollama 0.40 names are in `manifests-v2`, and one may list a manifest for each
of Ollama's runners.
"""

import json
import os
import re
from collections.abc import Iterator
from glob import glob
from pathlib import Path
from typing import Any

from edge_rag.errors import ModelError

REMEDY = "Name a GGUF file of the same model on Hugging Face, as hf.co/owner/name:Q4_K_M."
_SERVICE = "/usr/share/ollama/.ollama/models"  # where its installer for Linux keeps them
_DEFAULT_HOST = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/")
_LAYER = "application/vnd.ollama.image."


def folders() -> list[Path]:
    named = os.environ.get("OLLAMA_MODELS")
    return [
        Path(os.path.expanduser(folder)).absolute() for folder in ([named] if named else ["~/.ollama/models", _SERVICE])
    ]


def names() -> list[str]:
    """As `ollama list` prints them."""
    return sorted({name for name, _ in _manifests()})


def find(model: str) -> Path | None:
    """The GGUF file of the model with this name, or None if Ollama has none. It raises if that cannot be run here."""
    wanted = _shortest(model).lower()
    for name, manifest in _manifests():
        if name.lower() == wanted:
            try:
                return _weights(name, manifest)
            except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise ModelError(
                    f"Ollama's {name} is damaged or cannot be read. Check the permissions of {manifest.parents[4]}, "
                    f"or run `ollama pull {name}`."
                ) from error
    return None


def holds(path: Path) -> bool:
    return any(path.parent == folder / "blobs" for folder in folders())


def _manifests() -> Iterator[tuple[str, Path]]:
    for folder in folders():
        for kind in ("manifests-v2", "manifests"):
            for path in map(Path, sorted(glob("*/*/*/*", root_dir=folder / kind))):
                yield _shortest(f"{path.parent.as_posix()}:{path.name}"), folder / kind / path


def _shortest(name: str) -> str:
    """Without the default host and namespace, and with its tag."""
    name = _DEFAULT_HOST.sub("", name).removeprefix("library/").replace("huggingface.co/", "hf.co/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _weights(name: str, manifest: Path) -> Path:
    store, record = manifest.parents[4], json.loads(manifest.read_bytes())
    variants = []
    for variant in sorted(record.get("manifests") or [record], key=lambda each: each.get("runner") != "llamacpp"):
        if variant.get("layers") or not variant.get("digest"):
            variants.append(variant)
        elif (blob := _blob(store, variant)).is_file():  # only those that this machine runs were pulled
            variants.append(json.loads(blob.read_bytes()))
    for variant in variants:
        layers = variant.get("layers") or []
        kinds = [layer["mediaType"].removeprefix(_LAYER) for layer in layers]
        if "adapter" in kinds:
            raise ModelError(f"Ollama's {name} has a LoRA adapter, which edge-rag cannot apply. Name its base model.")
        if kinds.count("model") == 1:
            blob = _blob(store, layers[kinds.index("model")])
            blob.stat()
            return blob
    raise ModelError(f"Ollama's {name} is not one GGUF file: it is split, made for MLX, or runs in a cloud. {REMEDY}")


def _blob(store: Path, layer: dict[str, Any]) -> Path:
    if not (digest := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", layer["digest"])):
        raise ValueError("not a digest")
    return store / "blobs" / f"sha256-{digest[1]}"
