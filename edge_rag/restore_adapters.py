"""Where RestoreKV adapters are found: trained by the user, shipped with edge-rag, or published on the hub."""

from pathlib import Path

from edge_rag import hub, paths
from edge_rag.errors import ModelError, StorageError
from edge_rag.progress import ProgressCallback, notify
from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.kv import adapter

_PUBLISHED = {name.lower(): f"higokri/RestoreKV-{name}" for name in ("Qwen3-8B", "Llama-3.1-8B-Instruct")}
_FILES = [adapter.EMBEDDINGS, adapter.WEIGHTS, adapter.CONFIG]


def own_folder() -> Path:
    return paths.data_folder() / "adapters"


def on_disk(checkpoint: Checkpoint) -> list[adapter.Adapter]:
    """In order of preference."""
    published = (
        folder
        for repository in _repositories(adapter.model_name(checkpoint.name))
        for folder in hub.snapshots(repository)[:1]
        if all((folder / name).is_file() for name in _FILES)
    )
    folders = [*adapter.folders_for(checkpoint, [own_folder()]), *published]
    return [adapter.Adapter(folder, checkpoint) for folder in folders]


def fetch_published(repository: str, progress: ProgressCallback | None) -> None:
    """Download the adapters of the model in `repository`, if it has any. The model is usable without them."""
    for name in _repositories(adapter.model_name(repository.rpartition("/")[2])):
        try:
            hub.fetch(name, _FILES, progress=progress)
        except (ModelError, StorageError) as error:
            notify(progress, f"Pinned documents will be compressed without the adapter {name}. {error}")


def _repositories(model: str) -> list[str]:
    name = _PUBLISHED.get(model.lower().removeprefix("meta-"))
    return [f"{name}_plus", name] if name else []
