"""The language models on this machine, with Ollama's and LM Studio's, and what has been prepared from them."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_rag import paths
from edge_rag.errors import ModelError
from edge_rag.models import hub, lm_studio, model_files, ollama
from edge_rag.runtime import ModelFault, prepared_files, weight_files


@dataclass(frozen=True)
class StoredModel:
    model: str  # what --model takes
    download_bytes: int
    prepared_bytes: int
    kept_by: str | None  # "Ollama" or "LM Studio", if it is theirs


def downloaded() -> list[StoredModel]:
    """Those that are whole and can write answers."""
    found = []
    for name, files in _downloads():
        prepared = prepared_files(files[0], paths.packed_folder())
        found.append(StoredModel(name, _size(files), _size(prepared), model_files.keeper(files[0])))
    return found


def prepared_bytes() -> int:
    """Of every model, with those that are files of the user's own or have gone."""
    return _size(_all_prepared())


def unfinished_bytes() -> int:
    return _size(hub.unfinished())


def delete_prepared(model: str | None) -> int:
    """For one model; or with None for all, and unfinished downloads too. Returns the bytes freed."""
    if model is None:
        return _delete([*_all_prepared(), *hub.unfinished()])
    return _delete(prepared_files(_find(model)[0], paths.packed_folder()))


def _delete(files: Sequence[Path]) -> int:
    freed = _size(files)
    for file in files:
        file.unlink(missing_ok=True)
    return freed


def delete_download(model: str) -> int:
    """The files that edge-rag uses, and what was prepared from them. Returns the bytes freed."""
    if os.path.exists(os.path.expanduser(model)):
        raise ModelError(f"{model} is your own file, not a download. Leave out --download, and delete it yourself.")
    named = model_files.on_the_hub(model)[0]
    if named and not model_files.on_disk(model) and (parts := hub.unfinished(named)):
        return _delete(parts)
    files = _find(model)
    if keeper := model_files.keeper(files[0]):
        raise ModelError(f"{model} belongs to {keeper}, so delete it there. Leave out --download to free the rest.")
    snapshot = next(folder for folder in files[0].parents if folder.parent.name == "snapshots")
    repository, freed = snapshot.parents[1], delete_prepared(model)
    # Other revisions may link to the same weights, under the same names.
    twins = ((revision / file.relative_to(snapshot), file) for revision in snapshot.parent.iterdir() for file in files)
    freed += _unlink(repository, [twin for twin, file in twins if twin.resolve() == file.resolve()])
    # Its settings and tokenizer serve any other weights too, so they go only if the repository holds nothing else.
    companions = [file for file in _contents(repository, "snapshots") if file.name in model_files.COMPANIONS]
    ours = {*companions, *(file.resolve() for file in companions)}
    if all(file in ours or file.resolve() in ours for file in _contents(repository, "snapshots", "blobs")):
        freed += _unlink(repository, companions)
        shutil.rmtree(repository)  # only the client's own records are left
    return freed


def _contents(repository: Path, *folders: str) -> list[Path]:
    return [file for folder in folders for file in (repository / folder).rglob("*") if not file.is_dir()]


def _unlink(repository: Path, names: Sequence[Path]) -> int:
    """Delete names in a repository's snapshots, and the blobs that no other name or repository links to."""
    cache, sizes = repository.parent, {name.resolve(): name.stat().st_size for name in names if name.exists()}
    for name in names:
        name.unlink()
    unnamed = sizes.keys() - {name.resolve() for name in _contents(repository, "snapshots")}
    for link in _contents(repository, "blobs"):
        if link.is_symlink() and link.resolve() in unnamed:  # into the blobs that the cache's repositories share
            link.unlink()
    unwanted = unnamed - {link.resolve() for link in cache.glob("*--*/blobs/*") if link.is_symlink()}
    homes = repository.resolve(), (cache / "blobs").resolve()
    doomed = [blob for blob in unwanted if any(map(blob.is_relative_to, homes))]
    for blob in doomed:
        blob.unlink(missing_ok=True)
    return sum(sizes[blob] for blob in doomed)


def _find(model: str) -> tuple[Path, ...]:
    """The files of its weights."""
    local = Path(os.path.expanduser(model))
    if model and local.exists():
        return weight_files(local)
    if path := model_files.on_disk(model):
        return weight_files(path)
    raise ModelError(f"{model} is not on this machine. `edge-rag models list` shows what is.")


def _downloads() -> Iterator[tuple[str, tuple[Path, ...]]]:
    folders = (folder for cache in paths.hub_folders() for folder in cache.glob("models--*--*"))
    repositories = {folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders}
    names = (
        name for each in sorted({*repositories, *lm_studio.repositories()}) for name in model_files.names_on_disk(each)
    )
    for name in (*names, *ollama.names()):
        try:
            yield name, _find(name)
        except (ModelFault, ModelError, OSError):  # an embedder, say
            continue


def _all_prepared() -> list[Path]:
    return [file for file in paths.packed_folder().glob("*") if file.is_file() and file.suffix != ".lock"]


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)
