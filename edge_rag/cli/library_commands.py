"""The commands that need no language model: ingest, list, search, show, status, remove and reindex."""

import sys
import textwrap
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Literal

import click

import edge_rag
from edge_rag.cli.options import expanded, json_option, library_option, offline_option, or_standard_input
from edge_rag.cli.output import SOME_FILES_SKIPPED, say, say_json, warn
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.cli.summary import count, faults, print_report, short
from edge_rag.paths import conversations_file
from edge_rag.runtime import format_size, notify

_DATES = ["%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m", "%Y"]
_EMBEDDERS = "default, a Hugging Face repository or a folder"

Several = tuple[str, ...]
paths_argument = click.argument("paths", nargs=-1, required=True, metavar="PATH...", callback=expanded)


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...", callback=expanded)
@click.option("--include", multiple=True, metavar="PATTERN", help="Take only such files, as in '*.pdf'.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out such files or folders.")
@click.option("--password", multiple=True, metavar="TEXT", help="A password to try on encrypted PDFs.")
@click.option("--fetch-online", is_flag=True, help="Read files that OneDrive or iCloud keeps online, downloading them.")
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@click.option("--watch", is_flag=True, help="Keep up with changes until Ctrl-C.")
@click.option(
    "--index", type=click.Choice(["auto", "scan", "graph"]), help="How vectors are searched. The library remembers it."
)
@click.option("--embedder", metavar="NAME", help=f"For a new library: {_EMBEDDERS}.")
@library_option
@offline_option
@json_option
def ingest(
    paths: Several,
    include: Several,
    exclude: Several,
    password: Several,
    fetch_online: bool,
    dry_run: bool,
    watch: bool,
    index: Literal["auto", "scan", "graph"] | None,
    embedder: str | None,
    library_file: Path | None,
    offline: bool,
    as_json: bool,
) -> None:
    """Add files and folders to the library, or bring them up to date. With no PATH, all that it has are."""
    if (include or exclude) and not paths:
        raise click.UsageError("--include and --exclude need a PATH. With none, each folder keeps its last patterns.")
    if watch and dry_run:
        raise click.BadParameter("it cannot be combined with --dry-run", param_hint="--watch")
    with (
        ProgressDisplay() as progress,
        edge_rag.Library(library_file, embedder=embedder, offline=offline, progress=progress) as library,
    ):

        def once() -> edge_rag.IngestReport:
            report = library.ingest(
                *paths,
                include=include,
                exclude=exclude,
                passwords=password,
                index=index,
                fetch_online=fetch_online,
                dry_run=dry_run,
            )
            progress.clear()
            print_report(report, warn if as_json else say, dry_run)
            if as_json:
                say_json(report)
            return report

        if watch:
            _keep_up(paths or tuple(library.places()), include, exclude, library.path, once)
        elif once().failed:
            sys.exit(SOME_FILES_SKIPPED)


def _keep_up(paths: Several, include: Several, exclude: Several, library: Path, once: Callable[[], object]) -> None:
    from edge_rag.ingest import lock, names, walk, watch

    changes = watch.changes(list(map(names.absolute, paths)), walk.Selection(include, exclude, lock.own_files(library)))
    next(changes)
    once()
    warn("Watching for changes. Press Ctrl-C to stop.")
    for _ in changes:
        try:
            once()
        except edge_rag.InputError as absence:  # A disk that was unplugged may come back.
            warn(str(absence))


@click.command("list")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@library_option
@json_option
def list_documents(paths: Several, library_file: Path | None, as_json: bool) -> None:
    """List the library's documents, or those in some folders or that match some glob patterns."""
    with edge_rag.Library(library_file, offline=True) as library:
        documents = library.documents(paths)
    if as_json:
        say_json(documents)
    elif not documents:
        warn("Nothing matches." if paths else "The library is empty. Add documents with `edge-rag ingest PATH`.")
    else:
        warn(f"{'Date':<10} {'Chunks':>7}  Path")  # so that each line of the output is a document
        say("\n".join(f"{each.date or '':<10} {each.chunks:>7}  {short(each.path)}" for each in documents))


@click.command()
@click.argument("query", callback=or_standard_input)
@click.option("-k", type=click.IntRange(1), default=5, show_default=True, metavar="N", help="How many passages.")
@click.option(
    "--mode",
    type=click.Choice(["hybrid", "vector", "keyword"]),
    default="hybrid",
    show_default=True,
    help="By meaning, by words or both.",
)
@click.option("--rerank/--no-rerank", help="Order the best passages with a cross-encoder: slower and better.")
@click.option("--path", multiple=True, metavar="PATTERN", help="Only this file, folder or glob pattern.")
@click.option("--type", "types", multiple=True, metavar="EXTENSION", help="Only files of this type.")
@click.option("--after", type=click.DateTime(_DATES), metavar="DATE", help="Only files modified on or after this date.")
@click.option("--before", type=click.DateTime(_DATES), metavar="DATE", help="Only files modified before this date.")
@library_option
@offline_option
@json_option
def search(
    query: str,
    k: int,
    mode: Literal["hybrid", "vector", "keyword"],
    rerank: bool,
    path: Several,
    types: Several,
    after: datetime | None,
    before: datetime | None,
    library_file: Path | None,
    offline: bool,
    as_json: bool,
) -> None:
    """Find the passages that best match a query."""
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        hits = library.search(query, k, mode=mode, rerank=rerank, paths=path, types=types, after=after, before=before)
        if mode != "keyword" and (notice := library.embedding_notice()):
            notify(progress, notice)
    if as_json:
        say_json(hits)
    elif not hits:
        warn("Nothing matches.")
    else:
        for number, hit in enumerate(hits, 1):
            say(", ".join(filter(None, (f"[{number}] {short(hit.path)}", hit.location))) + f" (score {hit.score:.2f})")
            say(textwrap.indent(hit.text, "    ") + "\n")


@click.command()
@click.argument("path")
@library_option
@json_option
def show(path: str, library_file: Path | None, as_json: bool) -> None:
    """Print the text that the library holds for a file.

    Its name alone will do if no other file has it.
    """
    with edge_rag.Library(library_file, offline=True) as library:
        text = library.text(path)
    if as_json:
        say_json({"text": text})
    else:
        say(text.removesuffix("\n"))


@click.command()
@library_option
@json_option
def status(library_file: Path | None, as_json: bool) -> None:
    """Say what the library holds, and which files could not be read."""
    with edge_rag.Library(library_file, offline=True) as library:
        held = library.status()
    if as_json:
        say_json(held)
        return
    say(f"Library    {held.path}{'' if library.path.exists() else ' (not made yet)'}")
    say(f"Holds      {count(held.documents, 'document')} in {count(held.chunks, 'chunk')}")
    if held.chunks:
        parts = ", ".join(
            f"{part} {format_size(getattr(held.bytes, part))}" for part in ("text", "keywords", "vectors")
        )
        say(f"Size       {format_size(held.bytes.total)} ({parts})")
        say(f"Embedder   {held.embedder}")
        say(f"Index      {held.index}")
    for heading, notes in (("Incomplete", held.incomplete), ("Failed", held.failed)):
        for line in faults(notes):
            say(f"{heading:<10} {line}")
    if held.notice:
        say(held.notice)


@click.command()
@paths_argument
@library_option
@offline_option
@json_option
def remove(paths: Several, library_file: Path | None, offline: bool, as_json: bool) -> None:
    """Make the library forget files or folders. The files themselves stay."""
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        removed = library.remove(*paths)
    if as_json:
        say_json({"removed": removed})
    else:
        say(f"Removed {count(removed, 'document')}.")
    if conversations_file().exists():
        warn("Note: saved answers may quote what was removed. `/remove PATH` in the chat erases them.")


@click.command()
@click.option("--embedder", metavar="NAME", help=f"{_EMBEDDERS}. Default: the library's.")
@library_option
@offline_option
@json_option
def reindex(embedder: str | None, library_file: Path | None, offline: bool, as_json: bool) -> None:
    """Embed the stored text again, usually with another embedder."""
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        library.reindex(embedder)
        held = library.status()
    if as_json:
        say_json(held)
    else:
        say(f"Embedded {count(held.chunks, 'chunk')} of {count(held.documents, 'document')} with {held.embedder}.")
