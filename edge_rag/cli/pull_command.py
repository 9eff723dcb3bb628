"""`edge-rag models pull`: everything that a machine needs before it goes offline."""

import shutil
from pathlib import Path

import click

from edge_rag.cli.options import at_home, json_option, library_option, offline_option
from edge_rag.cli.output import say, say_json
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.errors import InputError, translated
from edge_rag.runtime import parse_size


@click.command(short_help="Fetch every model that is needed to work offline.")
@click.argument("model", required=False)
@click.option("--embedder", metavar="NAME", help="Default: the library's, or the one that a new library would get.")
@click.option("--memory", type=parse_size, metavar="SIZE", help="What the default language model must fit in.")
@click.option("--to", "folder", type=Path, metavar="FOLDER", help="Also copy the models there, for another machine.")
@library_option
@offline_option
@json_option
def pull(
    model: str | None,
    embedder: str | None,
    memory: int | None,
    folder: Path | None,
    library_file: Path | None,
    offline: bool,
    as_json: bool,
) -> None:
    """Fetch the language model (MODEL, or the default), the embedder and the reranker.

    With --offline it only checks that they are all on disk.
    """
    from edge_rag import Library, settings
    from edge_rag.models import model_files, restore_adapters, search_models
    from edge_rag.models.opening import locate, named

    folder = folder and at_home(folder).absolute()
    if folder and folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in the way. Name a new or empty folder.")
    with ProgressDisplay() as progress, translated(folder):
        with Library(library_file, offline=True) as library:
            recorded = library.status().embedder
        names = {
            "embedder": search_models.embedder_name(embedder) if embedder else search_models.chosen_embedder(recorded),
            "reranker": search_models.reranker_name(None),
        }
        options = settings.model_options(model=model, memory=memory, offline=offline, progress=progress)
        located = {"model": locate(options, trial=False)}
        if options.draft is not None:
            located["draft"] = named(options.draft, options)
        found = {role: (files.name, files.path) for role, files in located.items()}
        if not offline:
            restore_adapters.fetch_published(model_files.on_the_hub(found["model"][0])[0], progress)
        found |= {role: (name, search_models.folder_of(name, offline, progress)) for role, name in names.items()}
        if folder:
            # Each keeps its name, from which some of an embedder's settings are known.
            for role, (name, path) in found.items():
                found[role] = name, _copy(path, folder / role / Path(name).name if path.is_dir() else folder / role)
            _write_settings(folder, {role: path for role, (_, path) in found.items()})
    if as_json:
        say_json({role: {"name": name, "path": path} for role, (name, path) in found.items()})
        return
    for role, (name, path) in found.items():
        say(f"{role:9} {name}\n{'':9} {path}")
    if folder:
        say(f"On the other machine, set EDGE_RAG_SETTINGS to the settings.toml in its copy of {folder}.")
    else:
        say("Everything is on disk: edge-rag now works offline.")


def _copy(source: Path, target: Path) -> Path:
    """A folder, or a GGUF file and its other parts, as real files: the cache of downloads holds links."""
    from edge_rag.models import model_files

    if source.is_dir() and target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{target} is inside the model {source}. Name another folder.")
    if source.is_dir():
        return Path(shutil.copytree(source, target, copy_function=shutil.copyfile))
    target.mkdir(parents=True)
    for part in model_files.parts_of(source):
        shutil.copyfile(part, target / part.name)
    return target / source.name


def _write_settings(folder: Path, places: dict[str, Path]) -> None:
    import json

    lines = [
        f"{role} = {json.dumps(path.relative_to(folder).as_posix(), ensure_ascii=False)}"
        for role, path in places.items()
    ]
    (folder / "settings.toml").write_text("\n".join([*lines, "offline = true", ""]), "utf-8")
