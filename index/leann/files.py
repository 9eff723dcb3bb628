"""Finds and vets the files of a leann index. They may come from anyone."""

import json
import os
import pickle
from pathlib import Path
from typing import Any, NoReturn

from edge_rag.index.errors import IndexFault

META_SUFFIX = ".meta.json"
_LOCAL_EMBEDDING_MODES = ("sentence-transformers", "mlx")


def meta_files(path: str | os.PathLike[str]) -> list[Path]:
    """An index is named by the path given to leann, by its metadata file, or by a folder that holds it."""
    path = Path(path)
    if path.is_dir():
        return sorted([*path.glob(f"*{META_SUFFIX}"), *path.glob(f".leann/indexes/*/*{META_SUFFIX}")])
    if path.exists():
        return [path] if path.name.endswith(META_SUFFIX) else []
    return [meta] if (meta := Path(f"{path}{META_SUFFIX}")).is_file() else []


def is_leann_index(path: str | os.PathLike[str]) -> bool:
    return bool(meta_files(path))


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


class LeannFiles:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        found = meta_files(path)
        if len(found) != 1:
            raise IndexFault(f"{path} holds {len(found)} leann indexes. Name the {META_SUFFIX} file of one.")
        self.base = Path(str(found[0].resolve()).removesuffix(META_SUFFIX))
        self.passages = Path(f"{self.base}.passages.jsonl")
        offsets = Path(f"{self.base}.passages.idx")
        try:
            self.meta: dict[str, Any] = json.loads(found[0].read_bytes())
            self.embedder = str(self.meta["embedding_model"])
            # leann opens whatever the metadata names, and unpickles it.
            for source in self.meta["passage_sources"]:
                for key, own in (("path", self.passages), ("index_path", offsets)):
                    for named in filter(None, (source[key], source.get(f"{key}_relative"))):
                        # It looks beside the index first, and then from the working folder.
                        opened = next(filter(Path.exists, (own.parent / named, Path(named))), own)
                        if opened.resolve() != own.resolve():
                            raise ValueError(f"it names {named}, outside the index")
            with offsets.open("rb") as file:
                self.offsets: dict[str, int] = {str(id): int(at) for id, at in _DataOnly(file).load().items()}
        except (OSError, ValueError, TypeError, LookupError, AttributeError, EOFError, pickle.PickleError) as error:
            raise self.damaged(error) from error

    def damaged(self, error: Exception) -> IndexFault:
        return IndexFault(f"The leann index {self.base} cannot be read ({error}). Build it again.")

    def require_local_embedder(self) -> None:
        if (mode := self.meta.get("embedding_mode", _LOCAL_EMBEDDING_MODES[0])) not in _LOCAL_EMBEDDING_MODES:
            raise IndexFault(
                f"This leann index embeds through {mode}, and edge-rag sends no text to a service. "
                f"Search it with --mode keyword, or run `edge-rag ingest {self.passages}`."
            )
