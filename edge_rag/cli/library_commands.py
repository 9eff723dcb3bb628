"""The commands that need no language model: ingest, search, show, status, remove and reindex."""

import textwrap
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

import edge_rag
from edge_rag.cli import SOME_FILES_SKIPPED
from edge_rag.cli.options import AsJson, LibraryFile, Offline
from edge_rag.cli.output import say, say_json, warn
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.cli.summary import count, print_report, short
from edge_rag.sizes import format_size

_DATES = ["%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m", "%Y"]
_EMBEDDERS = "default, multilingual, a Hugging Face repository or a folder"

Paths = Annotated[list[str], Argument(metavar="PATH...", help="Files and folders.")]
Patterns = list[str] | None


def ingest(
    paths: Paths,
    include: Annotated[Patterns, Option(metavar="PATTERN", help="Take only such files, as in '*.pdf'.")] = None,
    exclude: Annotated[Patterns, Option(metavar="PATTERN", help="Leave out such files or folders.")] = None,
    password: Annotated[Patterns, Option(metavar="TEXT", help="A password to try on encrypted PDFs.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would change, and change nothing.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep up with changes until Ctrl-C.")] = False,
    index: Annotated[
        Literal["auto", "scan", "graph"] | None, Option(help="How vectors are searched. The library remembers it.")
    ] = None,
    embedder: Annotated[str | None, Option(metavar="NAME", help=f"For a new library: {_EMBEDDERS}.")] = None,
    library_file: LibraryFile = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Add files and folders to the library, or bring them up to date."""
    if watch and (dry_run or as_json):
        raise BadParameter("it cannot be combined with --dry-run or --json", param_hint="--watch")
    with (
        ProgressDisplay() as progress,
        edge_rag.Library(library_file, embedder=embedder, offline=offline, progress=progress) as library,
    ):

        def once() -> edge_rag.IngestReport:
            report = library.ingest(
                *paths,
                include=include or (),
                exclude=exclude or (),
                passwords=password or (),
                index=index,
                dry_run=dry_run,
            )
            progress.clear()
            print_report(report, warn if as_json else say, dry_run)
            return report

        if watch:
            _keep_up(paths, include or [], exclude or [], library.path, once)
        report = once()
    if as_json:
        say_json(report)
    if report.failed:
        raise Exit(SOME_FILES_SKIPPED)


def _keep_up(
    paths: list[str], include: list[str], exclude: list[str], library: Path, once: Callable[[], object]
) -> None:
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


def search(
    query: Annotated[str, Argument(metavar="QUERY")],
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many passages.")] = 5,
    mode: Annotated[Literal["hybrid", "vector", "keyword"], Option(help="By meaning, by words or both.")] = "hybrid",
    rerank: Annotated[bool, Option(help="Order the best passages with a cross-encoder: slower and better.")] = False,
    path: Annotated[Patterns, Option(metavar="PATTERN", help="Only this file, folder or glob pattern.")] = None,
    types: Annotated[Patterns, Option("--type", metavar="EXTENSION", help="Only files of this type.")] = None,
    after: Annotated[
        datetime | None, Option(formats=_DATES, metavar="DATE", help="Only files modified on or after this date.")
    ] = None,
    before: Annotated[
        datetime | None, Option(formats=_DATES, metavar="DATE", help="Only files modified before this date.")
    ] = None,
    library_file: LibraryFile = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Find the passages that best match a query."""
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        hits = library.search(
            query, k, mode=mode, rerank=rerank, paths=path or (), types=types or (), after=after, before=before
        )
    if as_json:
        say_json(hits)
    elif not hits:
        warn("Nothing matches.")
    else:
        for number, hit in enumerate(hits, 1):
            say(", ".join(filter(None, (f"[{number}] {short(hit.path)}", hit.location))) + f" (score {hit.score:.2f})")
            say(textwrap.indent(hit.text, "    ") + "\n")


def show(
    path: Annotated[str, Argument(metavar="PATH", help="A file, or its name alone if no other has it.")],
    library_file: LibraryFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the text that the library holds for a file."""
    with edge_rag.Library(library_file, offline=True) as library:
        text = library.text(path)
    if as_json:
        say_json({"text": text})
    else:
        say(text.removesuffix("\n"))


def status(library_file: LibraryFile = None, as_json: AsJson = False) -> None:
    """Say what the library holds, and which files could not be read."""
    with edge_rag.Library(library_file, offline=True) as library:
        held = library.status()
    if as_json:
        say_json(held)
        return
    say(f"Library    {held.path}")
    say(f"Holds      {count(held.documents, 'document')} in {count(held.chunks, 'chunk')}")
    if held.chunks:
        parts = ", ".join(
            f"{part} {format_size(getattr(held.bytes, part))}" for part in ("text", "keywords", "vectors")
        )
        say(f"Size       {format_size(held.bytes.total)} ({parts})")
        say(f"Embedder   {held.embedder}")
        say(f"Index      {held.index}")
    for heading, notes in (("Incomplete", held.incomplete), ("Failed", held.failed)):
        for note in notes:
            say(f"{heading:<10} {short(note.path)}: {note.reason}")
    if held.notice:
        say(held.notice)


def remove(paths: Paths, library_file: LibraryFile = None, offline: Offline = False, as_json: AsJson = False) -> None:
    """Make the library forget files or folders. The files themselves stay."""
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        removed = library.remove(*paths)
    if as_json:
        say_json({"removed": removed})
    else:
        say(f"Removed {count(removed, 'document')}.")


def reindex(
    embedder: Annotated[str | None, Option(metavar="NAME", help=f"{_EMBEDDERS}. [default: the library's]")] = None,
    library_file: LibraryFile = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Embed the stored text again, usually with another embedder."""
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        library.reindex(embedder)
        held = library.status()
    if as_json:
        say_json(held)
    else:
        say(f"Embedded {count(held.chunks, 'chunk')} of {count(held.documents, 'document')} with {held.embedder}.")
