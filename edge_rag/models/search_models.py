"""The embedder and the reranker: found on disk or downloaded, then loaded."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from edge_rag import paths, settings
from edge_rag.errors import ModelError
from edge_rag.index.errors import IndexFault
from edge_rag.index.models.files import (
    EMBEDDER,
    EMBEDDER_PRESETS,
    PINNED,
    RERANKER,
    SAFETENSORS,
    SENTENCEPIECE,
    WEIGHTS,
    is_whole,
    model_files,
    resolve_embedder,
)
from edge_rag.index.records import Embedder, Reranker
from edge_rag.models import hub, library_memory
from edge_rag.runtime import ProgressCallback


def embedder_name(given: str | os.PathLike[str] | None) -> str:
    """The name that a library records: a repository, or a folder in full so that it is found from anywhere."""
    return _in_full(resolve_embedder(os.fspath(given) if given else None))


def chosen_embedder(recorded: str | None) -> str:
    """The embedder of a library, or of a new one. The user's setting stands in for one that is not on disk."""
    setting = embedder_name(settings.get("embedder"))
    if recorded is None:
        return setting
    recorded = embedder_name(recorded)
    is_missing = not os.path.isdir(recorded) and not _on_disk(recorded)
    return setting if is_missing and os.path.isabs(setting) else recorded


def reranker_name(given: str | os.PathLike[str] | None) -> str:
    return _in_full(os.fspath(given or settings.get("reranker") or RERANKER))


def _in_full(name: str) -> str:
    return os.path.realpath(folder) if os.path.isdir(folder := os.path.expanduser(name)) else name


def load_embedder(name: str, offline: bool, progress: ProgressCallback | None) -> Embedder:
    return _embedder_in(folder_of(name, offline, progress), name)


def load_copy(folder: str, original: str) -> Embedder:
    """A folder that stands in for an embedder, some of whose settings are known only from its name."""
    return _embedder_in(folder_of(folder, True, None), f"{folder} (for {original})")


def _embedder_in(folder: Path, name: str) -> Embedder:
    from edge_rag.index.models.embedder import load_embedder

    try:
        return _loaded(name, partial(load_embedder, folder, name, paths.cache_folder() / "onnx"))
    except IndexFault as fault:
        raise ModelError(str(fault)) from fault


def load_reranker(
    offline: bool, progress: ProgressCallback | None, name: str | os.PathLike[str] | None = None
) -> Reranker:
    from edge_rag.index.models.reranker import load_reranker

    name = reranker_name(name)
    try:
        folder = folder_of(name, offline, progress)
        return _loaded(name, partial(load_reranker, folder, paths.cache_folder() / "onnx", built=name in PINNED))
    except IndexFault as fault:
        raise ModelError(str(fault)) from fault


def is_default(name: str) -> bool:
    return name in (EMBEDDER, EMBEDDER_PRESETS["default"], RERANKER)


def _loaded(name: str, load: Callable[[], library_memory.Loaded]) -> library_memory.Loaded:
    return load() if is_default(name) else library_memory.measured(load)


def _on_disk(repository: str) -> Path | None:
    needed = (SAFETENSORS, SENTENCEPIECE) if repository == EMBEDDER else ()
    for folder in sorted(hub.snapshots(repository), key=lambda folder: folder.name != PINNED.get(repository)):
        if is_whole(folder) and all((folder / name).is_file() for name in needed):
            return folder
    return None


def folder_of(name: str, offline: bool, progress: ProgressCallback | None) -> Path:
    if os.path.isabs(name) or not hub.is_repository_name(name):
        return hub.fetch(name, ["tokenizer.json"])
    if folder := _on_disk(name):
        return folder
    listing = hub.list_files(name, revision=PINNED.get(name), offline=offline, progress=progress)
    files = model_files(file for file in listing.sizes if not (name in PINNED and file.endswith(".onnx")))
    if "tokenizer.json" not in files or not set(files) & set(WEIGHTS):
        raise ModelError(f"{name} has no tokenizer.json, or no ONNX or safetensors weights. Name another model.")
    # The weights come last, so that a folder which has them is complete.
    return hub.download(listing, sorted(files, key=lambda file: file in WEIGHTS), progress)
