"""`edge-rag extract`."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import edge_rag
from edge_rag.cli.model_options import placement_options
from edge_rag.cli.options import at_home, expanded, json_option, library_option
from edge_rag.cli.output import SOME_FILES_SKIPPED, as_json_text, say, warn
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.cli.sources import chosen_sources
from edge_rag.cli.summary import count, print_report, short
from edge_rag.errors import InputError, translated
from edge_rag.runtime import atomic_write


@click.command(short_help="Make a table with a row for each document.")
@click.argument("paths", nargs=-1, type=Path, metavar="[PATH]...", callback=expanded)
@click.option(
    "-f",
    "--fields",
    multiple=True,
    required=True,
    metavar="NAMES",
    help="Columns, as 'supplier,date,total'; or one and what it means, as 'total=the amount due, with tax'.",
)
@click.option("--path", "patterns", multiple=True, metavar="PATTERN", help="Only this file, folder or glob pattern.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write the table to this .csv or .json file.")
@library_option
@json_option
@click.option("--model", metavar="MODEL", help="The language model. Default: the one chosen for this machine.")
@placement_options
def extract(
    paths: tuple[Path, ...],
    fields: tuple[str, ...],
    patterns: tuple[str, ...],
    output: Path | None,
    library_file: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Take the same fields from each document at PATH, or in the library, and print them as CSV.

    A value is always in the document's own words. If it is stopped, the same command goes on from there.
    """
    from edge_rag.extraction import table
    from edge_rag.extraction.records import checked

    wanted = checked(_named(fields))
    if output:
        output = _writable(at_home(output), as_json)
        as_json = output.suffix.lower() == ".json"
    failed, offline, records = False, options["offline"], []
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        if paths:
            report = library.ingest(*paths)
            progress.clear()
            print_report(report, warn)
            failed = bool(report.failed)
        # An earlier run's table may lie among the documents.
        own = output and os.path.realpath(output)
        if not (files := [file for file in library.files(chosen_sources(library, paths, patterns)) if file != own]):
            raise InputError("No document matches. Name files or folders; `edge-rag list` shows the library's.")
        with edge_rag.Model(**options, progress=progress) as model:
            for record in edge_rag.extract(library, model, wanted, files):
                records.append(record)
                for notice in record.notices:
                    progress.clear()
                    warn(f"Note: {notice}")
                if not (output or as_json):
                    progress.clear()
                    say("\n".join([table.heading(wanted)] * (len(records) == 1) + [_row(record)]))
    if output:
        lines = [as_json_text(records)] if as_json else [table.heading(wanted), *map(_row, records)]
        with translated(output), atomic_write(output) as file:
            # Without the byte-order mark, Excel reads a CSV file in the system's old encoding.
            file.write("".join(f"{line}\r\n" for line in lines).encode("ascii" if as_json else "utf-8-sig", "replace"))
        empty = sum(cell is None for record in records for cell in record.cells.values())
        warn(f"Wrote {count(len(records), 'row')} to {output}, with {count(empty, 'empty cell')}.")
    elif as_json:
        say(as_json_text(records))
    if failed:
        sys.exit(SOME_FILES_SKIPPED)


def _named(typed: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A description runs to the end of its option, commas and all."""
    for text in typed:
        names, _, description = text.partition("=")
        *plain, last = names.split(",")
        yield from ((name, "") for name in plain)
        yield last, description


def _writable(output: Path, as_json: bool) -> Path:
    """Checked before the work, which may take hours."""
    if output.suffix.lower() not in ((".json",) if as_json else (".csv", ".json")):
        raise click.BadParameter(f"its name must end in {'' if as_json else '.csv or '}.json.", param_hint="--output")
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InputError(f"Cannot write {output}. Name a file in a folder that exists, and that you may write to.")
    return output


def _row(record: "edge_rag.Record") -> str:
    from edge_rag.extraction import table

    return table.row(record, short(record.path))
