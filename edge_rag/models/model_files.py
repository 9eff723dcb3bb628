"""From what a user calls a model (a file, a folder or `repository[:quantization]`) to its files on disk."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from edge_rag.errors import ModelError
from edge_rag.models import hub
from edge_rag.runtime import ProgressCallback

# Taken in this order where a repository has several GGUF files and the user named none.
_PREFERRED = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32")
_Q4_SHARE = 0.4  # of 16-bit weights, at most
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_SHARD_INDEX = "model.safetensors.index.json"
_NEEDED = ("config.json", "tokenizer_config.json")
_TOKENIZER = "tokenizer.json"
_OPTIONAL = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja", _SHARD_INDEX)
COMPANIONS = (*_NEEDED, _TOKENIZER, *_OPTIONAL)  # all that is downloaded beside safetensors weights


def locate(model: str, *, offline: bool = False, progress: ProgressCallback | None = None) -> Path:
    """The GGUF file or the safetensors folder, downloaded if need be."""
    local = Path(os.path.expanduser(model))
    if model and os.path.exists(local):
        return local.absolute()
    repository, _, quantization = model.partition(":")
    if not hub.is_repository_name(repository) or repository.lower().endswith((".gguf", ".safetensors")):
        raise ModelError(
            f"There is no model at {model}. Name a GGUF file, a Hugging Face folder or a repository (owner/name)."
        )
    if found := on_disk(model):
        return found
    from edge_rag.models.restore_adapters import fetch_published

    downloaded = _download(hub.list_files(repository, offline=offline), quantization, progress)
    fetch_published(repository, progress)
    return downloaded


def on_disk(model: str) -> Path | None:
    """A whole copy of `repository[:quantization]` in a Hugging Face cache."""
    repository, _, quantization = model.partition(":")
    for folder in hub.snapshots(repository):
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        weights = _safetensors(folder, names)
        if not quantization and weights and names.issuperset([*_NEEDED, _TOKENIZER, *weights]):
            return folder
        if parts := _gguf(names, quantization):
            return folder / parts[0]
    return None


def names_on_disk(repository: str) -> list[str]:
    """What a user would call each whole model of a repository that is in a Hugging Face cache."""
    files = (path.name for folder in hub.snapshots(repository) for path in folder.rglob("*"))
    labelled = sorted({f"{repository}:{_label(name)}" for name in files if _is_gguf_model(name)})
    plain = on_disk(repository)
    return [repository] * bool(plain and plain.is_dir()) + [name for name in labelled if on_disk(name)]


def parts_of(gguf: Path) -> list[Path]:
    """The file itself, or all the files of a split model of which it is one."""
    return [gguf.with_name(name) for name in _parts(gguf.name)]


def _parts(name: str) -> list[str]:
    if split := _SPLIT.search(name):
        return [f"{name[: split.start()]}-{n:05}-of-{split[1]}.gguf" for n in range(1, int(split[1]) + 1)]
    return [name]


def _download(listing: hub.Listing, quantization: str, progress: ProgressCallback | None) -> Path:
    names = listing.sizes.keys()
    weights = sorted(name for name in names if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name))
    if weights and not quantization:
        # Weights come last, so that once they are on disk the optional files are too.
        files = [*_NEEDED, _TOKENIZER, *(name for name in _OPTIONAL if name in names), *weights]
        return hub.download(listing, files, progress, packed_share=_Q4_SHARE)
    if parts := _gguf(names, quantization):
        return hub.download(listing, parts, progress, packed_share=1) / parts[0]
    if offered := sorted({_label(name) for name in names if _is_gguf_model(name)}):
        wanted = f"no {quantization} file" if quantization else "no usual quantization"
        remedy = f"Add a colon and one of: {', '.join(offered)}."
    elif weights:
        wanted, remedy = "no GGUF files", f"Leave out ':{quantization}'; --quantize sets the size of safetensors."
    else:
        wanted, remedy = "neither GGUF nor safetensors weights", "Name another model."
    raise hub.NotOnHub(f"The repository {listing.repository} has {wanted}. {remedy}")


def _safetensors(folder: Path, names: Collection[str]) -> list[str]:
    if "model.safetensors" in names:
        return ["model.safetensors"]
    try:
        return sorted(set(json.loads((folder / _SHARD_INDEX).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _gguf(names: Collection[str], quantization: str) -> list[str]:
    """Every part of the wanted GGUF, or nothing if `names` lacks one."""
    whole = []
    for name in sorted(filter(_is_gguf_model, names), key=lambda name: (len(name), name)):
        parts = _parts(name)
        if parts[:1] == [name] and all(part in names for part in parts):
            whole.append(parts)
    for wanted in (quantization.upper(),) if quantization else _PREFERRED:
        for parts in whole:
            if wanted in (_label(parts[0]), parts[0].upper()):
                return parts
    return whole[0] if len(whole) == 1 and not quantization else []


def _is_gguf_model(name: str) -> bool:
    # Vision projectors and importance matrices are GGUF too.
    return name.lower().endswith(".gguf") and not re.search(r"mmproj|(^|[/.])imatrix[^/-]*$", name.lower())


def _label(name: str) -> str:
    """The quantization that ends a file's name: Q4_K_M for Qwen3-8B-Q4_K_M-00001-of-00002.gguf."""
    stem = _SPLIT.sub(".gguf", name).upper().removesuffix(".GGUF")
    match = re.search(r"(?:^|[-._/])([IT]?Q\d\w*|B?FP?(?:16|32))$", stem)
    return match[1].replace("FP", "F") if match else name.upper()
