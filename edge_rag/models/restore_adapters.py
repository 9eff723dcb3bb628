"""Where RestoreKV adapters are found besides the shipped ones: trained by the user, or published on the hub."""

from pathlib import Path

from edge_rag import paths
from edge_rag.errors import ModelError, StorageError
from edge_rag.models import hub
from edge_rag.runtime import ADAPTER_FILES, ProgressCallback, model_name, notify

_PUBLISHED = {name.lower(): f"higokri/RestoreKV-{name}" for name in ("Qwen3-8B", "Llama-3.1-8B-Instruct")}


def own_folder() -> Path:
    return paths.data_folder() / "adapters"


def published_on_disk(model: str) -> list[Path]:
    """In order of preference."""
    folders = (folder for repository in _repositories(model) for folder in hub.snapshots(repository)[:1])
    return [folder for folder in folders if all((folder / name).is_file() for name in ADAPTER_FILES)]


def fetch_published(repository: str, progress: ProgressCallback | None) -> None:
    """Download the adapters of the model in `repository`, if it has any. The model is usable without them."""
    for name in _repositories(model_name(repository.rpartition("/")[2])):
        try:
            hub.fetch(name, ADAPTER_FILES, progress=progress)
        except (ModelError, StorageError) as error:
            notify(progress, f"Pinned documents will be compressed without the adapter {name}. {error}")


def _repositories(model: str) -> list[str]:
    name = _PUBLISHED.get(model.lower().removeprefix("meta-"))
    return [f"{name}_plus", name] if name else []
