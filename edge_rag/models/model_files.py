"""From what a user calls a model to its files on disk.

That is a file or a folder; `repository[:quantization]` or its address on the hub; or a name in Ollama or LM Studio.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, unquote

from edge_rag.errors import ModelError
from edge_rag.models import gguf_names, hub, lm_studio, ollama
from edge_rag.runtime import ProgressCallback

_Q4_SHARE = 0.4  # of 16-bit weights, at most
_SHARD_INDEX = "model.safetensors.index.json"
_NEEDED = ("config.json", "tokenizer_config.json")
_TOKENIZER = "tokenizer.json"
_OPTIONAL = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja", _SHARD_INDEX)
COMPANIONS = (*_NEEDED, _TOKENIZER, *_OPTIONAL)  # all that is downloaded beside safetensors weights
_ADDRESS = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)(?P<name>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+))?(?P<file>/[^?#]*)?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)


def locate(model: str, *, offline: bool = False, progress: ProgressCallback | None = None) -> Path:
    """The GGUF file or the safetensors folder, downloaded if need be."""
    local = Path(os.path.expanduser(model))
    if model and os.path.exists(local):
        return local.absolute()
    if found := on_disk(model):
        return found
    repository, quantization = on_the_hub(model)
    if not repository:
        raise ModelError(
            f"There is no model at {model}, and neither Ollama nor LM Studio has one of that name. Name a GGUF file, a "
            "Hugging Face folder, a repository (owner/name), or one of those that `edge-rag models list` shows."
        )
    from edge_rag.models.restore_adapters import fetch_published

    downloaded = _download(hub.list_files(repository, offline=offline, progress=progress), quantization, progress)
    fetch_published(repository, progress)
    return downloaded


def on_the_hub(model: str) -> tuple[str, str]:
    """The repository that a name or an address means, and any quantization or file. Both are empty if it means none."""
    file = ""
    if address := _ADDRESS.fullmatch(model):
        if address["revision"] not in (None, "main"):
            raise ModelError(
                f"{model} names the revision {address['revision']}, and only the current one is downloaded. "
                "Put main in its place, or download the file yourself and name it."
            )
        shown = parse_qs(address["query"] or "").get("show_file_info", [""])[0]
        model, file = address["name"], shown or unquote(address["file"] or "").strip("/")
        if file.lower().endswith((".safetensors", ".json", ".md")):
            file = ""
    repository, _, tag = model.partition(":")
    if not hub.is_repository_name(repository) or repository.lower().endswith((".gguf", ".safetensors")):
        return "", ""
    return repository, file or ("" if tag == "latest" else tag)


def on_disk(model: str) -> Path | None:
    """A whole copy in a Hugging Face cache, or else in LM Studio's or Ollama's folders."""
    repository, quantization = on_the_hub(model)
    if repository:
        for folder in (*hub.snapshots(repository), *lm_studio.folders_of(repository)):
            if found := _in_folder(folder, quantization):
                return found
        with suppress(ModelError):  # Ollama's copy is unusable, and the hub has another
            if found := ollama.find(f"hf.co/{repository}:{quantization or 'latest'}"):
                return found
    if _ADDRESS.fullmatch(model):
        return None
    for meaning in lm_studio.meanings(model):
        repository, _, quantization = meaning.partition(":")
        for folder in lm_studio.folders_of(repository):
            if (found := _in_folder(folder, quantization)) and found.is_file():
                return found
    return ollama.find(model)


def names_on_disk(repository: str) -> list[str]:
    """What a user would call each whole model of a repository, in a Hugging Face cache or LM Studio's folder."""
    names = set()
    for folder in (*hub.snapshots(repository), *lm_studio.folders_of(repository)):
        files = _files(folder)
        for name in gguf_names.models(files):
            label = gguf_names.label(name)  # which another file may have too
            names.add(f"{repository}:{label if gguf_names.choose(files, label)[:1] == [name] else name}")
        if _in_folder(folder, "") == folder:
            names.add(repository)
    return sorted(names)


def keeper(path: Path) -> str | None:
    """The other program whose file it is, if any."""
    return "Ollama" if ollama.holds(path) else "LM Studio" if lm_studio.holds(path) else None


def parts_of(gguf: Path) -> list[Path]:
    """The file itself, or all the files of a split model of which it is one."""
    return [gguf.with_name(name) for name in gguf_names.parts(gguf.name)]


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _in_folder(folder: Path, quantization: str) -> Path | None:
    names = _files(folder)
    weights = _safetensors(folder, names)
    if not quantization and weights and names.issuperset([*_NEEDED, _TOKENIZER, *weights]):
        return folder
    parts = gguf_names.choose(names, quantization)
    return folder / parts[0] if parts else None


def _download(listing: hub.Listing, quantization: str, progress: ProgressCallback | None) -> Path:
    names = listing.sizes.keys()
    # Qwen3.5's shards are named model.safetensors-00001-of-00002.safetensors.
    shard = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors")
    weights = sorted(filter(shard.fullmatch, names))
    if weights and not quantization:
        # Weights come last, so that once they are on disk the optional files are too.
        files = [*_NEEDED, _TOKENIZER, *(name for name in _OPTIONAL if name in names), *weights]
        return hub.download(listing, files, progress, packed_share=_Q4_SHARE)
    if parts := gguf_names.choose(names, quantization):
        return hub.download(listing, parts, progress, packed_share=1) / parts[0]
    if offered := sorted(set(map(gguf_names.label, gguf_names.models(names)))):
        wanted = f"no {quantization} file that is a model" if quantization else "no usual quantization"
        remedy = f"Add a colon to its name, and one of: {', '.join(offered)}."
    elif weights:
        wanted, remedy = "no GGUF files", f"Leave out ':{quantization}'; --quantize sets the size of safetensors."
    else:
        wanted, remedy = "no whole model, as GGUF or safetensors", "Name another model."
    raise hub.NotOnHub(f"The repository {listing.repository} has {wanted}. {remedy}")


def _safetensors(folder: Path, names: Collection[str]) -> list[str]:
    if "model.safetensors" in names:
        return ["model.safetensors"]
    try:
        return sorted(set(json.loads((folder / _SHARD_INDEX).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
