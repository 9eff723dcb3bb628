"""Where things are kept. The environment is read at each call, and nothing here creates a folder."""

import os
from pathlib import Path


def _from_environment(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(os.path.abspath(os.path.expanduser(value))) if value else None


def _user_folder(kind: str) -> Path:
    if home := _from_environment("EDGE_RAG_HOME"):
        return home / kind
    import platformdirs

    folders = platformdirs.PlatformDirs("edge-rag", appauthor=False)
    return {"cache": folders.user_cache_path, "data": folders.user_data_path}.get(kind, folders.user_config_path)


def data_folder() -> Path:
    """What cannot be made again: the default library, conversations and the choice of model."""
    return _user_folder("data")


def conversations_file() -> Path:
    return data_folder() / "conversations.db"


def cache_folder() -> Path:
    """What can be deleted at any time."""
    return _user_folder("cache")


def settings_file() -> Path:
    folder = _from_environment("EDGE_RAG_HOME") or _user_folder("settings")
    return _from_environment("EDGE_RAG_SETTINGS") or folder / "settings.toml"


def packed_folder() -> Path:
    return cache_folder() / "packed"


def hub_folders() -> list[Path]:
    """The Hugging Face caches to look in. Downloads go to the first.

    They go to the cache that other tools share, unless EDGE_RAG_HOME is set and Hugging Face's own variables are not.
    """
    if named := _from_environment("HF_HUB_CACHE") or _from_environment("HUGGINGFACE_HUB_CACHE"):
        return [named, cache_folder() / "hub"]
    if named := _from_environment("HF_HOME"):
        return [named / "hub", cache_folder() / "hub"]
    shared = (_from_environment("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))) / "huggingface" / "hub"
    return [cache_folder() / "hub", shared] if _from_environment("EDGE_RAG_HOME") else [shared]
